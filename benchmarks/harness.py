"""Inputs and timing that all benchmarks share."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import os
import pathlib
import platform
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops

ROUNDS = 10
WARM_UP = 2


@dataclasses.dataclass(frozen=True)
class Work:
    """The standard work, and any variation of it."""

    rows: int = 1_000_000
    width: int = 64
    ids: int = 8192
    distribution: str = "zipf"
    exponent: float = 1.1

    def batches(self) -> Iterator[np.ndarray]:
        """Fresh ids without end. Each call gives the same sequence."""
        rng = np.random.default_rng(0)
        cumulative, spread = _zipf(self.rows, self.exponent)
        while True:
            if self.distribution == "zipf":
                yield spread[np.searchsorted(cumulative, rng.random(self.ids))]
            elif self.distribution == "distinct":
                yield rng.choice(self.rows, self.ids, replace=False).astype(np.int32)
            else:
                yield np.full(self.ids, rng.integers(self.rows), np.int32)

    def stacks(self, height: int) -> Iterator[np.ndarray]:
        batches = self.batches()
        while True:
            yield np.stack(list(itertools.islice(batches, height)))

    def table(self) -> np.ndarray:
        return 0.1 * normal(self.rows, self.width)


@dataclasses.dataclass(frozen=True)
class Bags:
    """A recommender's work: each table is looked up with `count` bags of `length` Zipf ids."""

    tables: int = 1
    rows: int = 1_000_000
    count: int = 4096
    length: int = 20
    width: int = 64

    def batches(self) -> Iterator[np.ndarray]:
        for ids in Work(self.rows, ids=self.tables * self.count * self.length).batches():
            yield ids.reshape(self.tables, self.count, self.length)

    def initial_tables(self) -> list[np.ndarray]:
        return [0.1 * normal(self.rows, self.width, seed=i) for i in range(self.tables)]

    def targets(self) -> np.ndarray:
        return normal(self.count, self.tables * self.width, seed=self.tables)


@functools.cache
def _zipf(rows: int, exponent: float) -> tuple[np.ndarray, np.ndarray]:
    cumulative = np.cumsum(np.arange(1, rows + 1) ** -exponent)
    return cumulative / cumulative[-1], np.random.default_rng(1).permutation(rows).astype(np.int32)


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def on_device(tree: Any) -> Any:
    """Copies that XLA allocates. NumPy's own buffers may have huge pages, which no peer gets."""
    return jax.block_until_ready(jax.tree.map(lambda x: jnp.copy(jnp.asarray(x)), tree))


@dataclasses.dataclass
class Contender:
    """`call` does the work for one of `inputs`, and returns when it is finished."""

    call: Callable[[Any], Any]
    inputs: Iterator[Any] = dataclasses.field(default_factory=lambda: itertools.repeat(None))
    result: Callable[[], Any] | None = None


def donating(
    step: Callable[[Any, Any], Any],
    state: Any,
    inputs: Iterator[Any],
    result: Callable[[Any], Any] | None = None,
) -> Contender:
    """A JAX contender: `state = step(state, input)`, compiled, with the state donated."""
    compiled = jax.jit(step, donate_argnums=0)

    def call(item: Any) -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, item))

    return Contender(call, map(on_device, inputs), result and (lambda: result(state)))


def queuing(start: Callable[[Any], Any], wait: Callable[[], Any], batches: list[Any]) -> Contender:
    """A call starts a step for each batch, and only then waits, as a training loop does."""

    def call(_: None) -> None:
        for batch in batches:
            start(batch)
        wait()

    return Contender(call)


def race(contenders: dict[str, Contender], calls: int = 10) -> dict[str, np.ndarray]:
    """The quartiles of each contender's milliseconds per call.

    Contenders take turns, so that a busy machine slows them alike. Those that have a `result` run
    the same algorithm, and must end up with the same one.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for count in [WARM_UP] + [calls] * ROUNDS:
        for name, contender in contenders.items():
            items = list(itertools.islice(contender.inputs, count))
            time.sleep(0.02)  # Lets the last contender's threads stop spinning.
            for item in items:
                start = time.perf_counter()
                contender.call(item)
                times[name].append(1e3 * (time.perf_counter() - start))
    results = [np.asarray(c.result()) for c in contenders.values() if c.result]
    for other in results[1:]:
        np.testing.assert_allclose(other, results[0], rtol=1e-3, atol=1e-4)
    return {name: np.percentile(ms[WARM_UP:], [25, 50, 75]) for name, ms in times.items()}


def describe_machine() -> None:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())[0]
    versions = [f"Python {platform.python_version()}"]
    for package in ("jax", "optax", "tensorflow-cpu", "torch", "fbgemm-gpu-cpu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    print(f"{cpu}, {os.cpu_count()} cores; JAX on {jax.devices()[0].device_kind}")
    print(", ".join(versions), "with" if jaxops.has_kernels() else "without", "the native kernels")
    print("Times are medians, with the quartiles in brackets.")


def show(quartiles: np.ndarray) -> str:
    low, median, high = (f"{float(f'{x:.3g}'):g}" for x in quartiles)
    return f"{median} ({low}-{high})"


def against_target(ratio: float, target: float | None) -> tuple[str, str]:
    if target is None:
        return f"{ratio:.3g}x", ""
    return f"{ratio:.3g}x", f"{target:.2g}x" + ("" if ratio >= target else ", **missed**")


def compare_pairs(title: str, cases: Iterable[tuple[str, str, float | None, int, Any]]) -> None:
    """A table. Each case is a name, a peer, a target, the calls in a turn, and what makes both."""
    header(title, "Work", "jaxops, ms", "Peer", "Peer, ms", "Speed-up", "Target")
    for name, peer, target, calls, make in cases:
        ours, theirs = race(dict(zip(("jaxops", peer), make(), strict=True)), calls).values()
        row(name, show(ours), peer, show(theirs), *against_target(theirs[1] / ours[1], target))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))
