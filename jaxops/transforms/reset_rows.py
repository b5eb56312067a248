"""Making rows of a table, and all that an optimizer holds for them, as new.

A slot's new rows are the result of `init` for a small copy of the params, in which each table has
only its new values. Two things are not slots: a row's time of last update is set to the present,
and a gradient that is held for it is dropped.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxops import _boxes, _checks, _dtypes
from jaxops._tree import (
    FlatTree,
    check_row_axes,
    map_records,
    pick_by_name,
    pick_row_axes,
    pick_tables,
)
from jaxops._types import Ids, Leaf, Params, PyTree, RowAxesSpec, Rows, Table, Tables
from jaxops.engine.update import MIN_LENGTH
from jaxops.ops import accumulator_rules
from jaxops.ops.accumulator_state import AccumulatorState
from jaxops.rows.draw import draw_rows
from jaxops.rows.fill import fill_rows
from jaxops.rows.stacks import count_rows
from jaxops.sharding import mesh
from jaxops.sparse.ids import check_ids
from jaxops.sparse.shapes import table_shape
from jaxops.transforms.analysis.row_axes import MixesRows
from jaxops.transforms.analysis.slots import find_slots, traced_tables
from jaxops.transforms.exact_state import Ring
from jaxops.transforms.rmsprop import RMSPropState
from jaxops.transforms.wrapping import check_transformation


def reset_rows(
    tx: optax.GradientTransformation,
    params: Params,
    opt_state: optax.OptState,
    tables: Tables,
    ids: Leaf,
    values: PyTree,
    *,
    row_axes: RowAxesSpec = 1,
) -> tuple[Params, optax.OptState]:
    """Gives rows new values, and makes the optimizer forget their past. Other rows do not change.

    The rows' slots become `tx.init` of the new values. Any gradients that `accumulate_gradients`
    holds for them are dropped, and `exact` and `rmsprop` take them to have missed no step. What all
    rows share, such as Adam's step count, stays as it is.

    Args:
        tx: The optimizer. For the tables, it must be one that `lazy` accepts, or one of ours. Its
            `init` is called on tables with fewer rows, so no mask or label may go by their number.
        params: Those that the optimizer is given.
        opt_state: Its state.
        tables: As in `value_and_sparse_grad`. They must all have the same number of rows.
        ids: A vector of rows, such as `fresh` from `vocabulary_admit`. `PAD` names no row, and nor
            does a traced id out of range. If an id repeats, its last position counts.
        values: A scalar; or `k` rows, which the ids take in turn, so that the j-th id that names a
            row takes row `j % k`; or a dict of those, with an entry for each table, by a key name
            in its path.
        row_axes: As in `value_and_sparse_grad`.

    Returns:
        `(params, opt_state)`.

    Raises:
        ValueError: If the shapes disagree, a concrete id is out of range, the state is not that of
            `tx`, or it does not keep a table's rows apart.

    Examples:
        >>> tx = jaxops.lazy(optax.sgd(1.0, momentum=0.9))
        >>> params = jnp.zeros(4)
        >>> _, state = tx.update(jnp.ones(4), tx.init(params))
        >>> params, state = jaxops.reset_rows(tx, params, state, True, [2, 0], [5.0, 6.0])
        >>> print(params, state[0].trace)
        [6. 0. 5. 0.] [0. 1. 0. 1.]
    """
    tx, flat = check_transformation(tx, "tx"), FlatTree("params", params)
    picked = _pick(flat, tables, values, row_axes)
    ids = jnp.asarray(check_ids("ids", ids, picked[0].num_rows))
    state = FlatTree("opt_state", opt_state)
    new = _new_rows(tx, flat, state, picked)
    if ids.size == 0:
        return params, opt_state
    ids, arrays = mesh.replicate(ids), _arrays(flat, state)
    filled = _fill(
        ids, [arrays[i] for i in new], [x.astype(arrays[i].dtype) for i, x in new.items()]
    )
    return _written(flat, state, picked, ids, dict(zip(new, filled, strict=True)))


def reset_to_draws(
    tx: optax.GradientTransformation,
    params: Params,
    opt_state: optax.OptState,
    draws: Mapping[int, Callable[[jax.Array], Rows]],
    ids: Ids,
    seeds: jax.Array,
) -> tuple[Params, optax.OptState]:
    """As `reset_rows`, for distinct ids, with values that are drawn only for those that name a row.

    For each table, by its position among the params, `draws` makes a batch of one row from that
    row's entry in `seeds`.
    """
    flat, state = FlatTree("params", params), FlatTree("opt_state", opt_state)
    ids, arrays = mesh.replicate(ids), _arrays(flat, state)
    picked = [_Table(i, arrays[i], 1, arrays[i]) for i in draws]

    def draw(seed: jax.Array) -> dict[int, Rows]:
        drawn = [x._replace(values=_as_stored(draws[x.position](seed), x.array)) for x in picked]
        return _new_rows(tx, flat, state, drawn)

    return _written(flat, state, picked, ids, draw_rows(arrays, ids, seeds, draw))


_fill = jax.jit(fill_rows)


class _Table(NamedTuple):
    position: int
    array: Table
    row_axes: int
    values: Rows

    @property
    def num_rows(self) -> int | None:
        return count_rows(self.array.shape, self.row_axes)


def _arrays(flat: FlatTree, state: FlatTree) -> list[Leaf]:
    """The leaves of the params, and then those of the state."""
    return list(map(_boxes.unboxed, [*flat.leaves, *state.leaves]))


def _written(
    flat: FlatTree, state: FlatTree, tables: list[_Table], ids: Ids, new: dict[int, Table]
) -> tuple[Params, optax.OptState]:
    """The params and the state, with these of their `_arrays`, and no record of the rows."""
    old = [*flat.leaves, *state.leaves]
    leaves = [_boxes.boxer(x)(new[i]) if i in new else x for i, x in enumerate(old)]
    row_ranks = {flat.paths[x.position]: x.array.ndim - x.row_axes for x in tables}
    opt_state = state.unflatten(leaves[len(flat.leaves) :])
    drop = functools.partial(accumulator_rules.without_rows, ids=ids, row_ranks=row_ranks)
    return flat.unflatten(leaves[: len(flat.leaves)]), map_records(
        drop, AccumulatorState, opt_state
    )


def _pick(flat: FlatTree, tables: Tables, values: PyTree, row_axes: RowAxesSpec) -> list[_Table]:
    ranks, picked = pick_row_axes(check_row_axes(row_axes), flat), []
    options = pick_by_name("values", values, flat) if isinstance(values, Mapping) else None
    for i in np.flatnonzero(pick_tables(tables, flat)).tolist():
        owner, name, own = f"params{flat.paths[i]}", "values", values
        table = _checks.as_array(owner, flat.leaves[i])
        _checks.inexact(f"the table {owner}", table.dtype)
        _checks.on_device(owner, table)
        table_shape(f"the table {owner}", table.shape, ranks[i])
        if options is not None:
            if len(options[i]) != 1:
                raise ValueError(f"values needs one entry for {owner}, but has {len(options[i])}")
            name, own = f"values[{options[i][0]!r}]", values[options[i][0]]
        picked.append(_Table(i, table, ranks[i], _as_rows(name, own, owner, table, ranks[i])))
        if (first := picked[0]).num_rows != picked[-1].num_rows:
            raise ValueError(
                f"{owner} has {picked[-1].num_rows} rows, but params{flat.paths[first.position]} "
                f"has {first.num_rows}; reset each with its own ids, in a call of its own"
            )
    used = {options[table.position][0] for table in picked} if options else set()
    if options and (unused := [name for name in values if name not in used]):
        raise ValueError(f"values has an entry for {unused[0]!r}, which is not among tables")
    return picked


def _as_rows(name: str, values: Leaf, owner: str, table: Table, row_axes: int) -> Rows:
    rows, row = _checks.as_array(name, values, table.dtype), table.shape[row_axes:]
    if rows.shape and (rows.shape[1:] != row or rows.shape[0] == 0):
        raise ValueError(
            f"{name} has shape {rows.shape}, but must be a scalar, or one or more rows of shape "
            f"{row} like those of {owner}"
        )
    if _dtypes.is_complex(rows.dtype):
        _checks.same_kind(name, rows.dtype, owner, table.dtype)
    rows = _as_stored(rows, table)
    return rows if rows.shape else jnp.broadcast_to(rows, (1, *row))


def _as_stored(rows: Rows, table: Table) -> Rows:
    """A float32 slot that starts as a copy of a 16-bit table must get the rounded values."""
    rows = _dtypes.widen(jnp.asarray(rows, table.dtype))
    return mesh.replicate(_dtypes.cast(rows, table.dtype))


def _new_rows(
    tx: optax.GradientTransformation, flat: FlatTree, state: FlatTree, tables: list[_Table]
) -> dict[int, Rows]:
    """The new rows of the tables and of their slots, by their positions among the `_arrays`."""
    leaves, by_position = list(map(_boxes.unboxed, flat.leaves)), {x.position: x for x in tables}
    owners = slot_owners(tx, flat, {x.position: x.row_axes for x in tables})
    for table in tables:
        leaves[table.position] = jnp.expand_dims(table.values, range(1, table.row_axes))
    fresh = FlatTree("tx.init(params)", tx.init(flat.unflatten(leaves)))
    if fresh.paths != state.paths:
        odd = sorted(set(fresh.paths) ^ set(state.paths)) or state.paths
        raise ValueError(
            f"opt_state and tx.init(params) differ at {odd[0]}; pass the optimizer that made the "
            "state, and the params that it was made for"
        )
    # The small params give other settings, so `fresh` has to borrow the real state's structure.
    new = up_to_date(*map(state.unflatten, (fresh.leaves, state.leaves)))
    slots = {}
    for i, (path, rows) in enumerate(zip(state.paths, jax.tree.leaves(new), strict=True)):
        if path in owners:
            table = by_position[owners[path]]
            slots[i] = mesh.replicate(jax.lax.collapse(rows, 0, table.row_axes))
            shape = (*table.array.shape[: table.row_axes], *slots[i].shape[1:])
            own = _boxes.unboxed(state.leaves[i]).shape
            _checks.same_shape(f"opt_state{path}", own, f"tx.init(params){path}", shape)
    own_rows = {x.position: x.values for x in tables}
    return own_rows | {len(flat.leaves) + i: rows for i, rows in slots.items()}


def up_to_date(fresh: optax.OptState, current: optax.OptState) -> optax.OptState:
    """A state from `init`, with its rows marked as up to date at the time of `current`."""

    def marked(x: Leaf, now: Leaf) -> Leaf:
        if isinstance(x, Ring):
            return x._replace(stamps=x.stamps + now.position)
        return x._replace(last_step=jax.tree.map(lambda y: y + now.count, x.last_step))

    return map_records(marked, (Ring, RMSPropState), fresh, current)


def slot_owners(
    tx: optax.GradientTransformation, flat: FlatTree, row_axes: Mapping[int, int]
) -> dict[str, int]:
    """For each slot, by its path, its table. Tables go by their positions among the params."""
    leaves = list(map(_boxes.unboxed, flat.leaves))
    traced = traced_tables({i: (k, MIN_LENGTH) for i, k in row_axes.items()})
    try:
        owners = find_slots(tx.init, flat, leaves, traced)
    except MixesRows as reason:
        raise ValueError(
            f"reset_rows cannot find the rows' state, because tx {reason}; pick its tables, masks "
            "and labels by name and not by size, and give the tables an optimizer that lazy accepts"
        ) from reason.__cause__
    return {path: owner.position for path, owner in owners.items()}
