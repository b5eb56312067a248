"""`RawIds`, the settings of one of a trainer's vocabularies, and the tables that those name."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops import _checks
from jaxops._tree import FlatTree, pick_by_name, pick_row_axes, pick_tables, table_names
from jaxops._types import Keys, Leaf, Params, RowAxesSpec, Rows, Tables
from jaxops.keys.hashing import as_keys
from jaxops.rows.indexing import GOLDEN
from jaxops.training.checks import check_tables

Initializer = Callable[..., jax.Array]


class RawIds:
    """Gives a `Trainer` one vocabulary, so that its steps take raw ids in place of rows.

    Each step admits the keys of all the features as one batch, and starts each newly given row
    afresh in all the tables and their slots. The loss gets rows where the step was given keys.

    Args:
        features: One name or several. A leaf of the step's arguments holds keys from `as_keys` if
            its path has one of these names, as a keyword, a dict key or a field.
        tables: Every leaf of the params that those rows index, such as an embedding and a bias, in
            any form that `Trainer` takes. The vocabulary has as many rows as each of them.
        min_count: As in `vocabulary`.
        num_shared: As in `vocabulary`. By default it is 64, or in a table of at most 64 rows, an
            eighth of them; and a vocabulary that exists keeps its own. Shared rows start from the
            initializer too.
        pad: A raw id, such as `0` or `""`, that stands for no id. It changes nothing, and the loss
            gets `PAD` for it. A lookup of `PAD` gives zeros, and has no gradient.
        initializer: `initializer(key, shape, dtype)` draws one new row, of shape `(1, ...)`, as
            those of `jax.nn.initializers` do. It may be a dict, with an entry for each table by a
            key name in its path. The default is a normal distribution with a standard deviation of
            0.01.
        seed: The initializer's random key depends only on this, the raw id and the table's path.

    Raises:
        TypeError: If a setting has the wrong type.
        ValueError: If a setting is out of range.

    Examples:
        >>> def loss_fn(params, user):
        ...     return jnp.mean((params["users"][user] - 1) ** 2)
        >>> raw_ids = jaxops.RawIds("user", "users")
        >>> trainer = jaxops.Trainer(loss_fn, optax.adam(0.1), "users", raw_ids=[raw_ids])
        >>> run = trainer.init({"users": jnp.zeros((1000, 8))})
        >>> run, loss = trainer.step(run, user=jaxops.as_keys(["ada", "grace", "ada"]))
        >>> print(run.vocabularies[0].num_admitted)
        2
    """

    def __init__(
        self,
        features: str | Sequence[str],
        tables: Tables,
        *,
        seed: int = 0,
        min_count: int = 1,
        num_shared: int | None = None,
        pad: int | str | bytes | None = None,
        initializer: Initializer | Mapping[str, Initializer] | None = None,
    ):
        self.features = tuple(table_names(features))
        if not self.features:
            raise TypeError(f"features must be one name or several, but is {features!r}")
        self.tables = check_tables("tables", tables)
        self.min_count = _checks.static_int("min_count", min_count, 1)
        self.num_shared = (
            None if num_shared is None else _checks.static_int("num_shared", num_shared, 1)
        )
        self.seed = _checks.static_int("seed", seed, 0)
        self.pad = pad
        if pad is not None and as_keys(pad).shape != (2,):
            raise TypeError(f"pad must be one raw id, and not its key or a list, but is {pad!r}")
        self.initializer = jax.nn.initializers.normal(0.01) if initializer is None else initializer
        for x in initializer.values() if isinstance(initializer, Mapping) else [self.initializer]:
            _checks.function("initializer", x)


def num_shared_for(settings: RawIds, num_rows: int) -> int:
    """For a new vocabulary. The default shapes saved runs, so it can never change."""
    return settings.num_shared or (64 if num_rows > 64 else max(num_rows // 8, 1))


class Table(NamedTuple):
    """A leaf of the params whose rows a vocabulary gives out."""

    path: str
    type: jax.ShapeDtypeStruct
    position: int
    """Its position among the leaves of the params."""
    initializer: Initializer
    seed: int

    def new_row(self, key: Keys) -> Rows:
        """A batch of one row. The draw needs no state, and does not depend on the key's batch."""
        return self._drawn(self._rng(key))

    def shared_row(self, index: jax.Array) -> Rows:
        """As `new_row`, for the shared row with this index among them."""
        return self._drawn(jax.random.fold_in(self._rng(jnp.full(2, GOLDEN)), index))

    def _rng(self, key: Keys) -> jax.Array:
        # Mixing the seed in with the path costs a step nothing, and leaves a seed of 0 no trace.
        salt = zlib.crc32(self.path.encode(), self.seed)
        rng = jax.random.wrap_key_data(key, impl="threefry2x32")
        return jax.random.fold_in(rng, jnp.uint32(salt))

    def _drawn(self, rng: jax.Array) -> Rows:
        shape = 1, *self.type.shape[1:]
        row = jnp.asarray(self.initializer(rng, shape, self.type.dtype))
        name = f"the initializer's result for params{self.path}"
        _checks.same_shape(name, row.shape, "its shape argument", shape)
        return row


