"""Taking the sums out of an accumulator's rows."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._types import Rows
from jaxops.kernels.indexing import per_row


def drain(sums: Rows, divisors: jax.Array, count: jax.Array, dtype: np.dtype) -> tuple[Rows, Rows]:
    """`sums` with its first `count` rows zeroed, and those rows over their divisors, then zeros."""
    return _reference(sums, divisors, count, dtype=dtype)


def _reference(
    sums: Rows, divisors: jax.Array, count: jax.Array, *, dtype: np.dtype
) -> tuple[Rows, Rows]:
    is_taken = per_row(jnp.arange(len(sums), dtype=jnp.int32) < count, sums)
    means = sums / per_row(divisors, sums).astype(sums.dtype)
    return jnp.where(is_taken, 0, sums), jnp.where(is_taken, means, 0).astype(dtype)
