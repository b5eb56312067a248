"""A `Trainer`, against dense optax, the same step by hand, and the lazy optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import models
import optax
from contenders import with_jax
from harness import Contender, Work, compare_pairs, donating, on_device

import jaxops

ADAMW, DECAY = optax.adamw(models.LR), 0.999


def weight_average() -> optax.GradientTransformation:
    def update(updates: Any, average: Any, params: Any) -> Any:
        new = optax.apply_updates(params, updates)
        return updates, optax.incremental_update(new, average, 1 - DECAY)

    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.copy, params), update)


def stepping(work: Work, tx: Any = ADAMW, checked: bool = True, **options: Any) -> Contender:
    trainer = jaxops.Trainer(models.pairs, tx, "table", **options)
    run = trainer.init(on_device(models.init_params(work)))

    def call(ids: jax.Array) -> None:
        nonlocal run
        run, _ = jax.block_until_ready(trainer.step(run, ids))

    result = (lambda: trainer.params(run)["table"]) if checked else None
    return Contender(call, map(on_device, work.batches()), result)


def by_hand(work: Work) -> Contender:
    """`exact` and `catch_up`. As a trainer's step does, it also gives the loss."""
    tx, params = jaxops.exact(ADAMW, "table"), on_device(models.init_params(work))
    grad_fn = jaxops.value_and_sparse_grad(models.pairs, "table")

    def step(state: Any, ids: jax.Array) -> Any:
        params, opt_state = jaxops.catch_up(*state[:2], models.pairs, ids)
        loss, grads = grad_fn(params, ids)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    state = params, tx.init(params), jnp.float32(0)
    return donating(step, state, work.batches(), lambda x: jaxops.catch_up(*x[:2])[0]["table"])


def reading(work: Work) -> tuple[Contender, Contender]:
    """`trainer.params`, and a fused pass that also reads a table and two slots into a new array."""
    trainer = jaxops.Trainer(models.pairs, ADAMW, "table")
    run = trainer.init(on_device(models.init_params(work)))
    for _, ids in zip(range(300), work.batches(), strict=False):
        run, _ = trainer.step(run, ids)
    params, (adam, *_) = trainer.unwrap(run)
    arrays = [x["table"] for x in (params, adam.mu, adam.nu)]
    one_pass = jax.jit(lambda table, mu, nu: table + mu * nu)
    return (
        Contender(lambda _: jax.block_until_ready(trainer.params(run))),
        Contender(lambda _: one_pass(*arrays).block_until_ready()),
    )


def run() -> None:
    work, averaged = Work(), optax.chain(ADAMW, weight_average())
    cases = [
        ("`trainer.step`", "`optax.adamw`", 45, 8, lambda: (
            stepping(work), with_jax.training(work, ADAMW, False, checked=True)
        )),
        ("`trainer.step`", "`exact` by hand", 1 / 0.85, 40, lambda: (
            stepping(work), by_hand(work)
        )),
        ("`trainer.step`", "itself with `lazy(adamw)`", 1 / 1.5, 40, lambda: (
            stepping(work), stepping(work, jaxops.lazy(ADAMW), checked=False)
        )),
        ("`exact` by hand", "`optax.adamw`", 30, 8, lambda: (
            by_hand(work), with_jax.training(work, ADAMW, False, checked=True)
        )),
        ("At 4,000,000 rows", "itself at 400,000", 1 / 1.4, 40, lambda: (
            stepping(Work(4_000_000), checked=False), stepping(Work(400_000), checked=False)
        )),
        ("With an average of the weights", "dense optax", 30, 8, lambda: (
            stepping(work, average=DECAY), with_jax.training(work, averaged, False, checked=True)
        )),
        ("`trainer.params`", "one fused pass", 1 / 1.5, 2, lambda: reading(work)),
    ]  # fmt: skip
    compare_pairs("Trainer", cases)
