"""Entering new ids among those that an accumulator holds."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids
from jaxops.lowering.operation import operation
from jaxops.rows.accumulator.buckets import bucket_sequence
from jaxops.rows.group import group
from jaxops.rows.indexing import PAD, scatter
from jaxops.rows.read import read_rows
from jaxops.rows.routing import Round, Shards
from jaxops.rows.write import write_rows
from jaxops.sharding.split import shared_split


@operation("insert", lambda buckets, held, ids, positions: (buckets, held))
def insert(buckets: jax.Array, held: Ids, ids: Ids, positions: Ids) -> tuple[jax.Array, Ids]:
    """The buckets and the held ids, with `ids` entered at `positions`, except where that is `PAD`.

    Positions must be higher than those in use, and on one device, ascend.
    """
    start, stride = bucket_sequence(ids, len(buckets))

    # The lowest position wins a bucket, which gives the result of entering them one at a time.
    def claim(buckets: jax.Array, bucket: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        buckets = _lower(buckets, bucket, positions)
        lost = (positions != PAD) & (read_rows(buckets, bucket) != positions)
        return buckets, jnp.where(lost, (bucket + stride) & (len(buckets) - 1), bucket), lost.any()

    buckets, _, _ = lax.while_loop(lambda c: c[2], lambda c: claim(*c[:2]), claim(buckets, start))
    return buckets, write_rows(held, positions, ids)


def _lower(buckets: jax.Array, at: Ids, positions: Ids) -> jax.Array:
    """The buckets, each lowered to the lowest of the positions that claim it."""
    if not (split := shared_split(at, [buckets])):
        return scatter(buckets, at, "min", positions)
    shards = Shards.of(split, buckets, 1)

    def on_each_device(shard: jax.Array, at: Ids, positions: Ids) -> jax.Array:
        groups = group(jnp.where(positions == PAD, PAD, at), None)
        lowest = scatter(jnp.full_like(positions, PAD), groups.target, "min", positions)

        def serve(round: Round, own: Ids, shard: jax.Array) -> jax.Array:
            return scatter(shard, own, "min", round.send(lowest))

        return shards.visit(groups.ids, serve, shard)

    return split.map(on_each_device)(buckets, at, positions)
