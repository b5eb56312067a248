"""Looking ids up among those that an accumulator holds."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids
from jaxops.kernels.buckets import EMPTY, probe_sequence
from jaxops.kernels.indexing import PAD, gather
from jaxops.kernels.primitive import Kernel


def find(buckets: jax.Array, held: Ids, size: jax.Array, ids: Ids) -> tuple[Ids, jax.Array]:
    """Where each of the distinct `ids` is or would go in `held`, and the size it would then have.

    New ids follow the first `size`, in order. `PAD` gets `PAD`.
    """
    positions, new_size = _KERNEL(buckets, held, size, ids)
    return positions, new_size


def _reference(buckets: jax.Array, held: Ids, size: jax.Array, ids: Ids) -> tuple[Ids, jax.Array]:
    start, stride = probe_sequence(ids, len(buckets))

    def misses(bucket: jax.Array) -> jax.Array:
        position = gather(buckets, bucket)
        return (position != EMPTY) & (gather(held, position) != ids) & (ids != PAD)

    def probe(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        bucket, is_open = carry
        bucket = jnp.where(is_open, (bucket + stride) & (len(buckets) - 1), bucket)
        return bucket, misses(bucket)

    bucket, _ = lax.while_loop(lambda carry: carry[1].any(), probe, (start, misses(start)))
    found = jnp.where(ids == PAD, EMPTY, gather(buckets, bucket))
    is_new = (found == EMPTY) & (ids != PAD)
    positions = jnp.where(is_new, size + jnp.cumsum(is_new, dtype=jnp.int32) - 1, found)
    return positions, size + jnp.sum(is_new, dtype=jnp.int32)


_KERNEL = Kernel(
    "find", reference=_reference, result_types=lambda buckets, held, size, ids: [ids, size]
)
