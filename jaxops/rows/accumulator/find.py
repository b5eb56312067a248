"""Looking ids up among those that an accumulator holds."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids
from jaxops.lowering.cumulative import running_sum
from jaxops.lowering.operation import ACCELERATORS, Implementation, operation
from jaxops.rows.accumulator.buckets import EMPTY, bucket_sequence
from jaxops.rows.indexing import PAD, gather, scatter
from jaxops.rows.read import read_rows
from jaxops.sharding.split import split_of


@operation("find", lambda buckets, held, size, ids: (ids, size))
def find(buckets: jax.Array, held: Ids, size: jax.Array, ids: Ids) -> tuple[Ids, jax.Array]:
    """Where each of the distinct `ids` is or would go in `held`, and the size it would then have.

    New ids follow the first `size`, in order unless they are split over devices. `PAD` gets `PAD`.
    """
    start, stride = bucket_sequence(ids, len(buckets))

    def misses(bucket: jax.Array) -> jax.Array:
        position = read_rows(buckets, bucket)
        return (position != EMPTY) & (read_rows(held, position) != ids) & (ids != PAD)

    def step(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        bucket, is_open = carry
        bucket = jnp.where(is_open, (bucket + stride) & (len(buckets) - 1), bucket)
        return bucket, misses(bucket)

    bucket, _ = lax.while_loop(lambda carry: carry[1].any(), step, (start, misses(start)))
    return with_new(jnp.where(ids == PAD, EMPTY, read_rows(buckets, bucket)), size, ids)


def _by_binary_search(
    buckets: jax.Array, held: Ids, size: jax.Array, ids: Ids
) -> tuple[Ids, jax.Array]:
    """`find`, by a binary search for each held id among the sorted `ids`.

    That reads all of `held`, but is one launch. In a loop, a GPU waits for the host at each step.
    """
    is_symbolic = jax.export.is_symbolic_dim(ids.size)  # An unrolled search needs the length.
    if is_symbolic or split_of(held) or split_of(ids) or not (held.size and ids.size):
        return find.reference(buckets, held, size, ids)
    ordered, origins = lax.sort_key_val(ids, lax.iota(jnp.int32, ids.shape[0]), is_stable=False)
    at = jnp.searchsorted(ordered, held, method="scan_unrolled").astype(jnp.int32)
    asked_at = jnp.where((gather(ordered, at) == held) & (held != PAD), gather(origins, at), PAD)
    found = scatter(jnp.full_like(ids, EMPTY), asked_at, "set", lax.iota(jnp.int32, len(held)))
    return with_new(found, size, ids)


@operation("number", lambda found, size, ids: (ids, size))
def with_new(found: Ids | None, size: jax.Array, ids: Ids) -> tuple[Ids, jax.Array]:
    """The result of `find`, given the position of each id that is held, and else `EMPTY`."""
    found = jnp.full_like(ids, EMPTY) if found is None else found
    is_new = (found == EMPTY) & (ids != PAD)
    positions = jnp.where(is_new, size + _ranks(is_new), found)
    return positions, size + jnp.sum(is_new, dtype=jnp.int32)


def _ranks(is_new: jax.Array) -> jax.Array:
    """Numbers the true entries from 0."""
    if not (split := split_of(is_new)):
        return running_sum(is_new) - 1

    # The devices take numbers in turn, as cards are dealt. If a device took consecutive numbers,
    # all of its new rows would be held in one shard, and routing them there would take many rounds.
    def on_each_device(is_new: jax.Array) -> jax.Array:
        turns = running_sum(is_new) - 1
        counts = lax.all_gather(turns[-1] + 1, split.axes)
        is_earlier = jnp.arange(split.size) < lax.axis_index(split.axes)

        def taking_part(counts: jax.Array) -> jax.Array:
            """For each turn, how many devices have a count that is larger than the turn."""
            ended = jnp.zeros(len(turns) + 1, jnp.int32).at[counts].add(1)
            return split.size - running_sum(ended)[:-1]

        sizes, earlier = taking_part(counts), taking_part(jnp.where(is_earlier, counts, 0))
        return read_rows(running_sum(sizes) - sizes + earlier, turns)

    return split.map(on_each_device)(is_new)


find.add(Implementation(ACCELERATORS, _by_binary_search))
