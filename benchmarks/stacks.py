"""Stacked tables with `row_axes`, against the same table flattened by hand."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import with_jax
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

Form = Callable[[Any, jax.Array], jax.Array]
"""From a stack and ids of shape `[batch, levels]`, to their rows."""


def at_once(stack: Any, ids: jax.Array) -> jax.Array:
    return stack[jnp.arange(ids.shape[1]), ids]


def by_level(stack: Any, ids: jax.Array) -> jax.Array:
    return jnp.stack([stack[level][ids[:, level]] for level in range(ids.shape[1])], 1)


def mapped(stack: Any, ids: jax.Array) -> jax.Array:
    return jax.vmap(lambda table, ids: table[ids], (0, 1), 1)(stack, ids)


def scanned(stack: Any, ids: jax.Array) -> jax.Array:
    return jax.lax.map(lambda x: x[0][x[1]], (stack, ids.T)).swapaxes(0, 1)


def contender(shape: tuple[int, int, int], batch: int, form: Form | None) -> Contender:
    levels, rows, width = shape
    tx, layer = jaxops.lazy(optax.adam(with_jax.LR)), normal(levels * width, 16, seed=1)

    def loss(table: jax.Array, ids: jax.Array) -> jax.Array:
        found = form(table, ids) if form else table[ids + rows * jnp.arange(levels)]
        return jnp.mean(jnp.tanh(found.reshape(batch, -1) @ layer) ** 2)

    def step(state: Any, ids: jax.Array) -> Any:
        grads = jaxops.sparse_grad(loss, True, row_axes=2 if form else 1)(state[0], ids)
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    table = on_device(0.1 * normal(*shape).reshape(shape if form else (-1, width)))
    batches = (x.reshape(batch, levels) for x in Work(rows, ids=batch * levels).batches())
    return donating(step, (table, tx.init(table)), batches)


def run() -> None:
    header("Stacked tables", "Stack", "Lookup", "Stacked, ms", "Flat, ms", "Speed-up", "Target")
    for shape, batch in (((26, 100_000, 16), 1024), ((8, 2**19, 2), 16_384)):
        for form in (at_once, by_level, mapped, scanned):
            contenders = {x: contender(shape, batch, x) for x in (form, None)}
            ours, flat = race(contenders).values()
            verdict = against_target(flat[1] / ours[1], 1 / 1.25)
            row(list(shape), form.__name__, show(ours), show(flat), *verdict)
