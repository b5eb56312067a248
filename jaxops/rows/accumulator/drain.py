"""Taking the sums out of an accumulator's rows."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _dtypes
from jaxops._types import Rows
from jaxops.lowering.operation import Idle, Operation
from jaxops.rows.indexing import per_row


def drain(sums: Rows, divisors: jax.Array, count: jax.Array, dtype: np.dtype) -> tuple[Rows, Rows]:
    """`sums` with its first `count` rows zeroed, and those rows over their divisors, then zeros."""
    sums, means = DRAIN(sums, divisors.astype(sums.dtype), count, dtype=dtype)
    return sums, means


def _reference(
    sums: Rows, divisors: jax.Array, count: jax.Array, *, dtype: np.dtype
) -> tuple[Rows, Rows]:
    is_taken = per_row(jnp.arange(len(sums), dtype=jnp.int32) < count, sums)
    means = sums / per_row(divisors, sums)
    return jnp.where(is_taken, 0, sums), _dtypes.cast(jnp.where(is_taken, means, 0), dtype)


DRAIN = Operation(
    "drain",
    reference=_reference,
    result_types=lambda sums, divisors, count, dtype: [sums, sums.update(dtype=dtype)],
    idle=lambda dtype: Idle({2: 0}, {0: 0}),
)
