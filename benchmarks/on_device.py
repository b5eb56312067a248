"""Checks jaxops on JAX's default device, then times it beside optax and PyTorch.

It needs only jaxops and PyTorch, and takes a few minutes. Without PyTorch it leaves that peer out.
"""

import argparse
import importlib.util
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device.

import cases
import checks
import jax
import models
import optax
from contenders import with_jax
from harness import Bags, Contender, Work, describe_machine, donating, header, race, row, show

import jaxops


def report(name: str, contenders: dict[str, Contender]) -> None:
    times = race(contenders, calls=5)
    ours = times.pop("jaxops")
    for peer, theirs in times.items():
        row(name, show(ours), peer, show(theirs), f"{theirs[1] / ours[1]:.3g}x")


def benchmark(rows: int) -> None:
    with_torch = importlib.util.find_spec("torch") and importlib.import_module(
        "contenders.with_torch"
    )
    if not with_torch:
        print("\nPyTorch is not installed, so it is not timed.")
    work, bags = Work(rows), Bags(rows=rows)
    adam, adagrad = optax.adam(models.LR), optax.adagrad(models.LR)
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


def picked(rows: int, only: str) -> dict[str, cases.Case]:
    return {x: case for x, case in cases.all_cases(rows, jax.device_count()).items() if only in x}


def check_cases(only: str) -> bool:
    """Each step must give the same bits twice, and what it gives on a CPU."""
    header("Whole steps", "Step", "Distance from a CPU's run", "A second run", "Result")
    results = []
    for name, case in picked(checks.WORK.rows, only).items():
        step = jax.jit(case.step)
        with jax.default_matmul_precision("highest"):
            with case.on(jax.devices()):
                first, second = case.run(step), case.run(step)
            with case.on(jax.devices("cpu")[:1]):
                distance = cases.distance(first, case.run(step))
        repeats = cases.distance(second, first) == 0
        results.append(repeats and distance < cases.TOLERANCE)
        verdict = "passed" if results[-1] else "**FAILED**"
        row(name, f"{distance:.1e}", "the same" if repeats else "differs", verdict)
    return all(results)


def time_cases(rows: int, only: str) -> None:
    def measure(case: cases.Case) -> tuple[Contender, str]:
        state, batches = jax.jit(case.init)(), map(case.placed, case.batches())
        compiled = jax.jit(case.step, donate_argnums=0).lower(state, next(batches)).compile()
        temporaries = compiled.memory_analysis().temp_size_in_bytes / 2**20
        return donating(case.step, state, batches), f"{temporaries:,.0f}"

    columns = "jaxops, ms", "Temporaries, MiB", "Dense optax, ms", "Temporaries, MiB", "Speed-up"
    header(f"Every kind of step, on {rows:,} x 64", "Step", *columns)
    for name, case in picked(rows, only).items():
        with case.on(jax.devices()):
            measured = {i: measure(x) for i, x in enumerate([case, case.dense]) if x}
            times = race({str(i): x for i, (x, _) in measured.items()}, calls=4)
        cells = [x for i, (_, size) in measured.items() for x in (show(times[str(i)]), size)]
        row(name, *cells, *([f"{times['1'][1] / times['0'][1]:.3g}x"] if case.dense else [""] * 3))
        del measured  # The next case needs the memory.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Work.rows, help="of the tables that are timed")
    parser.add_argument("--only", default="", help="of the whole steps, those that have this text")
    args = parser.parse_args()
    describe_machine()
    if not all([checks.run(), check_cases(args.only)]):
        raise SystemExit("A check failed, so nothing is timed. Please report this output.")
    benchmark(args.rows)
    time_cases(args.rows, args.only)


if __name__ == "__main__":
    main()
