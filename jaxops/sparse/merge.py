"""Merging repeated ids."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import _dtypes
from jaxops.sparse import mesh
from jaxops.sparse.ids import PAD, in_range, put, take


class Merged(NamedTuple):
    """Distinct ids in order of first appearance, then `PAD`; their sums, at least float32."""

    ids: jax.Array
    values: jax.Array
    size: jax.Array


class Groups(NamedTuple):
    """Distinct ids as in `Merged`, and the position among them of each id given."""

    ids: jax.Array
    target: jax.Array
    """`PAD` for an id that is out of range."""
    size: jax.Array


@jax.jit(static_argnames=("num_rows", "spare"))
def merge(ids: Any, values: Any, num_rows: int | None, spare: int = 0) -> Merged:
    """Sums the values of equal ids and drops those out of range. The length grows by `spare`."""
    ids, target, size = group(ids, num_rows)
    values = _dtypes.widen(mesh.replicate(values))
    zeros = jnp.zeros_like(values, shape=(len(ids) + spare, *values.shape[1:]))
    return Merged(
        jnp.pad(ids, (0, spare), constant_values=PAD), put(zeros, target, "add", values), size
    )


@jax.jit(static_argnames="num_rows")
def group(ids: Any, num_rows: int | None) -> Groups:
    ids = mesh.replicate(in_range(ids, num_rows))
    length = len(ids)
    if length == 0:
        return Groups(ids, ids, jnp.int32(0))
    first = lax.platform_dependent(ids, cpu=first_by_hashing, default=first_by_sorting)
    is_first = (first == jnp.arange(length, dtype=jnp.int32)) & (ids != PAD)
    seen = jnp.cumsum(is_first, dtype=jnp.int32)
    target = jnp.where(ids == PAD, PAD, take(seen, first) - 1)
    return Groups(put(jnp.full_like(ids, PAD), target, "set", ids), target, seen[-1])


def first_by_hashing(ids: jax.Array) -> jax.Array:
    """The first position of each id, in a few linear passes. Suits a CPU, where sorts are slow.

    Each round, the open positions compete for hash buckets and the lowest wins. Equal ids share a
    bucket, so all copies of a winner's id are settled at once. The rest retry with a new hash.
    """
    length = len(ids)
    bits = min((4 * length).bit_length(), 30)
    positions = jnp.arange(length, dtype=jnp.int32)

    def settle(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        multiplier, first = carry
        is_open = first == length
        bucket = ((ids.astype(jnp.uint32) * multiplier) >> (32 - bits)).astype(jnp.int32)
        empty = jnp.full(1 << bits, length, jnp.int32)
        winner = take(put(empty, jnp.where(is_open, bucket, PAD), "min", positions), bucket)
        first = jnp.where(is_open & (take(ids, winner) == ids), winner, first)
        return multiplier * np.uint32(0x2C9277B5), first

    start = np.uint32(0x9E3779B1), jnp.full_like(ids, length)
    return lax.while_loop(lambda carry: jnp.any(carry[1] == length), settle, start)[1]


def first_by_sorting(ids: jax.Array) -> jax.Array:
    """The first position of each id, with no loop. Suits an accelerator."""
    positions = jnp.arange(len(ids), dtype=jnp.int32)
    ordered, origin = lax.sort_key_val(ids, positions)
    run_start = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), positions, 0))
    return put(jnp.zeros_like(ids), origin, "set", take(origin, run_start))
