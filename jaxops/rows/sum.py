"""Adding many arrays in one pass over memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks, _dtypes
from jaxops._types import Leaf
from jaxops.lowering.operation import operation


@operation("sum", lambda terms, dtype: terms[0].update(dtype=dtype, weak_type=False))
def sum_terms(terms: list[jax.Array], *, dtype: np.dtype) -> jax.Array:
    """The sum from left to right, in float32 or wider until it is rounded to `dtype`."""
    return functools.reduce(jnp.add, map(_dtypes.widen, terms)).astype(dtype)


def has_kernel(term: Leaf) -> bool:
    """Whether a sum of terms like this one can run on a kernel."""
    return _checks.is_array(term) and sum_terms.has_kernel([jax.typeof(term)], dtype=term.dtype)
