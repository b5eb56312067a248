"""Running sums and maxima of a vector, with no loop over its entries on any platform."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def running_sum(x: jax.Array) -> jax.Array:
    return _running(lax.cumsum, lax.add, x.astype(jnp.int32))


def running_max(x: jax.Array) -> jax.Array:
    return _running(lax.cummax, lax.max, x)


def _running(
    builtin: Callable[..., jax.Array], combine: Callable[..., jax.Array], x: jax.Array
) -> jax.Array:
    if jax.export.is_symbolic_dim(x.shape[0]):
        return builtin(x)
    # When JAX 0.12 exports the built-in for a GPU, it becomes a loop over the entries.
    in_halves = functools.partial(lax.associative_scan, combine)
    return lax.platform_dependent(x, cuda=in_halves, rocm=in_halves, default=builtin)
