"""Row ids, and the gather and scatter that every reference is written with.

An id out of range never wraps: a scatter drops it, and a gather returns the nearest row, which the
caller must ignore.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops._types import Array, Ids, Rows, Table
from jaxops.kernels import mesh

PAD: int = _dtypes.INT32_MAX
"""The id that names no row, for filling a batch up to a fixed length. It is the largest int32."""


def is_row(ids: Array, num_rows: int | None) -> Array:
    return (ids >= 0) & (ids < (PAD if num_rows is None else num_rows))


def per_row(x: jax.Array, rows: Rows) -> jax.Array:
    """`x`, which has one entry a row, shaped to broadcast against `rows`."""
    return lax.expand_dims(x, range(x.ndim, rows.ndim))


def zero_padding(ids: Ids, rows: Rows) -> Rows:
    return jnp.where(per_row(ids != PAD, rows), rows, 0)


def gather(table: Table, ids: Ids) -> Rows:
    if table.shape[0] == 0:
        return jnp.zeros((*ids.shape, *table.shape[1:]), table.dtype)
    if ids.shape == (1,):
        return gather(table, _with_spare(ids, PAD))[:1]
    if table.dtype == jnp.bfloat16:
        # JAX 0.10 on CPU gathers from a float32 conversion, which it would hoist out of a loop.
        table, ids = lax.optimization_barrier((table, ids))
    return table.at[ids].get(
        mode="clip", wrap_negative_indices=False, out_sharding=mesh.rows_sharding(table)
    )


def scatter(table: Table, ids: Ids, method: Literal["set", "add", "min"], rows: Rows) -> Table:
    if ids.shape == (1,):
        ids, rows = _with_spare(ids, PAD), _with_spare(rows, 0)
    if sharding := mesh.rows_sharding(table):
        rows = jax.sharding.reshard(rows, sharding)
    return getattr(table.at[ids], method)(
        rows, mode="drop", wrap_negative_indices=False, out_sharding=mesh.table_sharding(table)
    )


def _with_spare(x: jax.Array, fill: int) -> jax.Array:
    """XLA turns access to one row into a slice, and may move copies of that past `after`."""
    return jnp.concatenate([x, jnp.full_like(x, fill)])
