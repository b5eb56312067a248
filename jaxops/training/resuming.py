"""Meeting a run that the trainer did not make, as after a restore, which may have other settings.

A checkpoint holds no settings. So before its first step, such a run is compared with the trainer's:

    its optimizer, dtypes and tables, or the order of its vocabularies   refused
    min_count, and the settings of a window                              the trainer's are taken
    Adam's rates and eps                                                 followed, or refused

A ring's entry is fitted to the `eps` and `b2` that it began under, and may not fit what other rates
add to it. `Programs.forecast` finds out, by taking idle steps on the rings alone.
"""

import jax
import jax.numpy as jnp

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree, map_records
from jaxops._types import Flag
from jaxops.keys.vocabulary import check_vocabulary, with_min_count
from jaxops.ops.accumulator_state import AccumulatorState
from jaxops.training import owning, seals
from jaxops.training.optimizer import Optimizer
from jaxops.training.raw_ids import RawIds, Table
from jaxops.training.run import Run, windows_of
from jaxops.training.vocabularies import order_of
from jaxops.transforms.stochastic_rounding import rounds_stochastically

_MOVE_OVER = "trainer.init(old.params(run), vocabularies=old.vocabularies(run))"
_OLD = "where old has the settings that the run was made with"
_REPLACE = "run = trainer.replace(run, trainer.params(run), vocabularies=trainer.vocabularies(run))"


def check_state(run: Run, optimizer: Optimizer) -> None:
    """Refuses a run whose state is not of the optimizer's kind."""
    found, wanted = (FlatTree("", x) for x in (run._opt_state, optimizer.state_types))
    # With a 16-bit param, every trainer rounds at random, and keeps its slots in float32.
    is_narrow = any(_dtypes.is_16_bit(x.dtype) for x in jax.tree.leaves(run._params))
    has_narrow_slots = found.paths == wanted.paths and any(
        _dtypes.is_16_bit(a.dtype) and not _dtypes.is_16_bit(b.dtype)
        for a, b in zip(found.leaves, wanted.leaves, strict=True)
    )
    if has_narrow_slots or (is_narrow and not rounds_stochastically(run._opt_state)):
        raise ValueError(
            "this run's state was made for other dtypes than it has now, as happens if a run is "
            "cast. Go back to the run as it was, cast only the params of trainer.unwrap(run), and "
            "call trainer.init(params, opt_state, vocabularies=trainer.vocabularies(run))"
        )
    if odd := sorted(set(found.paths) ^ set(wanted.paths)):
        raise ValueError(
            "this run was made by a trainer with another optimizer, or has been cast since: their "
            f"states differ at {odd[0]}. Move it over, as it was made, with {_MOVE_OVER}, {_OLD}"
        )


def check_order(run: Run, tables: list[list[Table]]) -> None:
    """Refuses a run whose rings or vocabularies belong to others of the tables."""
    if len(run.vocabularies) != len(tables):
        raise ValueError(
            f"this run has {len(run.vocabularies)} vocabularies, but the trainer has {len(tables)} "
            f"RawIds. Move it over with {_MOVE_OVER}, {_OLD}, and with a vocabulary for each RawIds"
        )
    for i, vocab in enumerate(run.vocabularies):
        check_vocabulary(f"run.vocabularies[{i}]", vocab)
    if _is_false(seals.rings_fit(run._opt_state)):
        raise ValueError(
            "this run was made with other tables than the trainer's, and the steps that their rows "
            "are owed would go to the wrong params. Restore it into old.init(params), "
            f"{_OLD}, and call trainer.init(*old.unwrap(run), vocabularies=old.vocabularies(run)). "
            "If the tables have only been renamed, use optax.tree.set(run, num_stale=jnp.int32(0))"
        )
    if (order := order_of(run.vocabularies, tables)) != sorted(order):
        places = sorted(range(len(order)), key=order.__getitem__)
        raise ValueError(
            "this run was made with raw_ids in another order, so tables would get each other's "
            f"keys; give the trainer [raw_ids[i] for i in {places}]"
        )
    for i, (table, *_) in enumerate(tables):
        if len(run.vocabularies[i].keys) != table.type.shape[0]:
            raise ValueError(
                f"params{table.path} has {table.type.shape[0]} rows, but run.vocabularies[{i}] has "
                f"{len(run.vocabularies[i].keys)}; give raw_ids the order and the tables that the "
                "run was made with"
            )


def is_in_place(run: Run, raw_ids: tuple[RawIds, ...], tables: list[list[Table]]) -> Flag:
    """True if the run's parts are those of the trainer's tables. Under `jit`, a traced bool."""
    flags = [seals.rings_fit(run._opt_state)]
    fits = seals.vocabularies_fit(run.vocabularies, tables) if tables else {}
    for i, (vocab, settings) in enumerate(zip(run.vocabularies, raw_ids, strict=True)):
        flags.append(fits[i, i])
        if _is_false(flags[-1]):
            raise ValueError(
                f"run.vocabularies[{i}] was made for other tables than those of raw_ids[{i}]. If "
                f"its keys are right for these too, say so with {_REPLACE}"
            )
        if settings.num_shared and _is_false(
            _checks.known(vocab.num_shared) == settings.num_shared
        ):
            raise ValueError(
                f"run.vocabularies[{i}] has {vocab.num_shared} shared rows, but raw_ids[{i}] has "
                f"num_shared={settings.num_shared}. Leave that out, or move the keys with "
                + _REPLACE
            )
    return jnp.all(jnp.array(flags)) if any(map(_checks.is_traced, flags)) else True


def with_own_arrays(run: Run) -> Run:
    """XLA refuses to donate an array twice, and `optax.tree.set` puts one in several places."""
    leaves, treedef = jax.tree.flatten(run)
    firsts = {id(x): i for i, x in reversed(list(enumerate(leaves)))}
    own = (x if firsts[id(x)] == i else owning.copy(x) for i, x in enumerate(leaves))
    return jax.tree.unflatten(treedef, own)


def with_min_counts(run: Run, raw_ids: tuple[RawIds, ...]) -> Run:
    vocabularies = map(with_min_count, run.vocabularies, (x.min_count for x in raw_ids))
    return run._replace(vocabularies=tuple(vocabularies))


def with_windows(run: Run, optimizer: Optimizer) -> Run:
    """A window's structure records the params' shapes, which a restore takes from its target."""
    settings = (x.settings for x in windows_of(optimizer.state_types).values())

    def renewed(window: AccumulatorState) -> AccumulatorState:
        return window._replace(settings=next(settings, window.settings))

    return run._replace(_opt_state=map_records(renewed, AccumulatorState, run._opt_state))


def _is_false(flag: Flag) -> bool:
    return not _checks.is_traced(flag) and not flag
