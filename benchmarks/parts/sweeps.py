"""How the step's time changes with the work, and where it goes."""

import dataclasses
import pathlib
from typing import Any

import jax
import models
import numpy as np
import optax
from contenders import with_jax
from harness import Contender, Work, donating, header, normal, on_device, race, row, show

import jaxops

WORK = Work()


def _beside_optax(work: Work, calls: int = 3) -> dict[str, np.ndarray]:
    ours = with_jax.training(work, models.sparse_rmsprop())
    dense = with_jax.training(work, models.dense_rmsprop(), sparse=False)
    return race({"jaxops": ours, "optax": dense}, calls)


def _report(name: str, times: dict[str, np.ndarray]) -> None:
    ours, dense = times["jaxops"], times["optax"]
    row(name, show(ours), show(dense), f"{dense[1] / ours[1]:.3g}x")


def _against_optax(loss_fn: Any, params: Any, inputs: Any, wrap: Any = lambda step: step) -> Any:
    def contender(tx: Any, sparse: bool) -> Contender:
        start = on_device(params)
        return donating(
            wrap(models.make_step(tx, sparse, loss_fn)), (start, tx.init(start)), inputs()
        )

    ours, dense = (
        contender(models.sparse_rmsprop(), True),
        contender(models.dense_rmsprop(), False),
    )
    return {"jaxops": ours, "optax": dense}


def variations() -> None:
    header("Variations of the step", "Change", "jaxops, ms", "optax, ms", "Speed-up")
    for name, change in {
        "256 ids": {"ids": 256},
        "Width 1": {"width": 1},
        "Width 16": {"width": 16},
        "Width 256": {"width": 256},
        "One hot id": {"distribution": "hot"},
    }.items():
        _report(name, _beside_optax(dataclasses.replace(WORK, **change)))

    def many_tables(params: Any, ids: jax.Array) -> jax.Array:
        tables = zip(params["table"], ids, strict=True)
        return sum(models.pairs(params | {"table": table}, i) for table, i in tables)

    work = Work(rows=100_000, ids=2048)
    params = models.init_params(work) | {"table": [work.table()] * 26}
    contenders = _against_optax(many_tables, params, lambda: work.stacks(26))
    _report("26 tables of 100,000 rows, 2,048 ids each", race(contenders, 3))


def inside_scan() -> None:
    """Some XLA releases make a row update in a loop cost the whole table; only timing shows it."""

    def scanned(work: Work) -> Contender:
        tx, params = models.sparse_rmsprop(), on_device(models.init_params(work))
        step = models.make_step(tx, sparse=True)

        def steps(state: Any, stack: jax.Array) -> Any:
            return jax.lax.scan(lambda state, ids: (step(state, ids), None), state, stack)[0]

        return donating(steps, (params, tx.init(params)), work.stacks(100))

    header("100 steps in one `scan`", "Width", "100,000 rows, ms", "1,000,000 rows, ms")
    for width in (1, 64):
        times = race({rows: scanned(Work(rows, width)) for rows in (100_000, 1_000_000)}, 1)
        row(width, *map(show, times.values()))


def table_independence() -> None:
    """Steps that should not slow down with the table. A memory analysis cannot show that."""
    adam = jaxops.lazy(optax.adam(models.LR))
    accumulated = jaxops.accumulate_gradients(adam, 2, tables="table", capacity=2 * WORK.ids)

    def scanned_loss(params: Any, ids: jax.Array) -> jax.Array:
        return jax.lax.map(lambda part: models.pairs(params, part), ids.reshape(8, -1)).sum()

    def contender(rows: int, tx: Any, dtype: str, loss_fn: Any) -> Contender:
        params = on_device(jax.tree.map(lambda x: x.astype(dtype), models.init_params(Work(rows))))
        step = models.make_step(tx, True, loss_fn)
        return donating(step, (params, tx.init(params)), Work(rows).batches())

    rounded = jaxops.stochastic_rounding(models.sparse_rmsprop())
    header("Other steps at two table sizes", "Step", "100,000 rows, ms", "1,000,000 rows, ms")
    for name, case in {
        "`catch_up`": (jaxops.rmsprop(models.LR, catch_up=True), "float32", models.pairs),
        "`accumulate_gradients(lazy(adam), 2)`": (accumulated, "float32", models.pairs),
        "Lookups inside `scan`": (models.sparse_rmsprop(), "float32", scanned_loss),
        "float16 params, rounded": (rounded, "float16", models.pairs),
        "bfloat16 params, rounded": (rounded, "bfloat16", models.pairs),
    }.items():
        times = race({rows: contender(rows, *case) for rows in (100_000, 1_000_000)}, 4)
        row(name, *map(show, times.values()))


def stages() -> None:
    """Programs that each add one stage to the last, so that differences give the split."""
    params = on_device(models.init_params(WORK))
    grad_fn = jaxops.sparse_grad(models.pairs, "table")
    look_up = jaxops.value_and_sparse_grad(lambda t, ids: (0.0, t[ids]), True, has_aux=True)

    def stage(compute: Any) -> Contender:
        def step(state: Any, ids: jax.Array) -> Any:
            return state[0], compute(state[0], ids)

        return donating(step, on_device((params, normal(WORK.ids, WORK.width))), WORK.batches())

    times = race(
        {
            "Lookup": stage(lambda p, ids: look_up(p["table"], ids)[0][1]),
            "Model, forward and backward": stage(lambda p, ids: grad_fn(p, ids)["table"].values),
            "Merging, updating and adding the rows": with_jax.training(
                WORK, models.sparse_rmsprop()
            ),
        },
        30,
    )
    header("Where the step's time goes", "Stage", "Up to here, ms", "Stage alone, ms")
    alone = np.diff([0, *(quartiles[1] for quartiles in times.values())])
    for (name, quartiles), ms in zip(times.items(), alone, strict=True):
        row(name, show(quartiles), f"{ms:.2f}")


def table_sizes(plot: pathlib.Path | None) -> None:
    header("Step time against table size", "Rows", "jaxops, ms", "optax, ms", "Speed-up")
    results = {}
    for rows in (1_000, 10_000, 100_000, 1_000_000, 4_000_000):
        results[rows] = _beside_optax(Work(rows), calls=10 if rows < 10**6 else 3)
        _report(f"{rows:,}", results[rows])
    if plot:
        _plot(results, plot)


def _plot(results: dict[int, dict[str, np.ndarray]], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, label in (("optax", "jax.grad and optax.rmsprop"), ("jaxops", "jaxops")):
        low, median, high = np.array([times[name] for times in results.values()]).T
        axes.loglog(list(results), median, marker="o", label=label)
        axes.fill_between(list(results), low, high, alpha=0.2)
    axes.set(xlabel="Rows in the table", ylabel="Milliseconds per step")
    axes.set_title("One training step: 8,192 ids, width 64, CPU")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)
