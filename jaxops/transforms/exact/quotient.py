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
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.transforms.exact.algebra import Factor

NUM_NODES = 8
# Chebyshev nodes with both ends, since most values of x are near 0. It is never quite 0.
_NODES = np.maximum((1 - np.cos(np.pi * np.arange(NUM_NODES) / (NUM_NODES - 1))) / 2, 1e-7)
_CHECKS = (1 - np.cos(np.pi * np.arange(0.5, NUM_NODES - 1, 2) / (NUM_NODES - 1))) / 2
NUM_PROBES = NUM_NODES + len(_CHECKS)
MAX_FIT_ERROR = 1e-3
# The fit is predicted for rows that go idle after these numbers of steps.
_STARTS = np.array([0, 1, 3, 10, 30, 100, 1000, 100_000])
# With eps = 0, this least scale keeps x defined. It is below the square root of the smallest normal
# float32, so it changes no quotient.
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


def choose_scales(adam: AdamTerm, like: jax.Array, xp: ModuleType = jnp) -> jax.Array:
    """`ε₁` and `ε₀`: each `eps` in units of today's `√nu`, as it will be a few steps from now."""
    b1, b2, scale, inside, outside = (xp.full_like(like, x) for x in adam[2:])
    b1 = xp.clip(b1, 0, 0.999)
    kept = xp.maximum(b2 ** (b1 / (1 - b1)), 1e-3)  # The share of nu left after mu's mean life.

    def stretch(share: float) -> jax.Array:
        # Adam's bias correction c = 1 - b2^t is known from `scale`, which is b2 / c. This takes c
        # as it will be after `share` of mu's mean life, when its distance from 1 has shrunk by
        # `kept**share`.
        return xp.sqrt((1 - kept**share * (1 - b2 / scale)) / (kept * b2))

    # These shares fit best in a run's first steps, where the correction changes fastest.
    scales = [xp.sqrt(inside) * stretch(0.1), xp.maximum(outside * stretch(0.4), _LEAST_SCALE)]
    return xp.stack(scales)


def probe(
    adam: AdamTerm, scales: jax.Array, mu: jax.Array, nu: jax.Array, xp: ModuleType = jnp
) -> jax.Array:
    """This step's quotient, as coefficients of the polynomial, and then its errors at the checks.

    `mu` and `nu` are the shares of Adam's two moments that have not yet decayed, since each entry
    of the ring began.
    """
    points = np.concatenate([_NODES, _CHECKS]).astype(mu.dtype)
    x, inner, outer, scale, inside, outside, mu, nu = xp.broadcast_arrays(
        points.reshape(-1, *[1] * mu.ndim),
        *scales,
        *(xp.asarray(x, mu.dtype) for x in adam[-3:]),
        mu,
        nu,
    )
    # The row at x has a first nu of `share / unit²`. Both sides of its quotient are multiplied by
    # `unit`, which keeps them finite as x goes to 0.
    total = inner + outer
    unit, share = x / total, (1 - x) * (1 - x + 2 * x * inner / total)
    below = xp.sqrt(scale * nu * share + (xp.sqrt(inside) * unit) ** 2) + outside * unit
    values = mu / xp.maximum(below, 1e-12)
    options = {"precision": "highest"} if xp is jnp else {}
    return xp.tensordot(_to_probes().astype(mu.dtype), values, 1, **options)


@functools.cache
@np.errstate(all="ignore")
def predict_fit_error(first: AdamTerm, num_steps: int) -> float:
    """What `fit_error` will come to, if rows rest for up to `num_steps`, and these rates last.

    `first` has the numbers of a run's first step, which show whether there is a bias correction.
    This runs in NumPy, so that it can refuse while `init` is traced.
    """
    b1, b2 = first.b1, first.b2
    ages: Any = np.arange(num_steps, dtype=float)
    steps = 1 + _STARTS[:, None] + ages
    is_corrected = math.isclose(first.scale * (1 - b2), b2, rel_tol=1e-2)
    weights, scale = 1 / (1 - b1**steps), b2 / (1 - b2**steps)
    if not is_corrected:
        weights, scale = np.ones_like(steps), np.full_like(steps, first.scale)
    scales = choose_scales(first._replace(scale=scale[:, :1]), scale[:, :1], np)
    effects = probe(first._replace(scale=scale), scales, weights * b1**ages, b2**ages, np)
    sizes = np.abs(np.cumsum(effects, -1))
    # An error counts against the ring's largest effect, which in the first turn is still growing.
    largest = np.where(_STARTS[:, None] == 0, sizes[0], sizes[0, :, -1:])
    return float(np.max(sizes[NUM_NODES:] / largest))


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


class FitPoint(NamedTuple):
    """Where some rows lie on the polynomial."""

    weight: jax.Array
    centred: jax.Array

    @staticmethod
    def of(mu: jax.Array, nu: jax.Array, inner: jax.Array, outer: jax.Array) -> "FitPoint":
        """`inner` and `outer` are the two scales of each row's entry."""
        inverse = 1 / (jnp.sqrt(nu + inner * inner) + outer)
        return FitPoint(mu * inverse, inverse * (2 * (inner + outer)) - 1)

    def effect(self, coefficients: Sequence[jax.Array]) -> jax.Array:
        terms = reversed(coefficients)
        return (
            functools.reduce(lambda total, term: total * self.centred + term, terms) * self.weight
        )


def fit_error(probes: jax.Array, largest: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The largest error in one array's probes of the quotient, relative to its largest effect.

    `largest` takes a value for each entry, and gives the largest in each ring.
    """
    sizes = jnp.abs(probes)
    # Two reductions of one shape take a GPU one launch.
    errors = functools.reduce(jnp.maximum, sizes[NUM_NODES:])
    return (largest(errors) / jnp.maximum(largest(sizes[0]), jnp.finfo(probes.dtype).tiny)).max()
