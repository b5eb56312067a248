"""Running sums for a bounded number of rows, found by id through a hash table.

Adding costs in proportion to the ids added, whatever is already held. The hash table is saved with
the sums, so `_probe_sequence` is part of the state format.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.sparse import mesh
from jaxops.sparse.ids import PAD, put, take
from jaxops.sparse.merge import Groups, group

MAX_CAPACITY = 2**28
_EMPTY = PAD


class HeldRows(NamedTuple):
    """The rows of one table that an accumulator holds, in order of arrival."""

    indices: jax.Array
    """`size` distinct ids, then `PAD`."""
    values: jax.Array
    weights: jax.Array
    """For each row, the total weight of the gradients that listed it."""
    size: jax.Array
    buckets: jax.Array
    """Positions in `indices`, by hash of the id. At most a quarter are in use."""


class Placement(NamedTuple):
    """Where the rows of a gradient would go."""

    groups: Groups
    positions: jax.Array
    is_new: jax.Array
    size: jax.Array
    """The number of rows that would then be held, which may exceed the capacity."""


def empty(capacity: int, row_shape: tuple[int, ...], dtype: Any, weight_dtype: Any) -> HeldRows:
    return HeldRows(
        indices=jnp.full(capacity, PAD, jnp.int32),
        values=jnp.zeros((capacity, *row_shape), dtype),
        weights=jnp.zeros(capacity, weight_dtype),
        size=jnp.zeros((), jnp.int32),
        buckets=jnp.full(1 << (4 * capacity - 1).bit_length(), _EMPTY, jnp.int32),
    )


def cleared(held: HeldRows) -> HeldRows:
    return jax.tree.map(jnp.full_like, held, HeldRows._make((PAD, 0, 0, 0, _EMPTY)))


def place(held: HeldRows, ids: jax.Array, num_rows: int | None) -> Placement:
    groups = group(ids, num_rows)
    start, stride = _probe_sequence(groups.ids, len(held.buckets))

    def misses(bucket: jax.Array) -> jax.Array:
        position = take(held.buckets, bucket)
        is_other = (position != _EMPTY) & (take(held.indices, position) != groups.ids)
        return is_other & (groups.ids != PAD)

    def probe(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        bucket, is_open = carry
        bucket = jnp.where(is_open, (bucket + stride) & (len(held.buckets) - 1), bucket)
        return bucket, misses(bucket)

    bucket, _ = lax.while_loop(lambda carry: carry[1].any(), probe, (start, misses(start)))
    found = jnp.where(groups.ids == PAD, _EMPTY, take(held.buckets, bucket))
    is_new = (found == _EMPTY) & (groups.ids != PAD)
    positions = jnp.where(is_new, held.size + jnp.cumsum(is_new, dtype=jnp.int32) - 1, found)
    return Placement(groups, positions, is_new, held.size + jnp.sum(is_new, dtype=jnp.int32))


def add(
    held: HeldRows, placement: Placement, values: jax.Array, weight: jax.Array, accept: jax.Array
) -> HeldRows:
    """Adds the rows if `accept` holds, which it must not if they overflow; else changes nothing."""
    ids, target, _ = placement.groups
    if len(ids) == 0:
        return held
    positions = jnp.where(accept, placement.positions, PAD)
    new_positions = jnp.where(placement.is_new, positions, PAD)
    destinations = jnp.where(target != PAD, take(positions, target), PAD)
    return HeldRows(
        indices=put(held.indices, new_positions, "set", ids),
        values=put(held.values, destinations, "add", mesh.replicate(values)),
        weights=put(held.weights, positions, "add", weight),
        size=jnp.where(accept, placement.size, held.size),
        buckets=_insert(held.buckets, ids, new_positions),
    )


def _insert(buckets: jax.Array, ids: jax.Array, positions: jax.Array) -> jax.Array:
    """The lowest position wins a bucket, so rows held before are never displaced."""
    start, stride = _probe_sequence(ids, len(buckets))

    def claim(buckets: jax.Array, bucket: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        buckets = put(buckets, bucket, "min", positions)
        lost = (positions != PAD) & (take(buckets, bucket) != positions)
        return buckets, jnp.where(lost, (bucket + stride) & (len(buckets) - 1), bucket), lost.any()

    return lax.while_loop(lambda c: c[2], lambda c: claim(*c[:2]), claim(buckets, start))[0]


def _probe_sequence(ids: jax.Array, num_buckets: int) -> tuple[jax.Array, jax.Array]:
    """Each id's first bucket and the step to its next. An odd step visits every bucket."""
    bits = ids.astype(jnp.uint32) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x2C9277B5)
    start = bits >> (33 - num_buckets.bit_length())
    return start.astype(jnp.int32), ((bits | 1) & (num_buckets - 1)).astype(jnp.int32)
