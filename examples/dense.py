"""Dense optax behind the methods of a `jaxops.Trainer`, so that an example can run either."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

Run = tuple[optax.Params, optax.OptState]


class DenseTrainer:
    def __init__(self, loss_fn: Callable[..., jax.Array], optimizer: optax.GradientTransformation):
        def step(run: Run, *batch: Any) -> tuple[Run, jax.Array]:
            params, opt_state = run
            loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return (optax.apply_updates(params, updates), opt_state), loss

        self.optimizer, self.step = optimizer, jax.jit(step, donate_argnums=0)

    def init(self, params: optax.Params) -> Run:
        return jax.tree.map(jnp.copy, params), self.optimizer.init(params)

    def params(self, run: Run) -> optax.Params:
        return jax.tree.map(jnp.copy, run[0])
