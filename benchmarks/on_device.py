"""Checks jaxops against NumPy on JAX's default device, then times it beside optax and PyTorch.

It needs only jaxops and PyTorch, and takes a few minutes. Without PyTorch it leaves that peer out.
"""

import argparse
import importlib.util
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device.

import checks
import optax
import with_jax
from harness import Bags, Contender, Work, describe_machine, header, race, row, show

import jaxops


def report(name: str, contenders: dict[str, Contender]) -> None:
    times = race(contenders, calls=5)
    ours = times.pop("jaxops")
    for peer, theirs in times.items():
        row(name, show(ours), peer, show(theirs), f"{theirs[1] / ours[1]:.3g}x")


def benchmark(rows: int) -> None:
    with_torch = importlib.util.find_spec("torch") and importlib.import_module("with_torch")
    if not with_torch:
        print("\nPyTorch is not installed, so it is not timed.")
    work, bags = Work(rows), Bags(rows=rows)
    adam, adagrad = optax.adam(with_jax.LR), optax.adagrad(with_jax.LR)
    header(f"Steps on {rows:,} x 64", "Work", "jaxops, ms", "Peer", "Peer, ms", "Speed-up")

    contenders = {
        "jaxops": with_jax.training(work, jaxops.lazy(adam)),
        "`optax.adam`": with_jax.training(work, adam, sparse=False),
    }
    if with_torch:
        contenders[f"PyTorch `SparseAdam` on {with_torch.DEVICE}"] = with_torch.training(work)
    report("8,192 ids, `lazy(adam)`", contenders)

    contenders = {
        "jaxops": with_jax.recommender(bags, jaxops.lazy(adagrad), checked=True),
        "`optax.adagrad`": with_jax.recommender(bags, adagrad, sparse=False, checked=True),
    }
    if with_torch:
        contenders[f"PyTorch `EmbeddingBag` on {with_torch.DEVICE}"] = with_torch.recommender(bags)
    report("4,096 bags of 20, `lazy(adagrad)`", contenders)

    held = {"tables": "table", "capacity": 4 * work.ids}
    contenders = {
        "jaxops": with_jax.training(
            work, jaxops.accumulate_gradients(jaxops.lazy(adam), 4, **held)
        ),
        "`optax.MultiSteps`": with_jax.training(work, optax.MultiSteps(adam, 4), sparse=False),
    }
    report("A micro-step of `accumulate_gradients(lazy(adam), 4)`", contenders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Work.rows, help="of the tables that are timed")
    rows = parser.parse_args().rows
    describe_machine()
    if not checks.run():
        raise SystemExit("A check failed, so nothing is timed. Please report this output.")
    benchmark(rows)


if __name__ == "__main__":
    main()
