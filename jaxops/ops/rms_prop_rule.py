"""The RMSProp rule for one array, shared by the ops and the optax transform."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops._types import Leaf
from jaxops.ops.hyperparameters import Hyperparameters

Slots = dict[str, jax.Array]

_KEYS = ("lr", "rho", "momentum", "epsilon")


def check_hyperparameters(
    lr: Leaf,
    rho: Leaf,
    momentum: Leaf,
    epsilon: Leaf,
    names: tuple[str, ...] = _KEYS,
) -> Hyperparameters:
    return (
        Hyperparameters({})
        .adding("lr", lr, name=names[0])
        .adding("rho", rho, 0, 1, name=names[1])
        .adding("momentum", momentum, 0, name=names[2])
        .adding("epsilon", epsilon, 0, name=names[3])
    )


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
    lr, rho, momentum, epsilon = (hyper.get(key, real) for key in _KEYS)
    grad = grad.astype(dtype)
    kept = rho if idle_steps is None else rho ** (idle_steps.astype(real) + 1)

    new: Slots = {}

    def store(name: str, value: jax.Array) -> jax.Array:
        """Stores a slot, and returns the value to go on with.

        That value is the stored one, unless storing rounded it. The old slot then has only one
        reader, which lets the engine overwrite it in place.
        """
        new[name] = hyper.commit(value, slots[name])
        return new[name] if new[name].dtype == value.dtype else value

    # TensorFlow's dense kernel has ms + (g^2 - ms) * (1 - rho), which can cancel to zero. XLA fuses
    # one of the sum's two products into a multiply-add, and which one depends on the mesh. The abs
    # keeps this product from being fused, so that every mesh rounds alike.
    added = jnp.abs((1 - rho) * _dtypes.abs_sq(grad))
    variance = store("ms", kept * slots["ms"].real.astype(real) + added)
    if "mg" in slots:
        mean = kept.astype(dtype) * slots["mg"].astype(dtype) + (1 - rho).astype(dtype) * grad
        # Rounding alone takes the difference below zero when the gradient is steady.
        variance = jnp.maximum(variance - _dtypes.abs_sq(store("mg", mean)), 0)
    step = lr.astype(dtype) * grad * lax.rsqrt(variance + epsilon).astype(dtype)
    if "mom" in slots:
        step = store("mom", momentum.astype(dtype) * slots["mom"].astype(dtype) + step)
    return hyper.commit_step(step), new
