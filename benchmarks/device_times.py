"""Timing whole steps on JAX's default device, queued as a training loop queues them."""

import collections
import dataclasses
import gc
import importlib
import importlib.util
import itertools
from collections.abc import Iterable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from cases import Case
from contenders import with_jax
from device_checks import KERNELS, PLAIN, forms, lowered_as
from harness import Bags, Contender, Work, header, queuing, race, row, show
from large_cases import Large

import jaxops
from jaxops.backends.cuda.tuning import TUNING

DEPTH = 8
"""The steps in a queue. Each has a batch of its own."""
PEERS = {"PyTorch": ("torch", "with_torch"), "FBGEMM": ("fbgemm_gpu", "with_fbgemm")}
_FOR_LARGE = {"own": [8], "flight": [2, 8], "chunk": [1, 32], "block": [64, 256]}
TUNINGS = {
    "Reference, `lazy(adam)`": _FOR_LARGE,
    "Bags, `rowwise_adagrad`": _FOR_LARGE,
    "MLPerf's tables, `Trainer`": {"chunk": [1, 32], "small_array": [0]},
    "Reference, `Trainer` on raw ids": {"resident_threads": [2**16, 2**20]},
    "Wide rows, `Trainer`": {"own": [8], "chunk": [1]},
    "`lazy(adamw)`": {"most_comparisons": [0], "few_threads": [0]},
    "26 tables, `rowwise_adagrad`": {
        "most_comparisons": [2**29],
        "small_array": [0],
        "small_lookup": [0],
    },
}
"""For some steps, other values to try for the constants that bear on them."""

Times = dict[str, np.ndarray]
Variant = tuple[str, dict[str, int]]
"""A form, and changes to the tuning."""


def _installed(peer: str) -> Any:
    package, module = PEERS[peer]
    return importlib.util.find_spec(package) and importlib.import_module(f"contenders.{module}")


def _per_step(contenders: dict[str, Contender]) -> Times:
    return {name: ms / DEPTH for name, ms in race(contenders, calls=1).items()}


def _time_variants(case: Case, variants: dict[str, Variant]) -> tuple[Times, str]:
    """Also gives the first one's temporaries, in MiB. They take turns on one state."""
    with case.on(jax.devices()):
        state = case.start()
        batches = list(map(case.placed, itertools.islice(case.batches(), DEPTH)))

        def compiled(form: str, changes: dict[str, int]) -> Any:
            with (
                lowered_as(form),
                mock.patch.multiple(TUNING, **dataclasses.asdict(TUNING) | changes),
            ):
                step = jax.jit(lambda *args: case.step(*args), donate_argnums=0)
                return step.lower(state, batches[0]).compile()

        def contender(step: Any) -> Contender:
            def start(ids: jax.Array) -> None:
                nonlocal state
                state = step(state, ids)

            return queuing(start, lambda: jax.block_until_ready(state), batches)

        steps = list(itertools.starmap(compiled, variants.values()))
        times = _per_step(dict(zip(variants, map(contender, steps), strict=True)))
    jax.tree.map(lambda x: x.delete(), state)  # The next step needs the memory.
    return times, f"{steps[0].memory_analysis().temp_size_in_bytes / 2**20:,.0f}"


def _time_plain(case: Case) -> np.ndarray:
    return _time_variants(case, {PLAIN: (PLAIN, {})})[0][PLAIN]


def time_with_kernels(case: Case) -> tuple[np.ndarray, str]:
    """Also gives its temporaries, in MiB."""
    times, temporaries = _time_variants(case, {KERNELS: (KERNELS, {})})
    return times[KERNELS], temporaries


def _cells(case: Case) -> list[str]:
    times, temporaries = _time_variants(case, {form: (form, {}) for form in forms()})
    try:
        dense = show(_time_plain(case.dense)) if case.dense else ""
    except jax.errors.JaxRuntimeError as error:  # It needs far more memory than jaxops does.
        dense = f"failed: {error!r:.100}"
    return [temporaries, *map(show, times.values()), dense]


