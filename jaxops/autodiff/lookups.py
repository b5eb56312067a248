"""Rules for the operations that read rows of a table.

Each works out which rows its operation reads, and how to get the operation's result from those rows
alone, mostly by replaying it on them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives as p

from jaxops import _dtypes
from jaxops._types import Array, Eqn, Rows, Scalar, Shape, Table
from jaxops.autodiff.program import Listing, Operand, Outcome, Program, Site, View, materialize
from jaxops.kernels import mesh
from jaxops.kernels.indexing import PAD
from jaxops.kernels.read import read_rows
from jaxops.tracing import jaxprs

_Mode = lax.GatherScatterMode


class _Read(NamedTuple):
    ids: jax.Array
    """The rows to read, all in range."""
    listed: jax.Array
    """The same, with `PAD` for those whose gradient the operation drops."""
    finish: Callable[[jax.Array], jax.Array]


class _Rule(NamedTuple):
    num_ids: int
    plan: Callable[..., _Read]
    """Takes the operands after the table."""


def lookup(eqn: Eqn, view: View, is_live: bool) -> Program | None:
    """The program for `eqn`, whose first operand is a table; None if it is no lookup."""
    make_rule = _RULES.get(eqn.primitive)
    rule = make_rule and make_rule(eqn, eqn.invars[0].aval.shape)
    if not rule:
        return None
    result = eqn.outvars[0].aval
    has_site = is_live and not view.is_frozen

    def run(tables: Sequence[Table], args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
        # The rows can be read only in the memory that the model reads them in.
        moves = tuple(x for x in view.deferred if _changes_memory(x))
        (table,) = materialize(tables, [View(view.table, moves)])
        read = rule.plan(*map(mesh.retype, args[1:]))
        with mesh.context_of(table):
            rows = read_rows(table, mesh.retype(read.ids))
            rows = mesh.vary(rows, mesh.varying_axes(result))
            if has_site:
                # Subtracting keeps the sign of a zero in the table, which adding would lose.
                rows = rows - (-zeros[0])
            listed = [Listing(mesh.vary(mesh.retype(read.listed), mesh.varying_axes(result)))]
        rows = mesh.retype(rows)
        for deferred in view.deferred:
            if deferred.primitive is p.convert_element_type_p:
                rows = rows.astype(deferred.params["new_dtype"])
        if view.is_frozen:
            rows = lax.stop_gradient(rows)
        return [mesh.retype(read.finish(rows), result)], listed if has_site else []

    site = Site(view.table, rule.num_ids, mesh.varying_axes(result))
    return Program(run, [None], [site] if has_site else [])


def _gather(eqn: Eqn, shape: Shape) -> _Rule | None:
    numbers, sizes, mode = (eqn.params[k] for k in ("dimension_numbers", "slice_sizes", "mode"))
    if 0 not in numbers.start_index_map or _is_every_row(sizes[0], shape):
        return None
    column = numbers.start_index_map.index(0)
    batch = eqn.invars[1].aval.shape[:-1]
    result = eqn.outvars[0].aval
    count, height = math.prod(batch), sizes[0]
    last_starts = np.array(
        [shape[axis] - sizes[axis] for axis in numbers.start_index_map], np.int32
    )
    is_whole_rows = (
        sizes[1:] == shape[1:]
        and not numbers.operand_batching_dims
        and numbers.offset_dims == tuple(range(len(batch), result.ndim))
    )

    def plan(indices: jax.Array) -> _Read:
        indices, _ = _dtypes.to_int32(indices)
        clipped = jnp.clip(indices, 0, lax.expand_dims(last_starts, range(len(batch))))
        inside = jnp.all(clipped == indices, axis=-1)
        ids = clipped[..., column].reshape(count, 1) + np.arange(height, dtype=np.int32)[None]
        # Only "clip" trains the row that it clamps to. The other modes drop the gradient.
        listed = ids if mode == _Mode.CLIP else jnp.where(inside.reshape(count, 1), ids, PAD)
        clamps = mode in (_Mode.CLIP, _Mode.PROMISE_IN_BOUNDS)

        def finish(rows: jax.Array) -> jax.Array:
            if result.size == 0:
                return jnp.zeros(result.shape, result.dtype)
            if is_whole_rows and clamps:
                return rows.reshape(result.shape)
            if is_whole_rows and mode == _Mode.FILL_OR_DROP:
                fill = eqn.params["fill_value"]
                keep = lax.expand_dims(inside, range(len(batch), result.ndim))
                fill = jnp.asarray(np.nan if fill is None else fill, result.dtype)
                return jnp.where(keep, rows.reshape(result.shape), fill)
            starts = (height * jnp.arange(count, dtype=jnp.int32)).reshape(batch)
            local = indices.at[..., column].set(starts if clamps else jnp.where(inside, starts, -1))
            return _replay(eqn, [rows, local], indices_are_sorted=False)

        return _Read(ids.ravel(), listed.ravel(), finish)

    return _Rule(count * height, plan)


def _dynamic_slice(eqn: Eqn, shape: Shape) -> _Rule | None:
    height = eqn.params["slice_sizes"][0]
    if _is_every_row(height, shape):
        return None

    def plan(start: Scalar, *others: Scalar) -> _Read:
        first = jnp.clip(_dtypes.to_int32(start)[0], 0, shape[0] - height)
        ids = first + np.arange(height, dtype=np.int32)
        return _Read(ids, ids, lambda rows: _replay(eqn, [rows, jnp.zeros_like(start), *others]))

    return _Rule(height, plan)


def _slice(eqn: Eqn, shape: Shape) -> _Rule | None:
    starts, limits = eqn.params["start_indices"], eqn.params["limit_indices"]
    strides = eqn.params["strides"] or (1,) * len(shape)
    height = len(range(starts[0], limits[0], strides[0]))
    if _is_every_row(height, shape):
        return None

    def plan() -> _Read:
        ids = starts[0] + strides[0] * lax.iota(jnp.int32, height)
        window = (0, *starts[1:]), (height, *limits[1:]), (1, *strides[1:])
        return _Read(ids, ids, lambda rows: lax.slice(rows, *window))

    return _Rule(height, plan)


def _only_row(eqn: Eqn, shape: Shape) -> _Rule | None:
    """flax's `Embed` broadcasts a table that has one row instead of indexing it."""
    if shape[0] != 1 or len(eqn.invars) != 1:
        return None

    def plan() -> _Read:
        ids = jnp.zeros(1, jnp.int32)
        return _Read(ids, ids, lambda rows: _replay(eqn, [rows]))

    return _Rule(1, plan)


_RULES = {
    p.gather_p: _gather,
    p.dynamic_slice_p: _dynamic_slice,
    p.slice_p: _slice,
    p.broadcast_in_dim_p: _only_row,
}


def _changes_memory(eqn: Eqn) -> bool:
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    return eqn.primitive is p.device_put_p and before.memory_space != after.memory_space


def _is_every_row(height: int, shape: Shape) -> bool:
    return height == shape[0] > 1


def _replay(eqn: Eqn, args: Sequence[Array], **changes: object) -> jax.Array:
    axes = mesh.varying_axes(eqn.outvars[0].aval)
    return jaxprs.bind(eqn, [mesh.vary(x, axes) for x in args], **changes)[0]
