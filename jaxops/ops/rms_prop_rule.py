"""The RMSProp rule for one array, shared by the ops and the optax transform."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _checks, _dtypes
from jaxops.sparse.update import Store


class Hyperparameters(NamedTuple):
    lr: Any
    rho: Any
    momentum: Any
    epsilon: Any
    valid: jax.Array | None
    """Whether the traced ones are in range; None when all were checked as concrete values."""


def check_hyperparameters(
    lr: Any,
    rho: Any,
    momentum: Any,
    epsilon: Any,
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
    hyper: Hyperparameters, slots: Store, grad: jax.Array, idle_steps: jax.Array | None = None
) -> jax.Array:
    """Updates the slot `ms`, and `mg` and `mom` if they exist. Returns the step to subtract.

    `idle_steps` is the number of zero gradients to account for first.
    """
    dtype = _dtypes.wide(grad.dtype)
    if jnp.finfo(slots.arrays["ms"].dtype).bits > jnp.finfo(dtype).bits:
        dtype = jnp.dtype(jnp.complex128 if _dtypes.is_complex(dtype) else jnp.float64)
    real = _dtypes.real(dtype)
    lr, rho, momentum, epsilon = (jnp.asarray(x, real) for x in hyper[:4])
    grad = grad.astype(dtype)
    kept = rho if idle_steps is None else rho ** (idle_steps.astype(real) + 1)

    # TensorFlow's dense kernel has ms + (g^2 - ms) * (1 - rho), which can cancel to zero.
    ms = kept * slots.read("ms").real.astype(real) + (1 - rho) * _dtypes.abs_sq(grad)
    variance = slots.write("ms", ms)
    if "mg" in slots:
        mg = kept.astype(dtype) * slots.read("mg").astype(dtype) + (1 - rho).astype(dtype) * grad
        # Rounding alone takes the difference below zero when the gradient is steady.
        variance = jnp.maximum(variance - _dtypes.abs_sq(slots.write("mg", mg)), 0)
    step = lr.astype(dtype) * grad * lax.rsqrt(variance + epsilon).astype(dtype)
    if "mom" in slots:
        step = slots.write("mom", momentum.astype(dtype) * slots.read("mom").astype(dtype) + step)
    return step if hyper.valid is None else jnp.where(hyper.valid, step, 0)
