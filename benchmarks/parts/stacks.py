"""Stacked tables with `row_axes`, against the same table flattened by hand, and against optax."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from harness import (
    Contender,
    Work,
    against_target,
    donating,
    header,
    normal,
    on_device,
    race,
    row,
    show,
)

import jaxops

Form = Callable[[jax.Array, jax.Array], jax.Array]
"""From a table and ids of shape `[batch, levels]`, to their rows."""

# Each form for a stack, and for a flat table, whose ids have had their level's offset added.
FORMS: dict[str, tuple[Form, Form]] = {
    "`table[field, ids]`": (lambda t, ids: t[jnp.arange(len(t)), ids], lambda t, ids: t[ids]),
    "`table[level][ids]`": (
        lambda t, ids: jnp.stack([t[level][x] for level, x in enumerate(ids.T)], 1),
        lambda t, ids: jnp.stack([t[x] for x in ids.T], 1),
    ),
    "`vmap`": (
        lambda t, ids: jax.vmap(lambda level, x: level[x], (0, 1), 1)(t, ids),
        lambda t, ids: jax.vmap(lambda x: t[x], 1, 1)(ids),
    ),
    "`scan`": (
        lambda t, ids: jax.lax.map(lambda x: x[0][x[1]], (t, ids.T)).swapaxes(0, 1),
        lambda t, ids: jax.lax.map(lambda x: t[x], ids.T).swapaxes(0, 1),
    ),
}


def contender(shape: tuple[int, int, int], batch: int, form: Form, row_axes: int) -> Contender:
    levels, rows, width = shape
    tx, layer = jaxops.lazy(optax.adam(models.LR)), normal(levels * width, 16, seed=1)

    def loss(table: jax.Array, ids: jax.Array) -> jax.Array:
        found = form(table, ids if row_axes == 2 else ids + rows * jnp.arange(levels))
        return jnp.mean(jnp.tanh(found.reshape(batch, -1) @ layer) ** 2)

    step = models.make_step(tx, True, loss, tables=True, row_axes=row_axes)
    table = on_device(0.1 * normal(*shape).reshape(shape if row_axes == 2 else (-1, width)))
    batches = (x.reshape(batch, levels) for x in Work(rows, ids=batch * levels).batches())
    return donating(step, (table, tx.init(table)), batches)


def run() -> None:
    header("Stacked tables", "Stack", "Lookup", "Stacked, ms", "Flat, ms", "Speed-up", "Target")
    for shape, batch in (((26, 100_000, 16), 1024), ((8, 2**19, 2), 16_384)):
        for name, (stacked, flat_form) in FORMS.items():
            contenders = {
                "stacked": contender(shape, batch, stacked, 2),
                "flat": contender(shape, batch, flat_form, 1),
            }
            ours, flat = race(contenders, calls=30).values()
            verdict = against_target(flat[1] / ours[1], 1 / 1.25)
            row(list(shape), name, show(ours), show(flat), *verdict)


def grid(rows: int, sparse: bool) -> Contender:
    """A neural field's hash grid: 12 levels, and 4,096 points with 4 weighted corners in each."""
    shape, levels = (4096, 12, 4), jnp.arange(12)[:, None]
    weights, layer = on_device((abs(normal(*shape, 1, seed=1)), normal(24, 16, seed=2)))

    def loss(table: jax.Array, ids: jax.Array) -> jax.Array:
        features = (table[levels, ids] * weights).sum(2).reshape(len(ids), -1)
        return jnp.mean(jnp.tanh(features @ layer) ** 2)

    adam = optax.adam(models.LR)
    tx = jaxops.lazy(adam) if sparse else adam
    step = models.make_step(tx, sparse, loss, tables=True, row_axes=2)
    table, rng = on_device(0.1 * normal(12, rows, 2)), np.random.default_rng(0)
    batches = (rng.integers(rows, size=shape, dtype=np.int32) for _ in itertools.count())
    return donating(step, (table, tx.init(table)), batches)


def grids() -> None:
    header("Hash grids", "Rows in a level", "jaxops, ms", "optax, ms", "Speed-up", "Target")
    for rows, target in ((2**14, 1 / 1.5), (2**19, 5)):
        ours, dense = race({"jaxops": grid(rows, True), "optax": grid(rows, False)}).values()
        row(f"{rows:,}", show(ours), show(dense), *against_target(dense[1] / ours[1], target))
