"""Taking the sums out of an accumulator's rows."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _dtypes
from jaxops._types import Rows
from jaxops.lowering.operation import Idle, operation
from jaxops.rows.indexing import per_row


@operation(
    "drain",
    lambda sums, *_, dtype: (sums, sums.update(dtype=dtype)),
    idle=lambda new, sums, divisors, count: Idle({count: 0}, {new[0]: sums}),
)
def drain(
    sums: Rows, divisors: jax.Array, count: jax.Array, *, dtype: np.dtype
) -> tuple[Rows, Rows]:
    """`sums` with its first `count` rows zeroed, and those rows over their divisors, then zeros."""
    is_taken = per_row(jnp.arange(len(sums), dtype=jnp.int32) < count, sums)
    means = sums / per_row(divisors, sums)
    return jnp.where(is_taken, 0, sums), _dtypes.cast(jnp.where(is_taken, means, 0), dtype)
