"""The headline table: jaxops against the best form of each peer."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import models
import optax
from contenders import with_jax, with_tensorflow
from harness import Bags, Contender, Work, against_target, header, normal, race, row, show

import jaxops

WORK = Work()
Contenders = dict[str, Contender]


def sparse_op(work: Work) -> Contenders:
    return {"jaxops": with_jax.sparse_op(work), "TensorFlow": with_tensorflow.sparse_op(work)}


def rmsprop_step() -> Contenders:
    return {
        "jaxops": with_jax.training(WORK, models.sparse_rmsprop(), checked=True),
        "`optax.rmsprop`": with_jax.training(WORK, models.dense_rmsprop(), sparse=False),
        "TensorFlow v1 optimizer": with_tensorflow.training(WORK),
    }


def lazy_against_optax() -> Contenders:
    tx = optax.adamw(models.LR)
    return {
        "jaxops": with_jax.training(WORK, jaxops.lazy(tx)),
        "`optax.adamw`": with_jax.training(WORK, tx, sparse=False),
    }


def lazy_against_torch() -> Contenders:
    from contenders import with_torch  # A large install, which only this row needs.

    return {
        "jaxops": with_jax.training(WORK, jaxops.lazy(optax.adam(models.LR))),
        "PyTorch `SparseAdam`": with_torch.training(WORK),
    }


def against_fbgemm(work: Bags, rowwise: bool) -> Contenders:
    from contenders import with_fbgemm

    return {
        "jaxops": with_jax.recommender(work, with_jax.adagrad(rowwise), checked=True),
        "FBGEMM": with_fbgemm.recommender(work, rowwise),
    }


def rounded_bags() -> Contenders:
    tx = with_jax.adagrad(rowwise=True)
    return {
        "jaxops": with_jax.recommender(Bags(), jaxops.stochastic_rounding(tx), "bfloat16"),
        "itself in float32": with_jax.recommender(Bags(), tx),
    }


def clipped_bags() -> Contenders:
    adamw = optax.adamw(models.LR)
    inner = {
        "jaxops": optax.chain(optax.clip_by_global_norm(1.0), adamw),
        "itself unclipped": adamw,
    }
    return {name: with_jax.recommender(Bags(), jaxops.lazy(tx)) for name, tx in inner.items()}


def more_bags() -> Contenders:
    works = {"jaxops": Bags(count=40_960), "itself with 4,096": Bags()}
    tx = with_jax.adagrad(rowwise=True)
    return {name: with_jax.recommender(work, tx) for name, work in works.items()}


def against_itself(work: Work, name: str, other: Work) -> Contenders:
    works = {"jaxops": work, name: other}
    return {key: with_jax.training(x, models.sparse_rmsprop()) for key, x in works.items()}


def accumulator() -> Contenders:
    return {
        "jaxops": with_jax.accumulator(WORK, 8),
        "TensorFlow": with_tensorflow.accumulator(WORK, 8),
    }


def dense_op() -> Contenders:
    return {
        "jaxops": with_jax.dense_op(),
        "TensorFlow": with_tensorflow.dense_op(),
        "optax": with_jax.dense_updates(models.dense_rmsprop()),
    }


def micro_steps() -> Contenders:
    def window(tx: optax.GradientTransformation) -> Contender:
        one = with_jax.dense_updates(tx, 2**22)
        return Contender(lambda grad: [one.call(grad) for _ in range(8)], one.inputs, one.result)

    inner = optax.adam(models.LR)
    return {
        "jaxops": window(jaxops.accumulate_gradients(inner, 8)),
        "`optax.MultiSteps`": window(optax.MultiSteps(inner, 8)),
    }


def sums() -> Contenders:
    terms = [normal(2**22, seed=i) for i in range(32)]
    return {"jaxops": with_jax.sum_of(terms), "`tf.add_n`": with_tensorflow.sum_of(terms)}


class Case(NamedTuple):
    contenders: Callable[[], Contenders]
    targets: list[float]
    """For each peer in order, the least ratio of its time to ours."""
    calls: int
    """How many calls make a turn."""
    needs: str = "jax"


CASES = {
    "Sparse op, Zipf ids": Case(lambda: sparse_op(WORK), [9], 20),
    "Sparse op, distinct ids": Case(lambda: sparse_op(Work(distribution="distinct")), [3], 20),
    "Step, `rmsprop`": Case(rmsprop_step, [55, 1.6], 8),
    "Step, `lazy(adamw)`": Case(lazy_against_optax, [50], 8),
    "Step, `lazy(adam)`": Case(lazy_against_torch, [2.2], 20, "torch"),
    "Bags, `rowwise_adagrad`": Case(lambda: against_fbgemm(Bags(), True), [1.5], 10, "fbgemm_gpu"),
    "Bags, `lazy(adagrad)`": Case(lambda: against_fbgemm(Bags(), False), [1.8], 10, "fbgemm_gpu"),
    "Bags in 26 tables, `lazy(adagrad)`": Case(
        lambda: against_fbgemm(Bags(26, 100_000, 1024, 4), False), [1.5], 10, "fbgemm_gpu"
    ),
    "Bags in bfloat16, with `stochastic_rounding`": Case(rounded_bags, [1 / 1.3], 10),
    "Bags, `lazy(adamw)` with a global norm": Case(clipped_bags, [1 / 1.8], 10),
    "Bags, 40,960 of them": Case(more_bags, [1 / 10], 5),
    "Step at 4,000,000 rows": Case(
        lambda: against_itself(Work(4_000_000), "itself at 400,000", Work(400_000)), [1 / 1.3], 20
    ),
    "Step with 81,920 ids": Case(
        lambda: against_itself(Work(ids=81_920), "itself with 8,192", WORK), [1 / 10], 10
    ),
    "8 sparse applies and a take": Case(accumulator, [4], 10),
    "Dense op, 2^24 values": Case(dense_op, [1.3, 1 / 1.05], 10),
    "8 micro-steps of `accumulate_gradients(adam, 8)`, 2^22 values": Case(micro_steps, [2], 3),
    "`accumulate_n`, 32 x 2^22 values": Case(sums, [1], 10),
}


def run(only: str = "") -> None:
    header("Against peers", "Work", "jaxops, ms", "Peer", "Peer, ms", "Speed-up", "Target")
    for name, case in CASES.items():
        if not importlib.util.find_spec(case.needs):
            row(name, f"not run: {case.needs} is not installed", *[""] * 4)
        elif only in name:
            times = race(case.contenders(), case.calls)
            ours = times.pop("jaxops")
            start = name, show(ours)
            for (peer, theirs), target in zip(times.items(), case.targets, strict=True):
                row(*start, peer, show(theirs), *against_target(theirs[1] / ours[1], target))
                start = "", ""
