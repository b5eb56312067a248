"""The run with raw ids whose files are pinned. Never write those again."""

import jax.numpy as jnp
import numpy as np
import optax

import jaxops


def loss(params, user, item):
    return jnp.mean((params["users"][user].sum(1) * params["items"][item] - 1) ** 2)


TRAINER = jaxops.Trainer(
    loss,
    optax.adamw(0.01),
    True,
    raw_ids=[jaxops.RawIds("user", "users", min_count=2), jaxops.RawIds("item", "items")],
)


def begun():
    return TRAINER.init({"users": jnp.full((100, 2), 0.5), "items": jnp.full(100, 0.25)})


def advance(run, steps):
    for step in steps:
        user, item = np.random.default_rng(step).integers(50, size=(2, 8))
        run, _ = TRAINER.step(run, user=jaxops.as_keys(user), item=jaxops.as_keys(item.astype(str)))
    return run


def stack(changed):
    return {"stack": jnp.arange(24.0).reshape(2, 6, 2).at[1, 3].add(changed)}
