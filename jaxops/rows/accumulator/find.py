"""Looking ids up among those that an accumulator holds."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids
from jaxops.lowering.cumulative import running_sum
from jaxops.lowering.operation import ACCELERATORS, Implementation, Operation
from jaxops.rows.accumulator.buckets import EMPTY, bucket_sequence
from jaxops.rows.batch import as_operand, is_given
from jaxops.rows.indexing import PAD, gather, scatter
from jaxops.rows.read import read_rows
from jaxops.sharding.split import split_of


def find(buckets: jax.Array, held: Ids, size: jax.Array, ids: Ids) -> tuple[Ids, jax.Array]:
    """Where each of the distinct `ids` is or would go in `held`, and the size it would then have.

    New ids follow the first `size`, in order unless they are split over devices. `PAD` gets `PAD`.
    """
    positions, new_size = FIND(buckets, held, size, ids)
    return positions, new_size


def find_in_empty(ids: Ids) -> tuple[Ids, jax.Array]:
    """`find`, when nothing is held."""
    return with_new(None, jnp.int32(0), ids)


def _by_hashing(buckets: jax.Array, held: Ids, size: jax.Array, ids: Ids) -> tuple[Ids, jax.Array]:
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
    if split_of(held) or split_of(ids) or not (held.size and ids.size):
        return _by_hashing(buckets, held, size, ids)
    ordered, origins = lax.sort_key_val(ids, lax.iota(jnp.int32, ids.shape[0]), is_stable=False)
    at = jnp.searchsorted(ordered, held, method="scan_unrolled").astype(jnp.int32)
    asked_at = jnp.where((gather(ordered, at) == held) & (held != PAD), gather(origins, at), PAD)
    found = scatter(jnp.full_like(ids, EMPTY), asked_at, "set", lax.iota(jnp.int32, len(held)))
    return with_new(found, size, ids)


def with_new(found: Ids | None, size: jax.Array, ids: Ids) -> tuple[Ids, jax.Array]:
    """The result of `find`, given the position of each id that is held, and else `EMPTY`."""
    positions, new_size = NUMBER(as_operand(found), size, ids)
    return positions, new_size


def _number(found: Ids, size: jax.Array, ids: Ids) -> tuple[Ids, jax.Array]:
    found = found if is_given(found) else jnp.full_like(ids, EMPTY)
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


NUMBER = Operation("number", reference=_number, result_types=lambda found, size, ids: [ids, size])
FIND = Operation(
    "find",
    reference=_by_hashing,
    result_types=lambda buckets, held, size, ids: [ids, size],
)
# An unrolled search needs to know the batch's length.
FIND.add(
    Implementation(
        ACCELERATORS, _by_binary_search, lambda *x: not jax.export.is_symbolic_dim(x[-1].shape[0])
    )
)
