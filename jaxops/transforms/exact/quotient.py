"""Adam's `mu / (√nu + eps)`, over any number of idle steps.

While a row is idle, `mu` and `nu` only decay. So all that the quotient adds to another array is the
first `mu` times some function of the first `nu`. Without `eps`, that would be a number over `√nu`.
With it, the function is still close to one over `below = √nu + ε₀`, for an `ε₀` that allows for the
decay and the bias correction. What remains is smooth in `x = ε₀ / below`, which lies in [0, 1]:

    effect = mu / below * polynomial(2x - 1)

Each step's quotient is computed for a few values of `x`, and turned into the coefficients of the
polynomial through them. Those add up over the steps like any other probe. More values, between the
nodes, measure how well it fits. An `eps` inside the root has a scale of its own, `ε₁`, and then
`below = √(nu + ε₁²) + ε₀` and `x = (ε₁ + ε₀) / below`.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.transforms.exact.algebra import Factor

NUM_NODES = 8
# Chebyshev nodes with both ends, since most values of x are near 0. It is never quite 0.
_NODES = np.maximum((1 - np.cos(np.pi * np.arange(NUM_NODES) / (NUM_NODES - 1))) / 2, 1e-7)
_CHECKS = (1 - np.cos(np.pi * np.arange(0.5, NUM_NODES - 1, 2) / (NUM_NODES - 1))) / 2
NUM_PROBES = NUM_NODES + len(_CHECKS)
MAX_FIT_ERROR = 1e-3
_MAX_B1, _MIN_B2 = 0.9, 0.95
# With eps = 0, this keeps x defined. It is less than the root of any float32 that is not flushed.
_LEAST_SCALE = 1e-20


class AdamTerm(NamedTuple):
    """`mu / (√(scale * nu + inside) + outside)`, for arrays that decay by `b1` and `b2`."""

    mu: int
    nu: int
    b1: Factor
    b2: Factor
    scale: Factor
    inside: Factor
    outside: Factor


def warn_of_rates(adam: AdamTerm) -> None:
    b1, b2 = (round(x, 6) if isinstance(x, float) else None for x in (adam.b1, adam.b2))
    if (b1 is not None and b1 > _MAX_B1) or (b2 is not None and b2 < _MIN_B2):
        warnings.warn(
            f"exact follows Adam's idle steps to float32's precision for b1 <= {_MAX_B1} and b2 >= "
            f"{_MIN_B2}, but this optimizer has b1 = {b1} and b2 = {b2}; state.fit_error shows how "
            "close the run stays, and if that is close enough, filter this warning",
            stacklevel=1,
        )


def choose_scales(adam: AdamTerm, like: jax.Array) -> jax.Array:
    """`ε₁` and `ε₀`: each `eps` in units of today's `√nu`, as it will be a few steps from now."""
    b1, b2, scale, inside, outside = (jnp.full_like(like, x) for x in adam[2:])
    b1 = jnp.clip(b1, 0, 0.999)
    kept = jnp.maximum(b2 ** (b1 / (1 - b1)), 1e-3)  # Of nu, over the mean life of mu.

    def stretch(share: float) -> jax.Array:
        # With a bias correction c, `scale` is b2 / c. We take c after this share of that life.
        return jnp.sqrt((1 - kept**share * (1 - b2 / scale)) / (kept * b2))

    # These shares fit best in a run's first steps, where the correction changes fastest.
    scales = [jnp.sqrt(inside) * stretch(0.1), jnp.maximum(outside * stretch(0.4), _LEAST_SCALE)]
    return lax.stop_gradient(jnp.stack(scales))


def probe(adam: AdamTerm, scales: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
    """This step's quotient, as coefficients of the polynomial, and then its errors at the checks.

    `mu` and `nu` say how much of each is left since each entry of the ring.
    """
    points = np.concatenate([_NODES, _CHECKS]).astype(mu.dtype)
    x, inner, outer, scale, inside, outside, mu, nu = jnp.broadcast_arrays(
        points.reshape(-1, *[1] * mu.ndim),
        *scales,
        *(jnp.asarray(x, mu.dtype) for x in adam[-3:]),
        mu,
        nu,
    )
    # The row at x has a first nu of `share / unit²`. Both sides of its quotient are multiplied by
    # `unit`, which keeps them finite as x goes to 0.
    total = inner + outer
    unit, share = x / total, (1 - x) * (1 - x + 2 * x * inner / total)
    below = jnp.sqrt(scale * nu * share + (jnp.sqrt(inside) * unit) ** 2) + outside * unit
    values = mu / jnp.maximum(below, 1e-12)
    return jnp.tensordot(_to_probes().astype(mu.dtype), values, 1, precision="highest")


@functools.cache
def _to_probes() -> np.ndarray:
    """The matrix from the values at the nodes and checks, to the coefficients and the errors."""
    fit = np.linalg.inv(_powers(_NODES))
    # A row's mu is no more than a few times its √nu, so near x = 1 an error counts for less.
    weights = np.diag(1 - _CHECKS)
    blank = np.zeros((NUM_NODES, len(_CHECKS)))
    return np.block([[fit, blank], [weights @ _powers(_CHECKS) @ fit, -weights]])


def _powers(x: np.ndarray) -> np.ndarray:
    return np.vander(2 * x - 1, NUM_NODES, increasing=True)


class Place(NamedTuple):
    """Where some rows lie on the polynomial."""

    weight: jax.Array
    centred: jax.Array

    @staticmethod
    def of(
        mu: jax.Array, nu: jax.Array, scales: jax.Array, entries: Callable[[jax.Array], jax.Array]
    ) -> "Place":
        """`entries` picks each row's own from a value for each entry of the ring."""
        inner, outer = scales
        inverse = 1 / (jnp.sqrt(nu + entries(inner * inner)) + entries(outer))
        return Place(mu * inverse, inverse * entries(2 * (inner + outer)) - 1)

    def effect(self, coefficients: Sequence[jax.Array]) -> jax.Array:
        terms = reversed(coefficients)
        return (
            functools.reduce(lambda total, term: total * self.centred + term, terms) * self.weight
        )


def fit_error(probes: jax.Array) -> jax.Array:
    """The largest error in one array's probes of the quotient, relative to its largest effect."""
    sizes = jnp.abs(probes)
    return sizes[NUM_NODES:].max() / jnp.maximum(sizes[0].max(), jnp.finfo(probes.dtype).tiny)
