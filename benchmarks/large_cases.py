"""Whole steps at a GPU's batch sizes.

The *reference work* is that of NVIDIA's dynamicemb benchmark: 10 tables of 1,677,721 x 128 float32,
each with 104,857 ids from a power law of 1.05. Nothing is pooled. The rows are written out, and
their gradient is given. jaxops holds the tables as one array.

The *bags* are 65,536 of 20 Zipf ids, in a table of 10,000,000 x 128. Each is scored with a vector.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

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
class Lookups:
    """Each table gives `count` rows, and each of those is the sum for `length` ids."""

    tables: int
    rows: int
    count: int
    length: int
    exponent: float

    def stacks(self) -> Iterator[np.ndarray]:
        """Each table's own ids."""
        work = Work(self.rows, ids=self.count * self.length, exponent=self.exponent)
        return work.stacks(self.tables)

    def batches(self) -> Iterator[np.ndarray]:
        """The same ids, as rows of one array."""
        starts = self.rows * np.arange(self.tables, dtype=np.int32)[:, None]
        return ((stack + starts).ravel() for stack in self.stacks())


class Large(NamedTuple):
    case: Case
    work: Lookups
    traffic: int
    """The bytes that a step must move for each value of a row that it touches. The lookup reads
    the table, and then each visit reads and writes the table and its slots."""
    peer: str | None = None
    """The optimizer that PyTorch and FBGEMM get."""
    target: str = ""
    """On an H100."""

    def least_bytes(self) -> int:
        """The results of the lookups are also written, and their gradients read."""
        distinct = len(np.unique(next(self.work.batches())))
        return WIDTH * (2 * 4 * self.work.tables * self.work.count + self.traffic * distinct)


def _unpooled(
    work: Lookups, tx: Any, peer: Any = None, *, sparse: bool = True, is_exact: bool = False
) -> Case:
    shape, count = (work.tables * work.rows, WIDTH), work.tables * work.count

    def loss_fn(table: jax.Array, ids: jax.Array, slopes: jax.Array) -> Any:
        rows = table.at[ids].get(mode="clip", wrap_negative_indices=False)
        return jnp.sum(rows * slopes), rows

    def init() -> Any:
        table = 0.1 * jax.random.normal(jax.random.key(0), shape)
        slopes = jax.random.normal(jax.random.key(1), (count, WIDTH))
        return table, tx.init(table), slopes, jnp.zeros_like(slopes)

    def step(state: Any, ids: jax.Array) -> Any:
        table, opt_state, slopes, _ = state
        if is_exact:
            table, opt_state = jaxops.catch_up(table, opt_state, loss_fn, ids, slopes)
        grad = functools.partial(jaxops.sparse_grad, tables=True) if sparse else jax.grad
        grads, rows = grad(loss_fn, has_aux=True)(table, ids, slopes)
        updates, opt_state = tx.update(grads, opt_state, table)
        return optax.apply_updates(table, updates), opt_state, slopes, rows

    dense = peer and _unpooled(work, peer, sparse=False)
    return Case(init, step, (count,), shape[0], dense, source=work.batches)


def all_cases(scale: float = 1) -> dict[str, Large]:
    """`scale` shrinks the tables and the batches alike."""
    reference = Lookups(10, int(scale * 1_677_721), int(scale * 104_857), 1, 1.05)
    bags = Lookups(1, int(scale * 10_000_000), int(scale * 65_536), 20, Work.exponent)
    adam, sgd, adagrad = (x(models.LR) for x in (optax.adam, optax.sgd, optax.adagrad))
    rowwise, lazy = jaxops.rowwise_adagrad(models.LR), jaxops.lazy
    clipped = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
    pooled = functools.partial(
        cases.training,
        shape=(bags.rows, WIDTH),
        loss_fn=models.bags,
        ids=(bags.count, bags.length),
        has_matrix=False,
    )
    exact = _unpooled(reference, jaxops.exact(ADAMW, True), ADAMW, is_exact=True)
    rounded = pooled(jaxops.stochastic_rounding(rowwise), adagrad, dtype="bfloat16")
    exact_bags = pooled(jaxops.exact(ADAMW, "table"), ADAMW, is_exact=True)
    return {
        "Reference, `lazy(adam)`": Large(
            _unpooled(reference, lazy(adam), adam), reference, 28, "adam", "1.0 ms"
        ),
        "Reference, `lazy(sgd)`": Large(
            _unpooled(reference, lazy(sgd), sgd), reference, 12, "sgd", "0.7 ms"
        ),
        "Reference, `exact(adamw)`": Large(exact, reference, 52, target="1.7 ms"),
        "Bags, `rowwise_adagrad`": Large(
            pooled(rowwise, adagrad), bags, 12, "adagrad", "3x the plain forms"
        ),
        "Bags, rounded bfloat16": Large(rounded, bags, 6),
        "Bags, clipped `lazy(adamw)`": Large(pooled(lazy(clipped), clipped), bags, 28),
        "Bags, `exact(adamw)`": Large(exact_bags, bags, 52),
        "Bags, `Trainer`": Large(cases.with_trainer(exact_bags, models.bags), bags, 52),
    }
