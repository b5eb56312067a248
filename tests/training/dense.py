"""Dense optax's run, which a trainer's is held to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from tests.transforms.exact.runs import assert_near, batches, loss, start

ADAMW = optax.adamw(0.01, weight_decay=0.5)
TRAINER = jaxops.Trainer(loss, ADAMW, "table")


def steps(count, seed=0, **sizes):
    return list(zip(*batches(count, seed=seed, **sizes), strict=True))


def train(trainer, run, data, **options):
    for batch in data:
        run, _ = trainer.step(run, batch, **options)
    return run


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(tx, loss, params, state, batch):
    value, grads = jax.value_and_grad(loss)(params, batch)
    updates, state = optax.with_extra_args_support(tx).update(grads, state, params, value=value)
    return optax.apply_updates(params, updates), state, value


class Dense:
    def __init__(self, tx=ADAMW, params=None, loss=loss, decay=0.0):
        self.params = self.average = jax.tree.map(jnp.asarray, params or start())
        self.tx, self.loss, self.decay, self.state = tx, loss, decay, tx.init(self.params)

    def step(self, batch):
        self.params, self.state, value = _step(self.tx, self.loss, self.params, self.state, batch)
        self.average = jax.tree.map(
            lambda old, new: self.decay * np.asarray(old) + (1 - self.decay) * np.asarray(new),
            self.average,
            self.params,
        )
        return value

    def train(self, data):
        for batch in data:
            self.step(batch)
        return self

    def grow(self, params):
        """Goes on with larger params, whose new values have new slots and are their own average."""

        def extend(new, old):
            new = np.array(new)
            new[tuple(map(slice, np.shape(old)))] = old
            return jnp.asarray(new)

        self.params = jax.tree.map(jnp.asarray, params)
        self.state = jax.tree.map(extend, self.tx.init(self.params), self.state)
        self.average = jax.tree.map(extend, self.params, self.average)

    def assert_is(self, trainer, run):
        assert_near(trainer.unwrap(run), (self.params, self.state))


def with_more_rows(params, count):
    table = np.asarray(params["table"])
    return params | {"table": np.concatenate([table, np.full_like(table[:count], 0.25)])}
