"""Whole steps at a GPU's batch sizes.

The *reference work* is that of NVIDIA's dynamicemb benchmark: 10 tables of 1,677,721 x 128 float32,
each with 104,857 ids from a power law of 1.05. Nothing is pooled. The rows are written out, and
their gradient is given. jaxops holds the tables as one array. On raw ids, a timing repeats a few
batches, so it is of keys that own their rows already.

The *bags* are 65,536 of 20 Zipf ids, in a table of 10,000,000 x 128. Each is scored with a vector.

*MLPerf's tables* are the 26 of DLRM-DCNv2, each cut to at most 4,000,000 rows of 128, with 8,192
samples of Zipf ids. The pooled rows are joined and written out, and their gradient is given.

The *wide rows* are a language model's: 262,144 x 2,048, with 16,384 ids. Their gradient is given.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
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

# fmt: off
MLPERF_ROWS = (
    40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282,
    10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108,
    36,
)
_MLPERF_LENGTHS = 3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1
# fmt: on


@dataclasses.dataclass(frozen=True)
class Lookups:
    """Each table gives `count` rows, and each of those is the sum for its own `length` of ids."""

    rows: Sequence[int]
    lengths: Sequence[int]
    count: int
    exponent: float = Work.exponent
    width: int = 128

    @property
    def sizes(self) -> list[int]:
        """The number of ids in each table."""
        return [self.count * x for x in self.lengths]

    def scaled(self, scale: float) -> "Lookups":
        rows = [max(int(scale * x), 1) for x in self.rows]
        return dataclasses.replace(self, rows=rows, count=int(scale * self.count))

    def offsets(self) -> np.ndarray:
        """Where each bag starts among all the ids, and then where the last ends."""
        return np.cumsum([0, *np.repeat(self.lengths, self.count)])

    def own_ids(self) -> Iterator[np.ndarray]:
        """Each table's own ids, end to end."""
        works = [
            Work(rows, ids=size, exponent=self.exponent)
            for rows, size in zip(self.rows, self.sizes, strict=True)
        ]
        sources = {work: work.batches() for work in works}
        while True:
            yield np.concatenate([next(sources[work]) for work in works])

    def batches(self) -> Iterator[np.ndarray]:
        """The same ids, as rows of one array."""
        starts = np.cumsum([0, *self.rows[:-1]], dtype=np.int32).repeat(self.sizes)
        return (ids + starts for ids in self.own_ids())


_REFERENCE = Lookups([1_677_721] * 10, [1] * 10, 104_857, exponent=1.05)
_BAGS, _WIDE = Lookups([10_000_000], [20], 65_536), Lookups([262_144], [1], 16_384, width=2048)
_MLPERF = Lookups([min(x, 4_000_000) for x in MLPERF_ROWS], _MLPERF_LENGTHS, 8192)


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
        work, distinct = self.work, len(np.unique(next(self.work.batches())))
        return work.width * (2 * 4 * len(work.rows) * work.count + self.traffic * distinct)


def _given_gradient(
    work: Lookups, tx: Any, peer: Any = None, how: str = "sparse_grad", **options: Any
) -> Case:
    """`how` is "sparse_grad", "catch_up", "Trainer" or "dense". `options` go to a `Trainer`.

    Tables that pool nothing are one array. Otherwise each is an array, and their rows are joined.
    """
    is_pooled, has_keys = max(work.lengths) > 1, "raw_ids" in options
    shapes = [(x, work.width) for x in (work.rows if is_pooled else [sum(work.rows)])]

    def look_up(tables: list[jax.Array], ids: jax.Array) -> jax.Array:
        if not is_pooled:
            return tables[0].at[ids].get(mode="clip", wrap_negative_indices=False)
        pairs = zip(tables, jax.lax.split(ids, work.sizes), strict=True)
        return jnp.concatenate([x[own.reshape(work.count, -1)].sum(1) for x, own in pairs], 1)

    def loss_fn(tables: list[jax.Array], ids: jax.Array, slopes: jax.Array) -> Any:
        rows = look_up(tables, ids)
        return jnp.sum(rows * slopes), rows

    start, train = _stepping(tx, loss_fn, how, options)

    def init() -> Any:
        tables = [0.1 * jax.random.normal(jax.random.key(i), x) for i, x in enumerate(shapes)]
        rows = jax.eval_shape(look_up, tables, jnp.zeros(sum(work.sizes), jnp.int32))
        slopes = jax.random.normal(jax.random.key(len(shapes)), rows.shape)
        return start(tables), slopes, jnp.zeros_like(slopes)

    def step(state: Any, ids: jax.Array) -> Any:
        trained, rows = train(state[0], cases.keys_of(ids) if has_keys else ids, state[1])
        return trained, state[1], rows

    dense = peer and _given_gradient(work, peer, how="dense")
    source = work.own_ids if is_pooled else work.batches
    case = Case(init, step, (sum(work.sizes),), max(shapes)[0], dense, source=source)
    return dataclasses.replace(case, offloaded=shapes[0] if options.get("offload") else None)


