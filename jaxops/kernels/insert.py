"""Entering new ids among those that an accumulator holds."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids
from jaxops.kernels.buckets import probe_sequence
from jaxops.kernels.indexing import PAD, gather, scatter
from jaxops.kernels.primitive import Kernel


def insert(buckets: jax.Array, held: Ids, ids: Ids, positions: Ids) -> tuple[jax.Array, Ids]:
    """The buckets and the held ids, with `ids` entered at `positions`, except where that is `PAD`.

    Positions must ascend, and be higher than those in use.
    """
    buckets, held = _KERNEL(buckets, held, ids, positions)
    return buckets, held


def _reference(buckets: jax.Array, held: Ids, ids: Ids, positions: Ids) -> tuple[jax.Array, Ids]:
    start, stride = probe_sequence(ids, len(buckets))

    # The lowest position wins a bucket, which gives the result of entering them one at a time.
    def claim(buckets: jax.Array, bucket: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        buckets = scatter(buckets, bucket, "min", positions)
        lost = (positions != PAD) & (gather(buckets, bucket) != positions)
        return buckets, jnp.where(lost, (bucket + stride) & (len(buckets) - 1), bucket), lost.any()

    buckets, _, _ = lax.while_loop(lambda c: c[2], lambda c: claim(*c[:2]), claim(buckets, start))
    return buckets, scatter(held, positions, "set", ids)


_KERNEL = Kernel(
    "insert",
    reference=_reference,
    result_types=lambda buckets, held, ids, positions: [buckets, held],
    in_place=lambda *_: {0: 0, 1: 1},
)
