"""Boxes: params that hold an array in a JAX type of their own, as flax's hijax variables do."""

from collections.abc import Callable

import jax

from jaxops import _compat
from jaxops._types import Aval, Leaf


def contents(x: Leaf) -> list[Aval] | None:
    """The types of what a box holds; None for anything else."""
    if isinstance(x, jax.Array) or not hasattr(type(x), "__getitem__"):
        return None
    try:
        aval = jax.typeof(x)
    except TypeError:
        return None
    return _compat.held_types(aval)


def unboxed(x: Leaf) -> Leaf:
    """The array in a box, or anything else as it is."""
    return x[...] if len(contents(x) or ()) == 1 else x


def boxer(x: Leaf) -> Callable[[jax.Array], Leaf]:
    """The inverse of `unboxed` for values like `x`."""
    if len(contents(x) or ()) != 1:
        return lambda array: array
    # JAX has no other way to make a value of such a type from a traced array.
    pull_back = jax.vjp(unboxed, x)[1]
    return lambda array: pull_back(array)[0]
