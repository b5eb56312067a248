"""The accumulator record, and the functions that make one.

Pickles name this module and its classes, so none of them can move.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops import _checks, _dtypes
from jaxops._static import Static, exportable, static
from jaxops._tree import (
    FlatTree,
    check_row_axes,
    key_names,
    pick_row_axes,
    pick_tables,
    table_names,
)
from jaxops._types import Leaf, PartialShape, PyTree, RowAxesSpec, Shape, Tables
from jaxops.sharding import mesh
from jaxops.sparse import held_rows
from jaxops.sparse.row_sparse import is_sparse
from jaxops.sparse.shapes import table_shape

_REDUCTIONS = ("mean", "batch_mean", "sum")
_Like = jax.Array | jax.ShapeDtypeStruct


class AccumulatorStatus(enum.IntEnum):
    """What became of the last gradient. If several refusals apply, the first listed here is given.

    Attributes:
        ACCEPTED: It was added, or none has come yet.
        STALE: Its `local_step` was too old, or did not fit in int32.
        BAD_INDEX: It listed a row that the table does not have, or had the wrong `gradient_shape`.
        NON_FINITE: Under `skip_nonfinite`, it held NaN or infinity, or its window overflowed its
            dtype. Or its weight was invalid.
        OVERFLOW: Its rows did not fit in `capacity`.
    """

    ACCEPTED = 0
    STALE = 1
    BAD_INDEX = 2
    NON_FINITE = 3
    OVERFLOW = 4


@exportable
class Refusals(NamedTuple):
    """How many gradients were refused with each `AccumulatorStatus`."""

    stale: jax.Array
    bad_index: jax.Array
    non_finite: jax.Array
    overflow: jax.Array


@dataclasses.dataclass(frozen=True)
class Settings:
    shapes: tuple[PartialShape, ...]
    dtypes: tuple[np.dtype, ...]
    reduction: str
    max_staleness: int | None
    """None inside `accumulate_gradients`, which holds the bound itself, as it may be traced."""
    skip_nonfinite: bool


@exportable
class AccumulatorState(NamedTuple):
    """An accumulator. Its counters are int32, and stop at the largest one rather than wrap.

    Attributes:
        global_step: The step that gradients are judged against. Each take adds 1.
        num_accumulated: The number of gradients held.
        weight: Their total weight.
        status: The `AccumulatorStatus` of the last gradient.
        refused: Counts of refusals over the accumulator's life: `.stale`, `.bad_index`,
            `.non_finite` and `.overflow`.
        sums: The weighted sums, at least float32. A table's leaf is a record whose `.size` is the
            number of rows held.
        settings: The constructor's arguments. They are part of the structure, and are not saved.
    """

    global_step: jax.Array
    num_accumulated: jax.Array
    weight: jax.Array
    status: jax.Array
    refused: Refusals
    sums: PyTree
    settings: Static


def without_staleness(state: AccumulatorState) -> AccumulatorState:
    settings = dataclasses.replace(state.settings.value, max_staleness=None)
    return state._replace(settings=static(settings))


def conditional_accumulator(
    like: PyTree,
    *,
    tables: Tables = None,
    capacity: PyTree = None,
    row_axes: RowAxesSpec = 1,
    reduction: str = "mean",
    max_staleness: int = 0,
    skip_nonfinite: bool = False,
) -> AccumulatorState:
    """An empty accumulator for the gradients of a model: TensorFlow's `ConditionalAccumulator`.

    Unlike TensorFlow's, one accumulator serves the whole model, so every variable averages the same
    gradients, and it counts what it refuses.

    Args:
        like: A pytree of arrays or `jax.ShapeDtypeStruct`s with the gradients' shapes and dtypes.
        tables: The leaves whose gradients are `RowSparse`, picked as in `value_and_sparse_grad`.
        capacity: The number of distinct rows that a table can hold between takes. An int, a dict
            from key names to ints, a prefix tree of ints, or one int for each name in `tables`.
        row_axes: For stacked tables, as given to `value_and_sparse_grad`.
        reduction: In either letter case. `"mean"` divides each row by the weight of the gradients
            that listed it, as TensorFlow does. `"batch_mean"` divides by all accepted weight, which
            gives the gradient of one large batch. `"sum"` does not divide.
        max_staleness: A gradient is stale if `local_step < global_step - max_staleness`.
        skip_nonfinite: Whether to refuse a gradient that holds NaN or infinity. A window whose
            result overflows is dropped too, and its gradients are counted as refused.

    Returns:
        An `AccumulatorState` at step 0.

    Raises:
        ValueError: If `tables` matches nothing, a table has no capacity, or a setting is invalid.
        TypeError: If a leaf is not floating or complex.

    Examples:
        >>> state = jaxops.conditional_accumulator({"w": jnp.zeros(2)})
        >>> for g in (1.0, 3.0):
        ...     state = jaxops.accumulator_apply_gradient(state, 0, {"w": jnp.full(2, g)})
        >>> print(jaxops.accumulator_take_gradient(state, 2).gradient["w"])
        [2. 2.]
    """
    settings = reduction, max_staleness, skip_nonfinite
    return accumulator_for(like, tables, capacity, row_axes, *settings, keeps_order=True)


def accumulator_for(
    like: PyTree,
    tables: Tables,
    capacity: PyTree,
    row_axes: RowAxesSpec,
    reduction: str,
    max_staleness: int,
    skip_nonfinite: bool,
    *,
    keeps_order: bool,
) -> AccumulatorState:
    """An empty accumulator.

    Without `keeps_order`, held rows need not be in order of arrival, and so they are split over
    devices as their table is.
    """
    flat = FlatTree("like", like, is_leaf=is_sparse)
    leaves = [
        _checks.param_like(f"like{path}", leaf)
        for path, leaf in zip(flat.paths, flat.leaves, strict=True)
    ]

    def room(path: str, x: _Like, capacity: int | None, row_axes: int) -> _Room | None:
        if capacity is None:
            return None
        table_shape(f"the table like{path}", x.shape, row_axes)
        return _Room(capacity, x.shape[row_axes:], None if keeps_order else x)

    capacities = _capacities(flat, tables, capacity)
    ranks = pick_row_axes(check_row_axes(row_axes), flat)
    rooms = list(map(room, flat.paths, leaves, capacities, ranks))
    shapes = [leaf.shape for leaf in leaves]
    return _new(flat, leaves, shapes, rooms, reduction, max_staleness, skip_nonfinite)


def sparse_conditional_accumulator(
    shape: Sequence[int | None],
    dtype: DTypeLike = jnp.float32,
    *,
    capacity: int,
    row_axes: int = 1,
    reduction: str = "mean",
    max_staleness: int = 0,
    skip_nonfinite: bool = False,
) -> AccumulatorState:
    """An empty accumulator for one table: TensorFlow's `SparseConditionalAccumulator`.

    `shape` is the table's, starting with None or -1 if the row count is unknown. Memory and time
    depend on `capacity` and the gradients, never on the row count. The other arguments and the
    errors are those of `conditional_accumulator`.

    Returns:
        An `AccumulatorState` at step 0.

    Examples:
        >>> state = jaxops.sparse_conditional_accumulator((10**9, 64), capacity=1000)
        >>> state.sums.values.shape
        (1000, 64)
    """
    _checks.inexact("the accumulator", jnp.dtype(dtype))
    like = jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(dtype))
    row_axes = _checks.static_int("row_axes", row_axes, 1)
    shape = table_shape("shape", shape, row_axes)
    room = _Room(_check_capacity(capacity), cast(Shape, shape[row_axes:]))
    flat = FlatTree("like", like)
    return _new(flat, [like], [shape], [room], reduction, max_staleness, skip_nonfinite)


def check_reduction(reduction: str) -> str:
    if not isinstance(reduction, str) or reduction.lower() not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, but is {reduction!r}")
    return reduction.lower()


class _Room(NamedTuple):
    """The space that an accumulator sets aside for a table's rows."""

    capacity: int
    row_shape: Shape
    beside: Leaf = None
    """The table, if the rows are to be split over devices as its own are."""


