"""Rounding an update so that a 16-bit value lands on a neighbour of the exact sum, without bias.

The random bits are a hash of a key, the row and the column, so they depend on neither the batch
nor the back end.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids, Rows, Table
from jaxops.lowering.operation import operation
from jaxops.rows.indexing import GOLDEN, mix, per_row
from jaxops.rows.read import read_rows
from jaxops.rows.stacks import row_axes_of, with_one_row_axis
from jaxops.sharding import mesh


def make_key(*numbers: jax.Array | int) -> jax.Array:
    """An int32 that depends on each of the 32-bit numbers."""
    key = jnp.uint32(0)
    for number in numbers:
        key = mix((key + GOLDEN) ^ jnp.asarray(number).astype(jnp.uint32))
    return key.astype(jnp.int32)


def round_rows(table: Table, ids: Ids, update: Rows, key: jax.Array) -> Rows:
    """The float32 update of distinct rows, rounded. For `PAD`, the result may be anything."""
    row_axes = row_axes_of(table, update)
    if mesh.is_sharded(table):
        return round_for(read_rows(table, ids, row_axes), ids, update, key)
    return round_at(with_one_row_axis(table, row_axes), ids, update, key)


def round_for(
    old: Rows, ids: Ids, update: Rows, key: jax.Array, first_column: jax.Array | int = 0
) -> Rows:
    """As `round_rows`, for rows that have been read already, from this column on."""
    update = mesh.retype(update, jax.typeof(old))
    return _rounded(old, update, _uniform(key, per_row(ids, update), update.shape, first_column))


def round_whole(array: jax.Array, update: jax.Array, key: jax.Array) -> jax.Array:
    """As `round_rows`, for an update of every row."""
    rows = lax.broadcasted_iota(jnp.int32, array.shape, 0) if array.ndim else jnp.int32(0)
    return _rounded(array, update, _uniform(key, rows, array.shape))


def _uniform(
    key: jax.Array, ids: jax.Array, shape: tuple[int, ...], first_column: jax.Array | int = 0
) -> jax.Array:
    """Odd multiples of 2^-24 in (0, 1)."""
    columns = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32).reshape(
        (1, *shape[1:])[: len(shape)]
    )
    columns += jnp.asarray(first_column).astype(jnp.uint32)
    row_keys = mix(mix(ids.astype(jnp.uint32)) ^ key.astype(jnp.uint32))
    return (mix(row_keys + columns * GOLDEN) >> 8 | 1).astype(jnp.float32) * 2.0**-24


@jax.custom_jvp
def _rounded(narrow: jax.Array, update: jax.Array, uniform: jax.Array) -> jax.Array:
    info, old = jnp.finfo(narrow.dtype), narrow.astype(jnp.float32)
    total = old + update
    # What float32 loses of a tiny update still has to count towards the odds.
    lost = update - (total - old)
    # Take the exponent of the exact sum. It is one less if `total` rounded up to a power of two.
    is_less = (lost != 0) & ((lost < 0) != (total < 0))
    bits = lax.bitcast_convert_type(jnp.abs(total), jnp.int32) - is_less.astype(jnp.int32)
    field = jnp.clip(bits >> 23, info.minexp + 127, 254)
    # Count in gaps between neighbours. A gap itself may be subnormal, which XLA flushes to zero.
    down, up = (lax.bitcast_convert_type(x << 23, jnp.float32) for x in (255 - field, field))
    steps = total * down * 2.0 ** (info.nmant - 1)
    low = jnp.floor(steps)
    fraction = (steps - low) + lost * down * 2.0 ** (info.nmant - 1)
    target = (low + jnp.floor(fraction + uniform)) * 2.0**-info.nmant * up
    largest = float(info.max)
    return jnp.where(jnp.abs(total) <= largest, jnp.clip(target, -largest, largest) - old, update)


# On average the result is the update itself, so it has the update's derivative.
_rounded.defjvp(lambda primals, tangents: (_rounded(*primals), tangents[1]))


@operation("round", lambda table, ids, update, key: update)
def round_at(table: Table, ids: Ids, update: Rows, key: jax.Array) -> Rows:
    return round_for(read_rows(table, ids), ids, update, key)
