"""`exact`, with `catch_up` inside the step, against the dense and the lazy optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import models
import optax
from contenders import with_jax
from harness import Contender, Work, compare_pairs, donating, on_device

import jaxops

ADAMW = optax.adamw(models.LR)


def weight_average(decay: float = 0.999) -> optax.GradientTransformation:
    def update(updates: Any, average: Any, params: Any) -> Any:
        new = optax.apply_updates(params, updates)
        return updates, optax.incremental_update(new, average, 1 - decay)

    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.copy, params), update)


def exact(work: Work, inner: optax.GradientTransformation, checked: bool = False) -> Contender:
    tx, params = jaxops.exact(inner, "table"), on_device(models.init_params(work))
    step = models.make_step(tx, catches_up=True)
    result = (lambda state: jaxops.catch_up(*state)[0]["table"]) if checked else None
    return donating(step, (params, tx.init(params)), work.batches(), result)


def run() -> None:
    work, averaged = Work(), optax.chain(ADAMW, weight_average())
    cases = [
        ("`exact(adamw)`", "`optax.adamw`", 30, 8, lambda: (
            exact(work, ADAMW, checked=True), with_jax.training(work, ADAMW, False, checked=True)
        )),
        ("`exact(adamw)`", "`lazy(adamw)`", 1 / 1.5, 40, lambda: (
            exact(work, ADAMW), with_jax.training(work, jaxops.lazy(ADAMW))
        )),
        ("At 4,000,000 rows", "itself at 400,000", 1 / 1.4, 40, lambda: (
            exact(Work(4_000_000), ADAMW), exact(Work(400_000), ADAMW)
        )),
        ("With an average of the weights", "dense optax", 30, 8, lambda: (
            exact(work, averaged, checked=True),
            with_jax.training(work, averaged, False, checked=True),
        )),
    ]  # fmt: skip
    compare_pairs("exact", cases)