def _stepping(
    tx: Any, loss_fn: Callable[..., Any], how: str, options: dict[str, Any]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`state = start(tables)`, and `state, rows = train(state, ids, slopes)`."""
    trainer = jaxops.Trainer(loss_fn, tx, True, has_aux=True, **options)

    def by_trainer(run: Any, ids: jax.Array, slopes: jax.Array) -> Any:
        run, (_, rows) = trainer.step(run, ids=ids, slopes=slopes)
        return run, rows

    def by_hand(state: Any, *args: jax.Array) -> Any:
        tables, opt_state = jaxops.catch_up(*state, loss_fn, *args) if how == "catch_up" else state
        grad = jax.grad if how == "dense" else functools.partial(jaxops.sparse_grad, tables=True)
        grads, rows = grad(loss_fn, has_aux=True)(tables, *args)
        updates, opt_state = tx.update(grads, opt_state, tables)
        return (optax.apply_updates(tables, updates), opt_state), rows

    return (trainer.init, by_trainer) if how == "Trainer" else (lambda x: (x, tx.init(x)), by_hand)


def _pooled(bags: Lookups, tx: Any, peer: Any, **options: Any) -> Case:
    shape, ids = (*bags.rows, bags.width), (bags.count, *bags.lengths)
    return cases.training(tx, peer, shape, models.bags, ids, has_matrix=False, **options)


def all_cases(scale: float = 1) -> dict[str, Large]:
    """`scale` shrinks the tables and the batches alike."""
    reference, bags, wide, mlperf = (x.scaled(scale) for x in (_REFERENCE, _BAGS, _WIDE, _MLPERF))
    adam, sgd, adagrad = (x(models.LR) for x in (optax.adam, optax.sgd, optax.adagrad))
    rowwise, lazy = jaxops.rowwise_adagrad(models.LR), jaxops.lazy
    clipped = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
    pooled = functools.partial(_pooled, bags)
    exact = _given_gradient(reference, jaxops.exact(ADAMW, True), ADAMW, "catch_up")
    rounded = pooled(jaxops.stochastic_rounding(rowwise), adagrad, dtype="bfloat16")
    exact_bags = pooled(jaxops.exact(ADAMW, "table"), ADAMW, is_exact=True)
    trained = functools.partial(_given_gradient, how="Trainer")
    on_raw_ids = trained(reference, lazy(adam), raw_ids=jaxops.RawIds("ids", True))
    return {
        "MLPerf's tables, `Trainer`": Large(
            trained(mlperf, rowwise, adagrad), mlperf, 12, "adagrad", "0.7 ms"
        ),
        "Reference, `Trainer` on ready rows": Large(trained(reference, lazy(adam)), reference, 28),
        "Reference, `Trainer` on raw ids": Large(
            on_raw_ids, reference, 28, target="1.35x the time on ready rows"
        ),
        "Wide rows, `Trainer`": Large(trained(wide, ADAMW, ADAMW), wide, 52, "adam", "0.6 ms"),
        "Reference, `lazy(adam)`": Large(
            _given_gradient(reference, lazy(adam), adam), reference, 28, "adam", "1.0 ms"
        ),
        "Reference, `lazy(sgd)`": Large(
            _given_gradient(reference, lazy(sgd), sgd), reference, 12, "sgd", "0.7 ms"
        ),
        "Reference, `exact(adamw)`": Large(exact, reference, 52, target="1.7 ms"),
        "Bags, `rowwise_adagrad`": Large(pooled(rowwise, adagrad), bags, 12, "adagrad", "0.32 ms"),
        "Bags, rounded bfloat16": Large(rounded, bags, 6),
        "Bags, clipped `lazy(adamw)`": Large(pooled(lazy(clipped), clipped), bags, 28),
        "Bags, `exact(adamw)`": Large(exact_bags, bags, 52),
        "Bags, `Trainer`": Large(cases.with_trainer(exact_bags, models.bags), bags, 52),
    }


def offloaded_cases(scale: float = 1, offload: bool = True) -> dict[str, Large]:
    """Their traffic is what crosses the link: the table and its slots, once in each direction."""
    reference, bags = _REFERENCE.scaled(scale), _BAGS.scaled(scale)
    sgd, adam = (
        _given_gradient(reference, jaxops.lazy(x(models.LR)), how="Trainer", offload=offload)
        for x in (optax.sgd, optax.adam)
    )
    rowwise = jaxops.rowwise_adagrad(models.LR)
    pooled = cases.with_trainer(_pooled(bags, rowwise, None), models.bags, rowwise, offload=offload)
    return {
        "Offloaded reference, `lazy(sgd)`": Large(sgd, reference, 8, target="8.5 ms"),
        "Offloaded reference, `lazy(adam)`": Large(adam, reference, 24, target="17.5 ms"),
        "Offloaded bags, `rowwise_adagrad`": Large(pooled, bags, 8, target="6.0 ms"),
    }
