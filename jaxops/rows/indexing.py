"""Row ids, and the gather and scatter that every reference is written with.

An id out of range never wraps: a scatter drops it, and a gather returns the nearest row, which the
caller must ignore.
"""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import _dtypes
from jaxops._types import Ids, Rows, Table
from jaxops.rows.stacks import count_rows, row_axes_of, unravel
from jaxops.sharding import mesh

PAD: int = _dtypes.INT32_MAX
"""The id that names no row, for filling a batch up to a fixed length. It is the largest int32."""
GOLDEN = np.uint32(0x9E3779B9)
"""Added to a number before `mix`, since `mix` maps 0 to 0."""


def is_row(ids: jax.Array, num_rows: int | None) -> jax.Array:
    return (ids >= 0) & (ids < (PAD if num_rows is None else num_rows))


def per_row(x: jax.Array, rows: Rows) -> jax.Array:
    """`x`, which has one entry a row, shaped to broadcast against `rows`."""
    return lax.expand_dims(x, range(x.ndim, rows.ndim))


def zero_padding(ids: Ids, rows: Rows) -> Rows:
    return jnp.where(per_row(ids != PAD, rows), rows, 0)


def mix(x: jax.Array) -> jax.Array:
    """A hash of uint32 that is a bijection, so no two values collide."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def gather(table: Table, ids: Ids, row_axes: int = 1) -> Rows:
    if 0 in table.shape[:row_axes]:
        return jnp.zeros((*ids.shape, *table.shape[row_axes:]), table.dtype)
    if ids.shape == (1,):
        return gather(table, _with_spare(ids, PAD), row_axes)[:1]

    def read(table: Table, ids: Ids) -> Rows:
        sharding = mesh.rows_sharding(table, row_axes)
        rows = table.at[unravel(ids, table.shape[:row_axes])]
        return rows.get(mode="clip", wrap_negative_indices=False, out_sharding=sharding)

    def tied(table: Table, ids: Ids) -> Rows:
        # On a CPU, JAX 0.10 gathers from a float32 conversion of the table. In a loop it would
        # hoist that out, and so convert every row, unless the table is tied to the loop's ids.
        return read(*lax.optimization_barrier((table, ids)))

    if table.dtype == jnp.bfloat16:
        return lax.platform_dependent(table, ids, cpu=tied, default=read)
    return read(table, ids)


def scatter(
    table: Table,
    ids: Ids,
    method: Literal["set", "add", "min"],
    rows: Rows,
    are_distinct: bool = False,
) -> Table:
    """With "set", the ids that name a row must be distinct."""
    row_axes = row_axes_of(table, rows)
    if ids.shape == (1,):
        ids, rows = _with_spare(ids, PAD), _with_spare(rows, 0)
    if are_distinct := are_distinct or method == "set":
        # Unless promised `unique_indices`, XLA's deterministic mode scatters one row at a time. The
        # promise covers the ids that are dropped too, so each gets a negative number of its own.
        dropped = -1 - jnp.arange(ids.shape[0], dtype=jnp.int32)
        ids = jnp.where(is_row(ids, count_rows(table.shape, row_axes)), ids, dropped)
    if sharding := mesh.rows_sharding(table, row_axes):
        rows = jax.sharding.reshard(rows, sharding)
    return getattr(table.at[unravel(ids, table.shape[:row_axes])], method)(
        rows,
        mode="drop",
        unique_indices=are_distinct,
        wrap_negative_indices=False,
        out_sharding=mesh.table_sharding(table),
    )


def _with_spare(x: jax.Array, fill: int) -> jax.Array:
    """`x` with a second entry, which names no row.

    XLA turns access to one row into a slice. It may move that past `after`, and so copy the table.
    """
    return jnp.concatenate([x, jnp.full_like(x, fill)])
