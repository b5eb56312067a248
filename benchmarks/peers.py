"""The headline table: jaxops against the best form of each peer."""

import importlib.util
from collections.abc import Callable

import optax
import with_jax
import with_tensorflow
from harness import Contender, Work, header, normal, race, row, show

import jaxops

WORK = Work()
Pair = dict[str, Contender]


def sparse_op(work: Work) -> Pair:
    return {"jaxops": with_jax.sparse_op(work), "TensorFlow": with_tensorflow.sparse_op(work)}


def step_against_optax() -> Pair:
    return {
        "jaxops": with_jax.training(WORK, with_jax.sparse_rmsprop()),
        "`optax.rmsprop`": with_jax.training(WORK, with_jax.dense_rmsprop(), sparse=False),
    }


def step_against_tensorflow(work: Work = WORK) -> Pair:
    return {
        "jaxops": with_jax.training(work, with_jax.sparse_rmsprop(), checked=True),
        "TensorFlow v1 optimizer": with_tensorflow.training(work),
    }


def lazy_against_optax() -> Pair:
    tx = optax.adamw(with_jax.LR)
    return {
        "jaxops": with_jax.training(WORK, jaxops.lazy(tx)),
        "`optax.adamw`": with_jax.training(WORK, tx, sparse=False),
    }


def lazy_against_torch() -> Pair:
    import with_torch  # A large install, which only this row needs.

    return {
        "jaxops": with_jax.training(WORK, jaxops.lazy(optax.adam(with_jax.LR))),
        "PyTorch `SparseAdam`": with_torch.training(WORK),
    }


def table_sizes() -> Pair:
    return {
        "jaxops": with_jax.training(Work(rows=4_000_000), with_jax.sparse_rmsprop()),
        "itself at 400,000 rows": with_jax.training(Work(rows=400_000), with_jax.sparse_rmsprop()),
    }


def accumulator() -> Pair:
    return {
        "jaxops": with_jax.accumulator(WORK, 8),
        "TensorFlow": with_tensorflow.accumulator(WORK, 8),
    }


def dense_op() -> Pair:
    return {
        "jaxops": with_jax.dense_op(),
        "TensorFlow": with_tensorflow.dense_op(),
        "optax": with_jax.dense_updates(with_jax.dense_rmsprop()),
    }


def micro_steps() -> Pair:
    def window(tx: optax.GradientTransformation) -> Contender:
        one = with_jax.dense_updates(tx, 2**22)
        return Contender(lambda grad: [one.call(grad) for _ in range(8)], one.inputs, one.result)

    inner = optax.adam(with_jax.LR)
    return {
        "jaxops": window(jaxops.accumulate_gradients(inner, 8)),
        "`optax.MultiSteps`": window(optax.MultiSteps(inner, 8)),
    }


def sums() -> Pair:
    terms = [normal(2**22, seed=i) for i in range(32)]
    return {"jaxops": with_jax.sum_of(terms), "`tf.add_n`": with_tensorflow.sum_of(terms)}


# Each: the contenders, the target for the fastest peer's time over ours, and the calls in a turn.
CASES: dict[str, tuple[Callable[[], Pair], float, int]] = {
    "Sparse op, Zipf ids": (lambda: sparse_op(WORK), 3, 20),
    "Sparse op, distinct ids": (lambda: sparse_op(Work(distribution="distinct")), 3, 20),
    "Step, `rmsprop`, against optax": (step_against_optax, 30, 8),
    "Step, `rmsprop`, against TensorFlow": (step_against_tensorflow, 1.6, 20),
    "Step, `lazy(adamw)`": (lazy_against_optax, 25, 8),
    "Step, `lazy(adam)`": (lazy_against_torch, 1.1, 20),
    "Step at 4,000,000 rows": (table_sizes, 1 / 1.3, 20),
    "8 sparse applies and a take": (accumulator, 1.5, 10),
    "Dense op, 2^24 values": (dense_op, 1 / 1.05, 10),
    "8 micro-steps of `accumulate_gradients(adam, 8)`, 2^22 values": (micro_steps, 2, 3),
    "`accumulate_n`, 32 x 2^22 values": (sums, 1 / 1.05, 10),
}


def run(only: str = "") -> None:
    header("Against peers", "Work", "jaxops, ms", "Peer", "Peer, ms", "Speed-up", "Target")
    for name, (contenders, target, calls) in CASES.items():
        if contenders is lazy_against_torch and not importlib.util.find_spec("torch"):
            row(name, "not run: PyTorch is not installed", *[""] * 4)
        elif only in name:
            times = race(contenders(), calls)
            ours = times.pop("jaxops")
            peer = min(times, key=lambda peer: times[peer][1])
            ratio = times[peer][1] / ours[1]
            verdict = f"{target:.2g}x" + ("" if ratio >= target else ", **missed**")
            row(name, show(ours), peer, show(times[peer]), f"{ratio:.3g}x", verdict)
