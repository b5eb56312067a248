"""Checking and timing offloaded tables. As a script, it trains one that is larger than the GPU."""

import itertools
import math
import os
import subprocess
import sys
from collections.abc import Iterable

import cases
import jax
import jax.numpy as jnp
import large_cases
import numpy as np
import optax
from device_checks import KERNELS, jit_as, verdict
from device_times import time_with_kernels
from harness import header, row, show
from large_cases import Large

import jaxops
from jaxops.backends.cuda.offload import in_place
from jaxops.rows.read import read_rows
from jaxops.rows.write import write_rows
from jaxops.sharding import memory

CHECKED_SCALE, _TOLERANCE, _WIDTH = 0.01, 1e-5, 128


def check_results() -> bool:
    """An offloaded run must be that of a table on the device, but for what XLA rounds otherwise."""
    header("Offloaded steps", "Step", "Distance from a run on the device", "Result")
    ours, plain = (large_cases.offloaded_cases(CHECKED_SCALE, x) for x in (True, False))
    distances = []
    for name in ours:
        both = [x[name].case for x in (ours, plain)]
        distances.append(cases.distance(*(x.run(jit_as(KERNELS, x.step))[0] for x in both)))
        row(name, f"{distances[-1]:.1e}", verdict(distances[-1] < _TOLERANCE))
    return all(x < _TOLERANCE for x in distances)


def time_steps(named: Iterable[tuple[str, Large]]) -> None:
    columns = "Step", "Temporaries, MiB", "ms", "The link's time, ms", "Ratio", "Target on an H100"
    header("Offloaded steps. The link's time is that of reading and writing their rows", *columns)
    for name, large in named:
        times, temporaries = time_with_kernels(large.case)
        link = _link_time(large)
        row(name, temporaries, show(times), f"{link:.3g}", f"{times[1] / link:.3g}x", large.target)


def _link_time(large: Large) -> float:
    """Of reading a batch's distinct rows and writing them back, in the table and each slot."""
    shape, ids = large.case.offloaded, np.unique(next(large.case.batches()))
    assert shape is not None

    def step(table: jax.Array, ids: jax.Array) -> jax.Array:
        return in_place(lambda x: write_rows(x, ids, read_rows(x, ids)), table)

    def init() -> jax.Array:
        return memory.offloaded(np.zeros(shape, np.float32), jnp.zeros(()).sharding)

    options = {"source": lambda: itertools.repeat(ids), "offloaded": shape}
    case = cases.Case(init, step, ids.shape, shape[0], **options)
    return time_with_kernels(case)[0][1] * large.traffic / 8


def check_in_a_process(device_share: float) -> bool:
    """Runs `check_larger_than`, for a JAX that may use only this share of the GPU's memory."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(device_share)}
    return subprocess.run([sys.executable, __file__], env=environment).returncode == 0


def check_larger_than(device_bytes: int) -> bool:
    """Takes steps of SGD whose sums are exact, and compares the rows with NumPy's."""
    num_rows = math.ceil(1.25 * device_bytes / (4 * _WIDTH))
    header("A table larger than the device", "Table, GB", "The device's limit, GB", "Result")
    trainer = jaxops.Trainer(
        lambda table, ids: table[ids].sum(), jaxops.lazy(optax.sgd(1.0)), True, offload=True
    )
    run = trainer.init(np.zeros((num_rows, _WIDTH), np.float32))
    data = np.random.default_rng(0).integers(num_rows, size=(3, min(num_rows, 100_000)))
    for ids in data:
        run, _ = trainer.step(run, np.int32(ids))
    table = np.asarray(trainer.params(run, donate=True))
    expected = -np.bincount(data.ravel(), minlength=num_rows)
    has_passed = all(np.array_equal(x, expected) for x in (table.min(1), table.max(1)))
    row(f"{table.nbytes / 1e9:.3g}", f"{device_bytes / 1e9:.3g}", verdict(has_passed))
    return has_passed


if __name__ == "__main__":
    sys.exit(not check_larger_than(jax.devices()[0].memory_stats()["bytes_limit"]))
