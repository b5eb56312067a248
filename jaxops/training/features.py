"""Turning the keys among a step's arguments into rows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxops import _compat
from jaxops._tree import key_names
from jaxops._types import Flag, Ids, Keys, PyTree
from jaxops.keys.hashing import as_keys
from jaxops.keys.vocabulary import are_keys, check_keys, vocabulary_admit, vocabulary_find
from jaxops.ops.vocabulary import VocabularyState
from jaxops.rows.indexing import PAD
from jaxops.sharding import mesh
from jaxops.training.arguments import name_of
from jaxops.training.pairing import Feature
from jaxops.training.raw_ids import RawIds, Table
from jaxops.training.run import Run
from jaxops.transforms.reset_rows import reset_to_draws


class WithRows(NamedTuple):
    arguments: PyTree
    """They have rows in place of keys."""
    features: list[Feature]


class Features:
    """The leaves of `(args, kwargs)`, and which of them hold the keys of each vocabulary."""

    def __init__(self, raw_ids: Sequence[RawIds], arguments: PyTree, needs_all: bool):
        items, self._treedef = jax.tree.flatten_with_path(arguments)
        self._raw_ids, self._leaves = raw_ids, [leaf for _, leaf in items]
        self._names = [name_of(path) for path, _ in items]
        paths = [set(key_names(path[1:])) for path, _ in items]
        self._positions = [
            [i for i, path in enumerate(paths) if path.intersection(x.features)] for x in raw_ids
        ]
        named = [i for positions in self._positions for i in positions]
        for i in named:
            check_keys(f"the feature {self._names[i]}", self._leaves[i])
            if named.count(i) > 1:
                raise ValueError(f"{self._names[i]} is a feature of two RawIds; keep it in one")
        missing = [y for x in raw_ids for y in x.features if not any(y in path for path in paths)]
        self._strays = [i for i, x in enumerate(self._leaves) if are_keys(x) and i not in named]
        # A function to evaluate may need only some features, but must not get keys for rows. One
        # pair of words is more likely a random key.
        suspects = [i for i in self._strays if self._leaves[i].ndim > 1]
        if missing and (needs_all or suspects):
            found = ", ".join(self._names[i] for i in (suspects or range(len(items)))) or "nothing"
            raise ValueError(
                f"raw_ids names the feature {missing[0]!r}, which matches no argument; found "
                f"{found}. Pass keys under their feature's name, as a keyword or in a dict"
                + ("" if needs_all else ", and make random keys with jax.random.key")
            )

    def found(self, vocabularies: Sequence[VocabularyState]) -> WithRows:
        return self._with(list(map(vocabulary_find, vocabularies, self._batches())))

    def admitted(
        self,
        run: Run,
        tx: optax.GradientTransformation,
        tables: list[list[Table]],
        is_allowed: Flag,
    ) -> tuple[Run, WithRows]:
        """The run, with the keys admitted and their new rows reset, if that `is_allowed`."""
        vocabularies, rows = list(run.vocabularies), []
        for i, keys in enumerate(self._batches()):
            for position in self._positions[i]:
                _check_devices_agree(self._names[position], self._leaves[position], vocabularies[i])
            where = [_is_not_pad(self._raw_ids[i], x) & is_allowed for x in keys]
            own_rows, vocabularies[i], fresh = vocabulary_admit(vocabularies[i], keys, where)
            run = _with_new_rows(run, tx, tables[i], vocabularies[i], fresh)
            rows.append(own_rows)
        return run._replace(vocabularies=tuple(vocabularies)), self._with(rows)

    def _batches(self) -> list[PyTree]:
        # A vocabulary with no feature among the arguments gets an empty batch.
        return [[self._leaves[i] for i in x] or [as_keys([])] for x in self._positions]

    def _with(self, rows: list[list[Ids]]) -> WithRows:
        leaves = list(self._leaves)
        features = [Feature(self._names[i], None, leaves[i], False) for i in self._strays]
        for vocabulary, settings in enumerate(self._raw_ids):
            for i, x in zip(self._positions[vocabulary], rows[vocabulary], strict=False):
                leaves[i] = jnp.where(_is_not_pad(settings, leaves[i]), x, PAD)
                is_padded = settings.pad is not None
                features.append(Feature(self._names[i], vocabulary, leaves[i], is_padded))
        return WithRows(jax.tree.unflatten(self._treedef, leaves), features)


def _is_not_pad(settings: RawIds, keys: Keys) -> jax.Array | bool:
    if settings.pad is None:
        return True
    low, high = as_keys(settings.pad)
    return (keys[..., 0] != low) | (keys[..., 1] != high)


def _check_devices_agree(name: str, keys: Keys, vocab: VocabularyState) -> None:
    own_axes = _compat.varying_axes(jax.typeof(vocab.keys))
    if axes := [x for x in mesh.axes_that_may_differ(keys) if x not in own_axes]:
        raise ValueError(
            f"{name} may differ along the axis {axes[0]!r} of pmap or shard_map, so devices would "
            "give one row to different keys; call step outside it, on a batch sharded over a mesh"
        )


def _with_new_rows(
    run: Run,
    tx: optax.GradientTransformation,
    tables: list[Table],
    vocab: VocabularyState,
    fresh: Ids,
) -> Run:
    if fresh.size == 0:
        return run
    draws = {x.position: x.new_row for x in tables}
    params, state = reset_to_draws(tx, run._params, run._opt_state, draws, fresh, vocab.keys)
    return run._replace(_params=params, _opt_state=state)
