"""The hash table through which an accumulator finds the rows that it holds.

Each bucket is empty or holds a position in the list of held ids. The table is saved with the sums,
so `bucket_sequence` is part of the state format.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._types import Ids
from jaxops.rows.indexing import PAD

EMPTY = PAD


def bucket_sequence(ids: Ids, num_buckets: int) -> tuple[jax.Array, jax.Array]:
    """Each id's first bucket and the step to its next. An odd step visits every bucket."""
    bits = ids.astype(jnp.uint32) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x2C9277B5)
    start = bits >> (33 - num_buckets.bit_length())
    return start.astype(jnp.int32), ((bits | 1) & (num_buckets - 1)).astype(jnp.int32)