def _new(
    flat: FlatTree,
    leaves: Sequence[_Like],
    shapes: Sequence[PartialShape],
    rooms: Sequence[_Room | None],
    reduction: str,
    max_staleness: int,
    skip_nonfinite: bool,
) -> AccumulatorState:
    settings = Settings(
        tuple(shapes),
        tuple(jnp.dtype(leaf.dtype) for leaf in leaves),
        check_reduction(reduction),
        _checks.static_int("max_staleness", max_staleness, 0),
        _checks.flag("skip_nonfinite", skip_nonfinite),
    )
    is_double = any(jnp.finfo(dtype).bits == 64 for dtype in settings.dtypes)
    weight_dtype = jnp.float64 if is_double else jnp.float32

    def no_sum(leaf: _Like, room: _Room | None) -> jax.Array | held_rows.HeldRows:
        if room is None:
            return mesh.full_like(leaf, 0, _dtypes.wide(leaf.dtype))
        return held_rows.empty(
            room.capacity, room.row_shape, _dtypes.wide(leaf.dtype), weight_dtype, room.beside
        )

    def zero() -> jax.Array:
        # Each counter needs a buffer of its own, or the state could not be donated.
        return jnp.zeros((), jnp.int32)

    return AccumulatorState(
        global_step=zero(),
        num_accumulated=zero(),
        weight=jnp.zeros((), weight_dtype),
        status=zero(),
        refused=Refusals._make(zero() for _ in Refusals._fields),
        sums=flat.unflatten(map(no_sum, leaves, rooms)),
        settings=static(settings),
    )


def _capacities(flat: FlatTree, tables: Tables, capacity: PyTree) -> list[int | None]:
    """The capacity of each leaf; None for a dense one."""
    if (tables is None) != (capacity is None):
        raise ValueError(
            "tables and capacity go together: capacity is the number of distinct rows that a table "
            "can hold between takes"
        )
    if tables is None or not flat.leaves:
        return [None] * len(flat.leaves)
    names = table_names(tables)
    if isinstance(capacity, list | tuple) and isinstance(tables, list | tuple) and names:
        if len(capacity) != len(names):
            raise ValueError(f"capacity has {len(capacity)} entries, but tables has {len(names)}")
        capacity = dict(zip(names, capacity, strict=True))
    entries = [(key_names(keys), value) for keys, value in jax.tree.leaves_with_path(capacity)]

    def find(keys: jax.tree_util.KeyPath, path: str) -> int:
        own = key_names(keys)
        matches = [value for names, value in entries if names == own[: len(names)]]
        matches = matches or [value for names, value in entries if set(names) <= set(own)]
        if len(matches) != 1:
            raise ValueError(f"capacity needs one entry for like{path}, but has {len(matches)}")
        return _check_capacity(matches[0])

    return [
        find(keys, path) if is_table else None
        for keys, path, is_table in zip(
            flat.keys, flat.paths, pick_tables(tables, flat), strict=True
        )
    ]


def _check_capacity(capacity: Leaf) -> int:
    return _checks.static_int("capacity", capacity, 1, held_rows.MAX_CAPACITY)
