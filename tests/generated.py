"""What the generators of random programs share: their values, and JAX as their judge.

A generated program is Python source, so a failing example can be pasted into a test as it is.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

from tests.reference import f64

# Each program is compiled once, and then run on values with each of these shares of special ones.
SPECIAL_SHARES = (0, 0, 0.03, 0.03, 0.1, 0.1, 0.3, 0.3)
_ORDINARY = (1, -1, 0.5, -0.5, 2, -2, 1.5, -0.75, 0.0, -0.0)
_SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0, -0.0)

seeds = st.integers(0, 2**32)


def one_of(draw, *options):
    return draw(st.sampled_from(options))


def define(source, name, **names):
    names |= {"jax": jax, "jnp": jnp, "lax": lax, "np": np}
    exec(source, names)
    return names[name]


def floats(rng, shape, special_share, dtype="float32"):
    """Numbers with so few bits that short sums and products of them are exact."""
    is_special = rng.random(shape) < special_share
    values = np.where(is_special, rng.choice(_SPECIAL, shape), rng.choice(_ORDINARY, shape))
    return values.astype(jnp.dtype(dtype))


def agrees(actual, expected, tolerance, signed_zeros):
    """Where the two are close, or are the same NaN or infinity."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = f64(actual), f64(expected)
    scale = np.max(np.abs(expected), initial=1, where=np.isfinite(expected))
    is_close = np.isclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    are_zero = signed_zeros & (actual == 0) & (expected == 0)
    return is_close & ~(are_zero & (np.signbit(actual) != np.signbit(expected)))


def assert_as_in_jax(actual, compiled, eager, tolerance, signed_zeros=()):
    """Each array in the dict `actual` is what JAX gives, with `jit` or else without it.

    XLA simplifies `x + 0` or a product with a bool only where it sees the whole of it, so JAX has
    two results for some programs. `eager` is a function, as it is slow and is seldom needed.
    """
    eager = functools.cache(eager)
    assert actual.keys() == compiled.keys()
    for name, ours in actual.items():
        is_right = agrees(ours, compiled[name], tolerance, name in signed_zeros)
        if not is_right.all():
            is_right |= agrees(ours, eager()[name], tolerance, name in signed_zeros)
        assert is_right.all(), f"{name} is\n{ours}\nbut JAX gives\n{compiled[name]}"
