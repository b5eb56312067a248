"""Reading and writing rows of a table without copying it.

An id out of range never wraps: a write drops it, and a read returns some other row, which the
caller must ignore.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops._tree import PyTree
from jaxops.sparse import mesh
from jaxops.sparse.ids import PAD
from jaxops.sparse.merge import merge


def per_row(x: jax.Array, rows: Any) -> jax.Array:
    """`x`, which has one entry a row, shaped to broadcast against `rows`."""
    return lax.expand_dims(x, range(x.ndim, rows.ndim))


def read_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    if table.shape[0] == 0:
        return jnp.zeros((*ids.shape, *table.shape[1:]), table.dtype)
    if len(ids) == 1:
        return read_rows(table, _with_spare(ids, PAD))[:1]
    if table.dtype == jnp.bfloat16:
        # JAX 0.10 on CPU gathers from a float32 conversion, which it would hoist out of a loop.
        table, ids = lax.optimization_barrier((table, ids))
    return table.at[ids].get(
        mode="clip", wrap_negative_indices=False, out_sharding=mesh.rows_sharding(table)
    )


def fetch_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`read_rows` for rows that will be kept, not fused into one consumer. No id is negative."""
    rows = read_rows(table, ids)
    if table.ndim == 1 or table.dtype not in (jnp.float32, jnp.float64) or mesh.is_on_mesh(table):
        return rows

    # On a CPU, a bare gather copies rows one cache miss after another. With arithmetic fused in,
    # the misses overlap. So divide by ones that XLA cannot see through. It would move anything
    # cheaper, even a division by one number a row, into the consumers and leave the gather bare.
    def fused(rows: jax.Array) -> jax.Array:
        ones = (per_row(ids, rows) | lax.broadcasted_iota(jnp.int32, rows.shape, 1)) >= 0
        return rows / ones.astype(rows.dtype)

    return lax.platform_dependent(rows, cpu=fused, default=lambda rows: rows)


def write_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Overwrites the rows of distinct ids."""
    return _scatter(table, ids, rows.astype(table.dtype))


def add_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Adds to rows. Ids may repeat; a half-precision row is rounded once."""
    if _dtypes.wide(table.dtype) == table.dtype:
        return _scatter(table, mesh.replicate(ids), mesh.replicate(rows.astype(table.dtype)), "add")
    ids, rows, _ = merge(ids, rows, table.shape[0])
    return write_rows(table, ids, read_rows(table, ids).astype(rows.dtype) + rows)


def _scatter(table: jax.Array, ids: jax.Array, rows: jax.Array, method: str = "set") -> jax.Array:
    if len(ids) == 1:
        ids, rows = _with_spare(ids, PAD), _with_spare(rows, 0)
    return getattr(table.at[ids], method)(
        mesh.place(rows, mesh.rows_sharding(table)),
        mode="drop",
        wrap_negative_indices=False,
        out_sharding=mesh.table_sharding(table),
    )


def _with_spare(x: jax.Array, fill: int) -> jax.Array:
    """XLA turns access to one row into a slice, and may move copies of that past `after`."""
    return jnp.concatenate([x, jnp.full_like(x, fill)])


def after(ids: jax.Array, earlier: PyTree) -> jax.Array:
    """`ids` unchanged, but computed from every array in `earlier`.

    XLA updates a table in place only if every read of the old table is certain to come before the
    write; otherwise it copies the table. A write at these ids has to wait for `earlier`. An
    `optimization_barrier` does not have that effect in JAX 0.10.
    """
    axes = mesh.varying_axes(jax.typeof(ids))
    for x in jax.tree.leaves(earlier):
        is_number = jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool
        if is_number and x.size and mesh.varying_axes(jax.typeof(x)) <= axes:
            total = jnp.sum(lax.stop_gradient(x).real.astype(jnp.float32))
            ids = ids + ((total < 0) & (total > 0)).astype(ids.dtype)
    return ids
