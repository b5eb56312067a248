"""The RMSProp rule for one array, shared by the ops and the optax transform."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _checks, _dtypes


class Hyperparameters(NamedTuple):
    lr: Any
    rho: Any
    momentum: Any
    epsilon: Any
    valid: jax.Array | None
    """Whether the traced ones are in range; None when all were checked as concrete values."""


class Slots(NamedTuple):
    """The state of one array. `mom` is None without momentum, and `mg` unless centered."""

    ms: Any
    mom: Any
    mg: Any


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
    hyper: Hyperparameters, slots: Slots, grad: jax.Array, idle_steps: jax.Array | None = None
) -> tuple[Slots, jax.Array]:
    """The new slots in their own dtypes, and the step to subtract, at least float32.

    `idle_steps` is the number of zero gradients to account for first. Invalid hyperparameters give
    the old slots and a zero step.
    """
    dtype = _dtypes.wide(grad.dtype)
    if jnp.finfo(slots.ms.dtype).bits > jnp.finfo(dtype).bits:
        dtype = jnp.dtype(jnp.complex128 if _dtypes.is_complex(dtype) else jnp.float64)
    real = _dtypes.real(dtype)
    lr, rho, momentum, epsilon = (jnp.asarray(x, real) for x in hyper[:4])
    grad = grad.astype(dtype)
    kept = rho if idle_steps is None else rho ** (idle_steps.astype(real) + 1)

    # TensorFlow's dense kernel has ms + (g^2 - ms) * (1 - rho), which can cancel to zero.
    ms = variance = kept * slots.ms.real.astype(real) + (1 - rho) * _dtypes.abs_sq(grad)
    mg = mom = None
    if slots.mg is not None:
        mg = kept.astype(dtype) * slots.mg.astype(dtype) + (1 - rho).astype(dtype) * grad
        # Rounding alone takes the difference below zero when the gradient is steady.
        variance = jnp.maximum(ms - _dtypes.abs_sq(mg), 0)
    step = lr.astype(dtype) * grad * lax.rsqrt(variance + epsilon).astype(dtype)
    if slots.mom is not None:
        step = mom = momentum.astype(dtype) * slots.mom.astype(dtype) + step

    new = jax.tree.map(lambda old, new: new.astype(old.dtype), slots, Slots(ms, mom, mg))
    if hyper.valid is None:
        return new, step
    return jax.tree.map(functools.partial(jnp.where, hyper.valid), (new, step), (slots, 0))
