"""Questions about a variable's type, which need not be that of an array: it may be a reference."""

import jax
import jax.numpy as jnp

from jaxops._types import Aval, Shape, Var


def holds_array(var: Var) -> bool:
    return isinstance(var.aval, jax.core.ShapedArray)


def shape_of(var: Var) -> Shape:
    return getattr(var.aval, "shape", ())


def is_scalar(var: Var) -> bool:
    return getattr(var.aval, "shape", None) == ()


def is_of(var: Var, *kinds: type) -> bool:
    """Whether its dtype is of one of these kinds, such as `jnp.integer`."""
    return hasattr(var.aval, "dtype") and any(jnp.issubdtype(var.aval.dtype, x) for x in kinds)


def has_tangent(aval: Aval) -> bool:
    """Whether a value of this type can carry a gradient, as some integer-backed dtypes do."""
    if not isinstance(aval, jax.core.ShapedArray):
        return True
    return aval.to_tangent_aval().dtype != jax.dtypes.float0
