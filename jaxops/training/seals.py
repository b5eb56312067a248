"""Recording in a run which tables its parts belong to.

A checkpoint holds vocabularies and rings by position, and the trainer that opens it says whose they
are. So each gets a *seal*, which is a hash of its tables' paths. No leaf can be added to a run, so
seals go where nothing else is kept:

    a vocabulary        in the key of its last row, which is shared, and so has no key
    a state of `exact`  in `num_stale`, as a negative number, since a trainer has no stale gradients

Both are 0 until they are sealed, and that matches any tables. The seal of `exact` also hashes
Adam's rates, in its low bits. Saved runs hold seals, so the hashes of paths can never change.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxops import _checks
from jaxops._dtypes import INT32_MAX
from jaxops._tree import map_records
from jaxops._types import Flag, Keys
from jaxops.keys.hashing import as_keys
from jaxops.ops.vocabulary import VocabularyState
from jaxops.training.optimizer import Optimizer
from jaxops.training.raw_ids import Table
from jaxops.transforms.exact import TRACED
from jaxops.transforms.exact_state import ExactState, table_path
from jaxops.transforms.wrapping import find_states

_PATH_BITS, _RATE_BITS = 16, 15


def seal_vocabulary(vocab: VocabularyState, tables: Sequence[Table]) -> VocabularyState:
    return vocab._replace(keys=_with_last(vocab.keys, _of_paths(x.path for x in tables)))


def vocabularies_fit(
    vocabularies: Sequence[VocabularyState], tables: Sequence[Sequence[Table]]
) -> Any:
    """`bool[vocabularies, tables]`: whether each vocabulary may be that of each set of tables."""
    wanted = np.array([_of_paths(x.path for x in own) for own in tables], np.uint32).reshape(
        1, -1, 2
    )
    found = _checks.known(_lasts([x.keys for x in vocabularies]))[:, None]
    return (found == wanted).all(2) | (found == 0).all(2)


@jax.jit
def _with_last(keys: Keys, last: Keys) -> Keys:
    return keys.at[-1].set(last)


@jax.jit
def _lasts(keys: list[Keys]) -> Keys:
    return jnp.stack([x[-1] for x in keys])


def seal_rings(
    new: optax.OptState, old: optax.OptState, optimizer: Optimizer, is_checked: bool
) -> optax.OptState:
    """Seals each `exact` after a step. Unless the `old` state was checked, its seals stay."""

    def sealed(state: ExactState, before: ExactState) -> ExactState:
        earlier, seal = before.num_stale, _seal_of(state, optimizer.rates)
        # Both tests read the old value. With a constant for a result, a CPU's step is slower.
        is_free = earlier < INT32_MAX if is_checked else earlier >= 0
        return state._replace(num_stale=jnp.where(is_free, seal, earlier))

    return map_records(sealed, ExactState, new, old)


def without_seals(state: optax.OptState) -> optax.OptState:
    return map_records(lambda x: x._replace(num_stale=x.num_stale.clip(0)), ExactState, state)


def rings_fit(opt_state: optax.OptState) -> Flag:
    """Whether the rings of each `exact` may be those of its tables."""
    result: Flag = True
    for state in find_states(opt_state, ExactState).values():
        seal = _checks.known(state.num_stale)
        result &= (seal >= 0) | (seal >> _RATE_BITS == _seal_of(state, ()) >> _RATE_BITS)
    return result


def has_rates(opt_state: optax.OptState, optimizer: Optimizer) -> bool:
    """Whether the last step is known to have had the rates that the optimizer has."""
    states = find_states(opt_state, ExactState).values()
    same = [_checks.known(x.num_stale) == _seal_of(x, optimizer.rates) for x in states]
    return TRACED not in optimizer.rates and all(not _checks.is_traced(x) and x for x in same)


def _seal_of(state: ExactState, rates: Iterable[str]) -> int:
    of_paths = int(_of_paths(x.path for x in state.forms.value)[0]) % 2**_PATH_BITS
    of_rates = int(as_keys("\n".join(sorted(rates)))[0]) % 2**_RATE_BITS
    return ~(of_paths << _RATE_BITS | of_rates)


def _of_paths(paths: Iterable[str]) -> np.ndarray:
    """Only their words count, since the same checkpoint opens into dicts, records or variables."""
    return as_keys("\n".join("/".join(re.findall(r"\w+", table_path(x))) for x in paths))
