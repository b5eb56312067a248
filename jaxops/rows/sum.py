"""Adding many arrays in one pass over memory."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks, _dtypes
from jaxops._types import Leaf, Shaped
from jaxops.backends.cpu.library import has_kernels
from jaxops.lowering.operation import Kernel, holds_floats

# Smaller terms are in the cache, where XLA's own loop is as fast.
_MIN_VALUES = 2**15


def sum_terms(terms: list[jax.Array], dtype: np.dtype) -> jax.Array:
    """The sum from left to right, in float32 or wider until it is rounded to `dtype`."""
    return _KERNEL(*terms, dtype=dtype)[0]


def is_native(term: Leaf) -> bool:
    """Whether a sum of terms like this one can run on the kernel."""
    return _checks.is_array(term) and _accepts(term) and has_kernels()


def _accepts(*terms: Shaped, **_: object) -> bool:
    return holds_floats(*terms) and math.prod(terms[0].shape) >= _MIN_VALUES


def _reference(*terms: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    return [functools.reduce(jnp.add, map(_dtypes.widen, terms)).astype(dtype)]


_KERNEL = Kernel(
    "sum",
    reference=_reference,
    result_types=lambda first, *_, dtype: [first.update(dtype=dtype, weak_type=False)],
    accepts=_accepts,
)