def check_raw_ids(raw_ids: RawIds | Sequence[RawIds]) -> tuple[RawIds, ...]:
    listed = tuple(raw_ids) if isinstance(raw_ids, list | tuple) else (raw_ids,)
    if odd := [x for x in listed if not isinstance(x, RawIds)]:
        raise TypeError(f"raw_ids must be a list of jaxops.RawIds, but holds {odd[0]!r}")
    return listed


def tables_of(
    raw_ids: Sequence[RawIds], params: Params, row_axes: RowAxesSpec
) -> list[list[Table]]:
    """The tables of each vocabulary."""
    flat, found, owners = FlatTree("params", params), [], dict[str, str]()
    for i, settings in enumerate(raw_ids):
        found.append(_tables(name := f"raw_ids[{i}]", settings, flat, row_axes))
        for table in found[-1]:
            if owners.setdefault(table.path, name) != name:
                raise ValueError(
                    f"params{table.path} is a table of both {owners[table.path]} and {name}, which "
                    "would give one row to two keys; name all its features in one RawIds"
                )
    return found


def _tables(name: str, settings: RawIds, flat: FlatTree, row_axes: RowAxesSpec) -> list[Table]:
    ranks, tables = pick_row_axes(row_axes, flat), list[Table]()
    initializer_of = functools.partial(_initializer, name, settings.initializer, flat)
    for i, is_table in enumerate(pick_tables(settings.tables, flat)):
        if not is_table:
            continue
        x, owner = flat.leaves[i], f"params{flat.paths[i]}"
        _checks.inexact(f"the table {owner}", x.dtype)
        if ranks[i] != 1 or x.ndim == 0:
            raise ValueError(
                f"{owner} must have one axis of rows for {name}, but is a scalar or a stack; give "
                "each field of a stack a table of its own"
            )
        if tables and x.shape[0] != (length := tables[0].type.shape[0]):
            raise ValueError(
                f"{owner} has {x.shape[0]} rows, but params{tables[0].path} has {length}; the "
                f"tables of {name} share one vocabulary, so give them one length"
            )
        if x.shape[0] <= (num_shared := num_shared_for(settings, x.shape[0])):
            raise ValueError(
                f"{owner} has {x.shape[0]} rows, which leaves none for a key to own beside the "
                f"{num_shared} shared ones; add rows, or lower num_shared in {name}"
            )
        type = jax.ShapeDtypeStruct(x.shape, x.dtype)
        tables.append(Table(flat.paths[i], type, i, initializer_of(i), settings.seed))
    return tables


def _initializer(name: str, given: Leaf, flat: FlatTree, position: int) -> Initializer:
    if not isinstance(given, Mapping):
        return given
    options = pick_by_name(f"the initializer of {name}", given, flat)[position]
    if len(options) != 1:
        raise ValueError(
            f"the initializer of {name} needs one entry for params{flat.paths[position]}, but has "
            f"{len(options)}"
        )
    return given[options[0]]
