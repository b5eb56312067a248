"""A `Trainer` with `optax.adamw`, where dense optax is hard to beat: on small and narrow tables, on
large batches, and in the time to a first result."""

import itertools
import math
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from harness import Contender, Work, against_target, header, on_device, queuing, race, row, show
from large_cases import MLPERF_ROWS

import jaxops
from jaxops.training import dense_step

ADAMW = optax.adamw(models.LR)
DEPTH = 4
"""The steps in a queue. Each has a batch of its own."""
LEAST_MS = 0.3
"""The target holds only where a dense step takes longer than this. Below, Python dominates."""


class Table(NamedTuple):
    """A table or a stack of tables, and the ids that a batch has for each."""

    shape: tuple[int, ...]
    ids: int
    bag: int = 1
    exponent: float = Work.exponent
    """That of the ids' power law. With 0 they are uniform, the sparse step's worst case."""

    def __str__(self) -> str:
        bags = f", in bags of {self.bag}" if self.bag > 1 else ""
        kind = "Zipf" if self.exponent else "uniform"
        return f"{' x '.join(f'{x:,}' for x in self.shape)}, {self.ids:,} {kind} ids{bags}"

    def loss(self, params: Any, ids: jax.Array) -> jax.Array:
        table = params["table"]
        rows = table[ids[0]] if table.ndim == 2 else table[jnp.arange(len(ids))[:, None, None], ids]
        return jax.nn.softplus(rows.sum(-2) @ params["layer"]).mean()

    def params(self) -> Any:
        table = 0.1 * jax.random.normal(jax.random.key(0), self.shape)
        return {"table": table, "layer": jnp.ones(self.shape[-1])}

    def batches(self) -> list[jax.Array]:
        work = Work(self.shape[-2], ids=self.ids, exponent=self.exponent)
        stacks = work.stacks(math.prod(self.shape[:-2]))
        shape = -1, self.ids // self.bag, self.bag
        return [on_device(x.reshape(shape)) for x in itertools.islice(stacks, DEPTH)]


def tables(most_values: int = 2**25) -> list[Table]:
    """The sweep. A batch's rows have at most `most_values`, and a table four times as many."""
    sizes = itertools.product([10, 1000, 30_000, 10**6, 10**7], [1, 16, 128, 2048])
    plain = [Table(shape, ids) for shape in sizes for ids in (256, 16_384, 2**20)]
    others = [
        Table((300_000, 1), 4096),
        Table((60_000, 16), 30_000),
        Table((100_000, 64), 8192),
        Table((5000, 64), 81_920, bag=20),
        Table((100_000, 16), 81_920, bag=20),
        Table((26, 1000, 16), 4096),
        Table((26, 100_000, 16), 4096),
        Table((16, 2**19, 2), 2**15),
        Table((16, 2**19, 2), 2**18),
        Table((10**6, 1), 16_384, exponent=0),
        Table((10**7, 1), 2**19, exponent=0),
        Table((60_000, 16), 30_000, exponent=0),
        Table((10_000, 128), 4096, exponent=0),
    ]
    return [
        x
        for x in plain + others
        if math.prod(x.shape) * max(x.ids / x.shape[-2], 1 / 4) <= most_values
    ]


def optax_step(loss_fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    """As `trainer.step`, for a run that is the params and the optimizer's state."""

    @jax.jit(donate_argnums=0)
    def step(run: Any, ids: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(run[0], ids)
        updates, opt_state = ADAMW.update(grads, run[1], run[0])
        return (optax.apply_updates(run[0], updates), opt_state), loss

    return step


def stepping(step: Callable[..., Any], run: Any, batches: list[jax.Array]) -> Contender:
    def start(ids: jax.Array) -> None:
        nonlocal run
        run, _ = step(run, ids)

    return queuing(start, lambda: jax.block_until_ready(run), batches)


def times(table: Table, forced: Iterable[bool | None]) -> list[np.ndarray]:
    """Those of dense optax, and of a trainer for each value of `dense_step.FORCED`."""
    params, batches, contenders = table.params(), table.batches(), {}
    for choice in forced:
        trainer = jaxops.Trainer(table.loss, ADAMW, "table", row_axes=len(table.shape) - 1)
        with mock.patch.object(dense_step, "FORCED", choice):
            run, _ = trainer.step(trainer.init(params), batches[0])
        contenders[str(choice)] = stepping(trainer.step, run, batches)
    dense = stepping(optax_step(table.loss), (params, ADAMW.init(params)), batches)
    return [ms / DEPTH for ms in race({"optax": dense} | contenders, calls=1).values()]


def sweep(picked: Iterable[Table] = tables()) -> None:
    columns = "Table", "`Trainer`, ms", "Dense optax, ms", "Speed-up", "Target"
    header("A step of AdamW, against dense optax", *columns)
    for table in picked:
        dense, ours = times(table, [None])
        target = 0.85 if dense[1] > LEAST_MS else None
        row(table, show(ours), show(dense), *against_target(dense[1] / ours[1], target))


def both_steps(picked: Iterable[Table] = tables()) -> None:
    """The figures that the constants in `dense_step.py` are fitted to."""
    columns = "Table", "Dense optax, ms", "Sparse step, ms", "Dense step, ms"
    header("A step of AdamW, with either step forced", *columns)
    for table in picked:
        row(table, *map(show, times(table, [False, True])))


def first_result() -> None:
    """Each time is taken in a new process, which has compiled nothing."""

    def seconds(*args: object) -> float:
        code = f"from parts.against_dense import *; print(seconds_to_first_result{args})"
        folder = pathlib.Path(__file__).parents[1]
        return float(subprocess.check_output([sys.executable, "-c", code], cwd=folder))

    columns = "`init`, a step and `params`, s", "Dense optax's first step, s"
    header("The first result, for 26 tables", "Tables", *columns, "Speed-up", "Target")
    for name, added in {"MLPerf's": 0, "Each 20,000 rows longer": 20_000}.items():
        runs = [(seconds("jaxops", added), seconds("dense", added)) for _ in range(3)]
        ours, dense = np.median(runs, 0)
        row(name, f"{ours:.2f}", f"{dense:.2f}", *against_target(dense / ours, 1 / 2))


def seconds_to_first_result(who: str, added: int = 0, width: int = 16) -> float:
    """The tables are MLPerf's. The longest are cut, each to a length of its own.

    Half of them are short enough for the dense step, unless rows are `added`.
    """

    def loss_fn(params: Any, ids: jax.Array) -> jax.Array:
        rows = [x[own] for x, own in zip(params["table"], ids, strict=True)]
        return jax.nn.softplus(jnp.concatenate(rows, 1) @ params["layer"]).mean()

    lengths = [added + min(x, 200_000 + 10_000 * i) for i, x in enumerate(MLPERF_ROWS)]
    arrays = [np.full((x, width), 0.1, np.float32) for x in lengths]
    params = jax.device_put({"table": arrays, "layer": np.ones(26 * width, np.float32)})
    ids = jax.device_put(np.stack([next(Work(x, ids=1024).batches()) for x in lengths]))
    if who == "dense":
        run = jax.block_until_ready((params, ADAMW.init(params)))
        start = time.perf_counter()
        result = optax_step(loss_fn)(run, ids)
    else:
        jax.block_until_ready(jnp.zeros(1))  # As in the other case, the compiler has started.
        start = time.perf_counter()
        trainer = jaxops.Trainer(loss_fn, ADAMW, "table")
        result = trainer.params(trainer.step(trainer.init(params), ids)[0])
    jax.block_until_ready(result)
    return time.perf_counter() - start
