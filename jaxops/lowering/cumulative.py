"""Running sums and maxima of a vector, with no loop over its entries on any platform.

JAX 0.12 exports the built-in ones for a GPU as such a loop, and `associative_scan` takes a launch
for every few doublings of the length. So on a GPU, each entry reduces the earlier entries of its
own block, and the blocks' totals are then treated in the same way. Two launches do 16,384 entries.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes

_BLOCK = 128


def running_sum(x: jax.Array) -> jax.Array:
    return _running(lax.cumsum, lax.add, 0, x.astype(jnp.int32))


def running_max(x: jax.Array) -> jax.Array:
    return _running(lax.cummax, lax.max, _dtypes.INT32_MIN, x)


def rank_in_run(is_counted: jax.Array, is_start: jax.Array) -> jax.Array:
    """For each entry, how many earlier ones of its own run are counted."""
    before = running_sum(is_counted) - is_counted.astype(jnp.int32)
    return before - running_max(jnp.where(is_start, before, 0))


def _running(
    builtin: Callable[..., jax.Array], combine: Callable[..., jax.Array], zero: int, x: jax.Array
) -> jax.Array:
    if jax.export.is_symbolic_dim(x.shape[0]):
        return builtin(x)
    in_blocks = functools.partial(_in_blocks, combine, zero)
    return lax.platform_dependent(x, cuda=in_blocks, rocm=in_blocks, default=builtin)


@jax.jit(static_argnums=(0, 1))
def _in_blocks(combine: Callable[..., jax.Array], zero: int, x: jax.Array) -> jax.Array:
    blocks = jnp.pad(x, (0, -len(x) % _BLOCK), constant_values=zero).reshape(-1, _BLOCK)
    # XLA would take long to fold the broadcast of a mask that had the shape of one block.
    entry, term = (lax.broadcasted_iota(jnp.int32, (*blocks.shape, _BLOCK), i) for i in (1, 2))
    terms = jnp.where(term <= entry, blocks[:, None], zero)
    result = lax.reduce(terms, jnp.array(zero, x.dtype), combine, [2])
    if len(blocks) > 1:
        earlier = _in_blocks(combine, zero, result[:-1, -1])
        result = combine(result, jnp.pad(earlier, (1, 0), constant_values=zero)[:, None])
    return result.ravel()[: len(x)]