def _columns() -> list[str]:
    return ["Step", "Temporaries, MiB", *(f"{x}, ms" for x in (*forms(), "Dense optax"))]


def time_small(named: Iterable[tuple[str, Case]], rows: int) -> None:
    header(f"Every kind of step, on {rows:,} x 64", *_columns())
    for name, case in named:
        row(name, *_cells(case))


def time_large_peers(named: Iterable[tuple[str, Large]]) -> dict[str, dict[str, str]]:
    """They go first, since XLA never gives memory back."""
    header("The peers' large steps", "Step", "Peer", "ms")
    results = collections.defaultdict[str, dict[str, str]](dict)
    for name, large in named:
        for peer in filter(_installed, PEERS if large.peer else ()):
            try:
                times = _per_step({peer: _installed(peer).lookups(large.work, large.peer, DEPTH)})
                results[name][peer] = show(times[peer])
            except Exception as error:  # Not every build of a peer has every optimizer.
                results[name][peer] = f"failed: {error!r:.100}"
            row(name, peer, results[name][peer])
            gc.collect()
            importlib.import_module("torch").cuda.empty_cache()
    return results


def _bytes_per_ms() -> float:
    """Of a pass that reads and writes an array which no cache holds."""
    case = Case(lambda: jnp.ones(2**27), lambda x, _: x + 1, (1,), 1)
    return 2 * 4 * 2**27 / _time_plain(case)[1]


def time_large(named: Iterable[tuple[str, Large]], peers: dict[str, dict[str, str]]) -> None:
    speed, others = _bytes_per_ms(), [x for x in PEERS if _installed(x)]
    columns = *_columns(), *(f"{x}, ms" for x in others), "Floor, ms", "Target on an H100"
    header(f"Large steps. The floor is their bytes at {speed / 1e6:,.0f} GB/s", *columns)
    for name, large in named:
        theirs = (peers[name].get(x, "") for x in others)
        row(name, *_cells(large.case), *theirs, f"{large.least_bytes() / speed:.3g}", large.target)


def try_tunings(named: Iterable[tuple[str, Case]]) -> None:
    if KERNELS not in forms():
        return
    header("The CUDA kernels with other constants", "Step", "Change", "ms")
    for name, case in named:
        changes = [{key: x} for key, values in TUNINGS[name].items() for x in values]
        variants = {str(x or None): (KERNELS, x) for x in [{}, *changes]}
        for change, times in _time_variants(case, variants)[0].items():
            row(name, change, show(times))


def _lazy_adam(rows: int) -> dict[str, Contender]:
    work, torch = Work(rows), _installed("PyTorch")
    ours = with_jax.training(work, jaxops.lazy(optax.adam(models.LR)))
    return {"jaxops": ours, f"PyTorch `SparseAdam` on {torch.DEVICE}": torch.training(work)}


def _lazy_adagrad(rows: int) -> dict[str, Contender]:
    work, torch = Bags(rows=rows), _installed("PyTorch")
    ours = with_jax.recommender(work, with_jax.adagrad(rowwise=False), checked=True)
    return {"jaxops": ours, f"PyTorch `EmbeddingBag` on {torch.DEVICE}": torch.recommender(work)}


SMALL_PEERS = {
    "8,192 ids, `lazy(adam)`": _lazy_adam,
    "4,096 bags of 20, `lazy(adagrad)`": _lazy_adagrad,
}


def time_small_peers(named: Iterable[tuple[str, Any]], rows: int) -> None:
    """Each of these calls is waited for."""
    if not _installed("PyTorch"):
        return
    columns = "Work", f"{forms()[0]}, ms", "Peer", "Peer, ms", "Speed-up"
    header(f"Against PyTorch, on {rows:,} x 64", *columns)
    for name, make in named:
        with lowered_as(forms()[0]):
            (_, ours), (peer, theirs) = race(make(rows), calls=5).items()
        row(name, show(ours), peer, show(theirs), f"{theirs[1] / ours[1]:.3g}x")
