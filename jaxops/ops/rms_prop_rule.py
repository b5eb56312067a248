"""The RMSProp rule for one array, shared by the ops and the optax transform."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _checks, _dtypes
from jaxops._types import Leaf, Scalar

Slots = dict[str, jax.Array]


class Hyperparameters(NamedTuple):
    lr: Scalar
    rho: Scalar
    momentum: Scalar
    epsilon: Scalar
    valid: jax.Array | None
    """Whether the traced ones are in range; None when all were checked as concrete values."""

    def commit(self, new: jax.Array, old: jax.Array) -> jax.Array:
        """`new` in the dtype of `old`, or `old` if a hyperparameter is out of range."""
        new = new.astype(old.dtype)
        return new if self.valid is None else jnp.where(self.valid, new, old)


def check_hyperparameters(
    lr: Leaf,
    rho: Leaf,
    momentum: Leaf,
    epsilon: Leaf,
    names: tuple[str, ...] = ("lr", "rho", "momentum", "epsilon"),
) -> Hyperparameters:
    values, flags = zip(
        _checks.real_scalar(names[0], lr),
        _checks.real_scalar(names[1], rho, 0, 1),
        _checks.real_scalar(names[2], momentum, 0),
        _checks.real_scalar(names[3], epsilon, 0),
        strict=True,
    )
    traced = [ok for ok in flags if ok is not None]
    valid = functools.reduce(jnp.logical_and, traced) if traced else None
    return Hyperparameters._make((*values, valid))


def rms_prop_step(
    hyper: Hyperparameters, slots: Slots, grad: jax.Array, idle_steps: jax.Array | None = None
) -> tuple[jax.Array, Slots]:
    """The step to subtract, and the new `ms`, with `mg` and `mom` if `slots` has them.

    `idle_steps` is the number of zero gradients to account for first.
    """
    dtype = _dtypes.wide(grad.dtype)
    if jnp.finfo(slots["ms"].dtype).bits > jnp.finfo(dtype).bits:
        dtype = jnp.dtype(jnp.complex128 if _dtypes.is_complex(dtype) else jnp.float64)
    real = _dtypes.real(dtype)
    lr, rho, momentum, epsilon = (
        jnp.asarray(x, real) for x in (hyper.lr, hyper.rho, hyper.momentum, hyper.epsilon)
    )
    grad = grad.astype(dtype)
    kept = rho if idle_steps is None else rho ** (idle_steps.astype(real) + 1)

    new: Slots = {}

    def store(name: str, value: jax.Array) -> jax.Array:
        """Going on from the stored value, if it is not rounded, leaves the old slot one reader."""
        new[name] = hyper.commit(value, slots[name])
        return new[name] if new[name].dtype == value.dtype else value

    # TensorFlow's dense kernel has ms + (g^2 - ms) * (1 - rho), which can cancel to zero.
    # The abs leaves XLA one product to fuse into the sum. Of two, its pick depends on the mesh.
    added = jnp.abs((1 - rho) * _dtypes.abs_sq(grad))
    variance = store("ms", kept * slots["ms"].real.astype(real) + added)
    if "mg" in slots:
        mean = kept.astype(dtype) * slots["mg"].astype(dtype) + (1 - rho).astype(dtype) * grad
        # Rounding alone takes the difference below zero when the gradient is steady.
        variance = jnp.maximum(variance - _dtypes.abs_sq(store("mg", mean)), 0)
    step = lr.astype(dtype) * grad * lax.rsqrt(variance + epsilon).astype(dtype)
    if "mom" in slots:
        step = store("mom", momentum.astype(dtype) * slots["mom"].astype(dtype) + step)
    return step if hyper.valid is None else jnp.where(hyper.valid, step, 0), new
