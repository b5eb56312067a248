"""A small model of raw ids, and what its runs have learned, by raw id."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from jaxops import RawIds, as_keys

ADAM = optax.adamw(0.05, eps=1e-4, weight_decay=0.1)
IDS = np.arange(40)


def loss(params, user, item, target):
    scores = (params["users"][user] * params["items"][item]).astype(jnp.float32).sum(1)
    return jnp.mean((scores - target) ** 2)


def raw_ids(**settings):
    settings = {"initializer": jax.nn.initializers.normal(0.5)} | settings
    return [RawIds("user", "users", **settings), RawIds("item", "items", **settings)]


def trainer_with(optimizer=ADAM, average=None, **settings):
    return jaxops.Trainer(loss, optimizer, True, average=average, raw_ids=raw_ids(**settings))


TRAINER = trainer_with(average=0.9)


def start(rows=60):
    return {"users": jnp.zeros((rows, 2)), "items": jnp.zeros((rows, 2))}


def batch(seed, ids=IDS):
    user, item = np.random.default_rng(seed).choice(ids, (2, 16))
    return {"user": as_keys(user), "item": as_keys(item + 1000), "target": np.sin(user + item)}


def train(trainer, run, seeds, ids=IDS):
    for seed in seeds:
        run, _ = trainer.step(run, **batch(seed, ids))
    return run


def trained(trainer=TRAINER):
    return train(trainer, trainer.init(start()), range(12))


def by_id(tree, vocabularies, ids=IDS):
    """Each table and slot in the tree, with a row for each raw id. The rest is as it is."""
    keys = {"users": as_keys(ids), "items": as_keys(ids + 1000)}
    vocabularies = jax.device_get(vocabularies)
    rows = dict(zip(keys, map(jaxops.vocabulary_find, vocabularies, keys.values()), strict=True))

    def take(path, x):
        own = rows.get(getattr(path[-1], "key", None))
        return x if own is None else np.asarray(x)[np.asarray(own)]

    return jax.tree.map_with_path(take, tree)


def learned(trainer, run, ids=IDS):
    return by_id(trainer.params(run), trainer.vocabularies(run), ids)


def grown(params, rows):
    return jax.tree.map(
        lambda x: np.pad(x, ((0, rows - len(x)), (0, 0)), constant_values=9), params
    )


def restored(run, target):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(run))
