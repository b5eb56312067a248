"""Primitives that hide a lookup, written again in plain JAX so that the lookup shows.

A sparse matrix times a table is a weighted bag for each row of the matrix. Our own kernels turn up
in a loss that takes a gradient inside itself, as one with a penalty on a slope does.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops._types import Eqn, Jaxpr, Rows, Table
from jaxops.autodiff.rewritten import Views
from jaxops.jaxpr import equations
from jaxops.jaxpr.primitives import is_understood
from jaxops.lowering.operation import on_leaves
from jaxops.rows import pool, read
from jaxops.rows.indexing import is_row, per_row
from jaxops.rows.stacks import ravel

_Function = Callable[..., jax.Array | Sequence[jax.Array]]


def expand(eqn: Eqn, views: Views) -> Jaxpr | None:
    """A jaxpr with the equation's operands and results; None if it hides no lookup."""
    rule, table_at = _RULES.get(eqn.primitive.name, (None, 0))
    has_table = any(views) if table_at is None else views[table_at]
    return _traced(eqn, rule(eqn)) if rule and has_table else None


def expand_sparse_product(eqn: Eqn) -> Jaxpr | None:
    """As `expand`, for a sparse matrix times any array; None for any other equation."""
    rule, _ = _RULES.get(eqn.primitive.name, (None, 0))
    return _traced(eqn, rule(eqn)) if rule and rule in (_bcoo_product, _bcsr_product) else None


def _traced(eqn: Eqn, function: _Function | None) -> Jaxpr | None:
    if function is None:
        return None
    with equations.context_of(eqn):
        return jax.make_jaxpr(function)(*(var.aval for var in eqn.invars))


def _coordinates(data: jax.Array, indices: jax.Array) -> list[jax.Array]:
    """For each axis of a BCOO matrix, where each entry of its data lies on that axis."""
    batch = [lax.broadcasted_iota(jnp.int32, data.shape, i) for i in range(data.ndim - 1)]
    stored = jnp.unstack(_dtypes.to_int32(indices)[0], axis=-1)
    return [*batch, *(jnp.broadcast_to(x, data.shape) for x in stored)]


def _rows_at(array: jax.Array, coordinates: Sequence[jax.Array]) -> Rows:
    """A sparse matrix is padded with coordinates out of range, which read zeros."""
    return array.at[tuple(coordinates)].get(mode="fill", fill_value=0)


def _bcoo_product(eqn: Eqn) -> _Function | None:
    """`matrix @ table`, for a matrix that has one number in each stored entry."""
    (summed, table_axes), (paired, _) = eqn.params["dimension_numbers"]
    shape, result = eqn.params["lhs_spinfo"].shape, eqn.outvars[0].aval
    num_batch = eqn.invars[0].aval.ndim - 1
    has_blocks = num_batch != eqn.invars[-2].aval.ndim - (1 if len(eqn.invars) == 4 else 2)
    if has_blocks or paired or tuple(table_axes) != (0,) or summed[0] < num_batch:
        return None
    kept = [axis for axis in range(len(shape)) if axis != summed[0]]
    sizes = tuple(shape[axis] for axis in kept)

    def product(data: jax.Array, indices: jax.Array, table: Table) -> jax.Array:
        data = jnp.broadcast_to(data, (*shape[:num_batch], data.shape[-1]))
        at = [x.ravel() for x in _coordinates(data, indices)]
        rows = _rows_at(table, [at[summed[0]]]).astype(result.dtype)
        terms = rows * per_row(data.ravel().astype(result.dtype), rows)
        if not kept:
            return terms.sum(0)
        coordinates = [jnp.where(at[i] < 0, at[i] + shape[i], at[i]) for i in kept]
        is_inside = functools.reduce(jnp.logical_and, map(is_row, coordinates, sizes))
        bags = jnp.where(is_inside, ravel(coordinates, sizes), -1)
        return jax.ops.segment_sum(terms, bags, math.prod(sizes)).reshape(result.shape)

    return product if is_understood(eqn) else None


def _bcsr_product(eqn: Eqn) -> _Function | None:
    from jax.experimental import sparse  # It is slow to import, and is in use if we get here.

    def product(data: jax.Array, indices: jax.Array, starts: jax.Array, table: Table) -> Any:
        matrix = sparse.BCSR((data, indices, starts), shape=eqn.params["lhs_spinfo"].shape)
        assert bcoo_product is not None
        return bcoo_product(data, matrix.to_bcoo().indices, table)

    return product if (bcoo_product := _bcoo_product(eqn)) else None


def _bcoo_sampled(eqn: Eqn) -> _Function | None:
    """The gradient of `matrix @ table` for the matrix's data: a dot product for each entry."""
    (left, table, _), result = (var.aval for var in eqn.invars), eqn.outvars[0].aval
    summed, (paired, _) = eqn.params["dimension_numbers"]
    num_kept = left.ndim - table.ndim + 1
    row_axes = [[*range(num_kept, left.ndim)], [*range(1, table.ndim)]]
    indices = eqn.invars[2].aval
    if paired or [*map(list, summed)] != row_axes or result.ndim != indices.ndim - 1:
        return None

    def dots(left: jax.Array, table: Table, indices: jax.Array) -> jax.Array:
        *coordinates, ids = _coordinates(jnp.empty(result.shape), indices)
        rows = _rows_at(table, [ids]).astype(result.dtype)
        others = jnp.broadcast_to(_rows_at(left, coordinates).astype(result.dtype), rows.shape)
        return jnp.sum(others * rows, range(result.ndim, rows.ndim))

    return dots if is_understood(eqn) else None


def _reference(function: _Function) -> Callable[[Eqn], _Function]:
    return lambda eqn: functools.partial(on_leaves, function, **eqn.params)


# Each primitive's name maps to its rule, and to the position of the table among its operands,
# which is None if it has several.
_RULES: dict[str, tuple[Callable[[Eqn], _Function | None], int | None]] = {
    "bcoo_dot_general": (_bcoo_product, 2),
    "bcsr_dot_general": (_bcsr_product, 3),
    "bcoo_dot_general_sampled": (_bcoo_sampled, 1),
    pool.pool_one.primitive.name: (_reference(pool.pool_one.reference), 0),
    pool.pool_several.primitive.name: (_reference(pool.pool_several.reference), None),
    pool.dots.primitive.name: (_reference(pool.dots.reference), 0),
    read.read.primitive.name: (_reference(read.by_indexing), 0),
}
