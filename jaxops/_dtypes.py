"""The dtypes that arithmetic runs in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxops._types import Flag

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1
KERNEL_FLOATS = frozenset(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
"""The dtypes that kernels and vector programs take. They compute in float32."""


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_16_bit(dtype: DTypeLike) -> bool:
    """Whether it is one of the floats that stochastic rounding serves."""
    return dtype in (jnp.bfloat16, jnp.float16)


def wide(dtype: DTypeLike) -> np.dtype:
    """float32 for a narrower float; any other dtype unchanged."""
    dtype = jnp.dtype(dtype)
    return jnp.dtype(jnp.float32) if is_inexact(dtype) and dtype.itemsize < 4 else dtype


def real(dtype: DTypeLike) -> np.dtype:
    """The dtype of the real part."""
    return jnp.finfo(dtype).dtype


def widen(x: jax.Array) -> jax.Array:
    return x.astype(wide(x.dtype))


def cast(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x.astype(dtype)`, for a caller that relies on the rounding to 16 bits, or on its overflow.

    On a GPU, XLA drops a plain cast to 16 bits if the next operation widens the result again.
    """
    is_narrowing = is_16_bit(dtype) and x.dtype == jnp.float32
    return (_rounded(x, jnp.dtype(dtype)) if is_narrowing else x).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    info = jnp.finfo(dtype)
    normal = lax.reduce_precision(x, info.nexp, info.nmant)
    if dtype == jnp.bfloat16:
        return normal
    # reduce_precision flushes float16's subnormal values, which are multiples of the smallest.
    gap = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.smallest_normal), jnp.rint(x / gap) * gap, normal)


_rounded.defjvp(lambda dtype, primals, tangents: (_rounded(*primals, dtype), tangents[0]))


def abs_sq(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


def to_int32(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Integers of any width as int32, saturated and never wrapped, and which of them fit."""
    x = jnp.asarray(x)
    limits = jnp.iinfo(x.dtype)
    low, high = max(limits.min, INT32_MIN), min(limits.max, INT32_MAX)
    clipped = x if (low, high) == (limits.min, limits.max) else jnp.clip(x, low, high)
    return clipped.astype(jnp.int32), clipped == x


def increment(count: jax.Array, when: Flag = True) -> jax.Array:
    """Adds 1 to an int32 counter where `when` holds, stopping at the largest int32."""
    return count + ((count < INT32_MAX) & when).astype(jnp.int32)


def add_to_count(count: jax.Array, amount: jax.Array) -> jax.Array:
    """Adds an amount that is not negative to an int32 counter, stopping at the largest int32."""
    return count + jnp.minimum(amount, INT32_MAX - count)
