"""Whole steps at a GPU's batch sizes.

The *reference work* is that of NVIDIA's dynamicemb benchmark: 10 tables of 1,677,721 x 128 float32,
each with 104,857 ids from a power law of 1.05. Nothing is pooled. The rows are written out, and
their gradient is given. Here the tables are one array.

The *bags* are 65,536 of 20 ids, in a table of 10,000,000 x 128. Each is scored with a vector.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import cases
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from cases import ADAMW, Case
from harness import Work

import jaxops

WIDTH = 128


@dataclasses.dataclass(frozen=True)
class Reference:
    tables: int = 10
    rows: int = 1_677_721
    ids: int = 104_857

    def scaled(self, scale: float) -> "Reference":
        return Reference(self.tables, int(scale * self.rows), int(scale * self.ids))

    def stacks(self) -> Iterator[np.ndarray]:
        """Each table's own ids."""
        return Work(self.rows, ids=self.ids, exponent=1.05).stacks(self.tables)

    def batches(self) -> Iterator[np.ndarray]:
        """Their rows in the one array."""
        starts = self.rows * np.arange(self.tables, dtype=np.int32)[:, None]
        return ((stack + starts).ravel() for stack in self.stacks())

    def least_bytes(self, num_slots: int, catches_up: bool = False) -> float:
        """What a step must move. It writes and reads a row for each id, and for each distinct one,
        reads the table's row, and then in each visit, reads and writes that and its slots."""
        distinct = len(np.unique(next(self.batches())))
        visits = 2 * (1 + num_slots) * (1 + catches_up)
        return 4.0 * WIDTH * (2 * self.tables * self.ids + (1 + visits) * distinct)

    def case(
        self, tx: Any, peer: Any = None, *, sparse: bool = True, catches_up: bool = False
    ) -> Case:
        shape, count = (self.tables * self.rows, WIDTH), self.tables * self.ids

        def loss_fn(table: jax.Array, ids: jax.Array, slopes: jax.Array) -> Any:
            rows = table.at[ids].get(mode="clip", wrap_negative_indices=False)
            return jnp.sum(rows * slopes), rows

        def init() -> Any:
            table, slopes = (
                0.1 * jax.random.normal(jax.random.key(i), x)
                for i, x in enumerate([shape, (count, WIDTH)])
            )
            return table, tx.init(table), slopes, jnp.zeros_like(slopes)

        def step(state: Any, ids: jax.Array) -> Any:
            table, opt_state, slopes, _ = state
            if catches_up:
                table, opt_state = jaxops.catch_up(table, opt_state, loss_fn, ids, slopes)
            grad = functools.partial(jaxops.sparse_grad, tables=True) if sparse else jax.grad
            grads, rows = grad(loss_fn, has_aux=True)(table, ids, slopes)
            updates, opt_state = tx.update(grads, opt_state, table)
            return optax.apply_updates(table, updates), opt_state, slopes, rows

        dense = peer and self.case(peer, sparse=False)
        return Case(init, step, (count,), shape[0], dense, source=self.batches)


def all_cases(scale: float = 1) -> dict[str, Case]:
    """`scale` shrinks the tables and the batches alike."""
    reference, rows = Reference().scaled(scale), int(scale * 10_000_000)
    adam, sgd, adagrad = (x(models.LR) for x in (optax.adam, optax.sgd, optax.adagrad))
    rowwise = jaxops.rowwise_adagrad(models.LR)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
    bags = functools.partial(
        cases.training,
        shape=(rows, WIDTH),
        loss_fn=models.bags,
        ids=(int(scale * 65_536), 20),
        has_matrix=False,
    )
    return {
        "Reference, `lazy(adam)`": reference.case(jaxops.lazy(adam), adam),
        "Reference, `lazy(sgd)`": reference.case(jaxops.lazy(sgd), sgd),
        "Reference, `exact(adamw)`": reference.case(
            jaxops.exact(ADAMW, True), ADAMW, catches_up=True
        ),
        "Bags, `rowwise_adagrad`": bags(rowwise, adagrad),
        "Bags, rounded bfloat16": bags(
            jaxops.stochastic_rounding(rowwise), adagrad, dtype="bfloat16"
        ),
        "Bags, clipped `lazy(adamw)`": bags(jaxops.lazy(clipped), clipped),
        "Bags, `exact(adamw)`": bags(jaxops.exact(ADAMW, "table"), ADAMW, is_exact=True),
        "Bags, `Trainer`": cases.with_trainer(bags(jaxops.lazy(ADAMW), ADAMW), models.bags),
    }
