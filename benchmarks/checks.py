"""The main paths on JAX's default device, against float64 NumPy.

Ids repeat, and include padding. Each check returns what jaxops gives, and what it should.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from harness import Work, header, normal, row

import jaxops

WORK = Work(rows=20_000, width=24, ids=4096)
TABLE = WORK.table()
BATCHES = np.where(normal(4, 256, 16) > 1, jaxops.PAD, next(WORK.stacks(4)).reshape(4, 256, 16))
TARGETS = normal(256, WORK.width, seed=1)
TOLERANCE = 1e-4
Pair = tuple[Any, np.ndarray]


def loss(table: jax.Array, ids: jax.Array) -> jax.Array:
    rows = table.at[ids].get(mode="fill", fill_value=0)
    return jnp.mean((rows.mean(1) - TARGETS) ** 2) * TARGETS.size / 2


def gradient(table: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The dense gradient of `loss`, and which rows it lists."""
    is_real, (dense, listed) = ids != jaxops.PAD, np.zeros((2, *table.shape))
    error = (table[np.where(is_real, ids, 0)] * is_real[..., None]).mean(1) - TARGETS
    np.add.at(dense, ids[is_real], error[np.nonzero(is_real)[0]] / ids.shape[1])
    listed[ids[is_real]] = 1
    return dense, listed > 0


def trained(tx: Any, table: Any = TABLE, loss: Any = loss, **options: Any) -> jax.Array:
    step = jax.jit(models.make_step(tx, True, loss, tables=True, **options), donate_argnums=0)
    state = jnp.array(table), tx.init(jnp.array(table))
    for ids in BATCHES:
        state = step(state, ids)
    return state[0]


def expected(rule: Callable[..., tuple[np.ndarray, ...]], *slots: float) -> np.ndarray:
    """`rule` maps the step number, the gradient and the slots to the step and the new slots."""
    arrays = [TABLE.astype(float), *(np.full(TABLE.shape, x) for x in slots)]
    for count, ids in enumerate(BATCHES, 1):
        grad, is_listed = gradient(arrays[0], ids)
        step, *new = rule(count, grad, *arrays[1:])
        pairs = zip([arrays[0] - step, *new], arrays, strict=True)
        arrays = [np.where(is_listed, a, b) for a, b in pairs]
    return arrays[0]


def rmsprop() -> Pair:
    def rule(_: int, g: np.ndarray, ms: np.ndarray, mom: np.ndarray) -> Any:
        ms = 0.9 * ms + 0.1 * g**2
        mom = 0.5 * mom + 0.1 * g / np.sqrt(ms + 1e-10)
        return mom, ms, mom

    return trained(jaxops.rmsprop(0.1, momentum=0.5)), expected(rule, 1.0, 0.0)


def lazy_clipped_adam() -> Pair:
    def rule(count: int, g: np.ndarray, mu: np.ndarray, nu: np.ndarray) -> Any:
        g = g / max(np.linalg.norm(g), 1)
        mu, nu = 0.9 * mu + 0.1 * g, 0.99 * nu + 0.01 * g**2
        return 0.1 * mu / (1 - 0.9**count) / (np.sqrt(nu / (1 - 0.99**count)) + 1e-3), mu, nu

    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1, b2=0.99, eps=1e-3))
    return trained(jaxops.lazy(inner)), expected(rule, 0.0, 0.0)


def stacked_rowwise_adagrad() -> Pair:
    def rule(_: int, g: np.ndarray, s: np.ndarray) -> Any:
        s = s + np.mean(g**2, 1, keepdims=True)
        return 0.1 * g / (np.sqrt(s) + 1e-8), s

    def stacked_loss(stack: jax.Array, ids: jax.Array) -> jax.Array:
        return loss(stack.reshape(TABLE.shape), ids)

    stack = TABLE.reshape(4, -1, WORK.width)
    actual = trained(jaxops.rowwise_adagrad(0.1, 0.1), stack, stacked_loss, row_axes=2)
    return actual.reshape(TABLE.shape), expected(rule, 0.1)


def accumulation() -> Pair:
    sgd = jaxops.lazy(optax.sgd(0.1))
    tx = jaxops.accumulate_gradients(sgd, len(BATCHES), tables=True, capacity=BATCHES.size)
    return trained(tx), TABLE - 0.1 * np.mean([gradient(TABLE, x)[0] for x in BATCHES], 0)


def embedding_bag() -> Pair:
    ids, weights = BATCHES[0], normal(*BATCHES[0].shape, seed=2)
    rows = TABLE.astype(float)[ids % len(TABLE)] * (weights * (ids != jaxops.PAD))[..., None]
    return jax.jit(jaxops.embedding_bag)(TABLE, ids, weights), rows.sum(1)


def stochastic_rounding() -> Pair:
    table, ids = jnp.ones((4096, 1024), jnp.bfloat16), np.arange(4096)
    tx = jaxops.stochastic_rounding(jaxops.lazy(optax.sgd(0.001)))
    updates, _ = tx.update(jaxops.RowSparse(ids, table, table.shape), tx.init(table), table)
    return np.asarray(optax.apply_updates(table, updates), float).mean(), np.array(0.999)


def dense_op() -> Pair:
    grad = normal(*TABLE.shape, seed=3).astype(float)
    actual = jaxops.apply_rms_prop(TABLE, TABLE**2, TABLE, 0.1, 0.9, 0.5, 1e-3, grad).var
    return actual, 0.5 * TABLE - 0.1 * grad / np.sqrt(0.9 * TABLE**2 + 0.1 * grad**2 + 1e-3)


def run() -> bool:
    """Prints a line for each check, and returns whether all passed."""
    header("Against NumPy", "Check", "Largest error", "Result")
    results = []
    checks = rmsprop, lazy_clipped_adam, stacked_rowwise_adagrad, accumulation, embedding_bag
    for check in (*checks, stochastic_rounding, dense_op):
        actual, wanted = check()
        error = np.abs(np.asarray(actual, float) - wanted).max()
        results.append(error < TOLERANCE)
        row(check.__name__, f"{error:.1e}", "ok" if results[-1] else "**FAILED**")
    return all(results)
