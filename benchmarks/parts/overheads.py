"""Costs other than the time of a compiled step."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from harness import Contender, Work, against_target, header, normal, on_device, race, row, show

import jaxops

WORK = Work()
ADAM = optax.adam(models.LR)


def memory() -> None:
    header("Peak memory of the step, by XLA's analysis", "Step", "State, MB", "Temporaries, MB")
    params = jax.eval_shape(lambda x: x, models.init_params(WORK))
    for name, tx, sparse in [
        ("`jaxops.rmsprop`", models.sparse_rmsprop(), True),
        ("`optax.rmsprop`", models.dense_rmsprop(), False),
        ("`lazy(optax.adam)`", jaxops.lazy(ADAM), True),
        ("`optax.adam`", ADAM, False),
    ]:
        step = jax.jit(models.make_step(tx, sparse), donate_argnums=0)
        state = params, jax.eval_shape(tx.init, params)
        sizes = step.lower(state, next(WORK.batches())).compile().memory_analysis()
        row(
            name,
            f"{sizes.argument_size_in_bytes / 1e6:.0f}",
            f"{sizes.temp_size_in_bytes / 1e6:.1f}",
        )


def compile_time() -> None:
    params = {
        "table": jnp.ones((1000, 64)),
        "dense": [jnp.ones((8, 1 + i % 20)) for i in range(499)],
    }
    sparse = params | {"table": jaxops.RowSparse(np.arange(256), normal(256, 64), (1000, 64))}

    def seconds(tx: Any, grads: Any) -> float:
        state = jax.eval_shape(tx.init, params)
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(tx.update).lower(grads, state, params).compile()
        return time.perf_counter() - start

    header("Compiling an update of 500 leaves, one a table", "Optimizer", "jaxops, s", "optax, s")
    accumulate = jaxops.accumulate_gradients(jaxops.lazy(ADAM), 8, tables="table", capacity=2048)
    for name, ours, theirs in [
        ("RMSProp", models.sparse_rmsprop(), models.dense_rmsprop()),
        ("Adam", jaxops.lazy(ADAM), ADAM),
        ("Accumulated Adam", accumulate, optax.MultiSteps(ADAM, 8)),
    ]:
        runs = [(seconds(ours, sparse), seconds(theirs, params)) for _ in range(3)]
        row(name, *(f"{median:.1f}" for median in np.median(runs, axis=0)))


def compile_many_tables() -> None:
    def loss_fn(params: Any, ids: jax.Array) -> jax.Array:
        return jnp.mean(sum(x[i] for x, i in zip(params["table"], ids, strict=True)) ** 2)

    def seconds(count: int, sparse: bool) -> float:
        tx = jaxops.lazy(ADAM) if sparse else ADAM
        shapes = [(10_000 + i, WORK.width) for i in range(count)]
        params = {"table": [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]}
        state = params, jax.eval_shape(tx.init, params)
        jax.clear_caches()
        start = time.perf_counter()
        step = jax.jit(models.make_step(tx, sparse, loss_fn), donate_argnums=0)
        step.lower(state, np.zeros((count, 256), np.int32)).compile()
        return time.perf_counter() - start

    columns = "Tables", "jaxops, s", "optax, s", "Speed-up", "Target"
    header("Tracing and compiling an Adam step", *columns)
    for count in (30, 100, 300):
        runs = [(seconds(count, True), seconds(count, False)) for _ in range(3)]
        ours, dense = np.median(runs, axis=0)
        row(count, f"{ours:.1f}", f"{dense:.1f}", *against_target(dense / ours, 1 / 1.5))


def eager_calls() -> None:
    def update(tx: Any, params: jax.Array, grads: Any) -> Contender:
        state = tx.init(params)
        return Contender(lambda _: jax.block_until_ready(tx.update(grads, state, params)))

    header("One `update` without `jit`", "Params", "jaxops, ms", "optax, ms")
    small, table = jnp.ones(64), on_device(WORK.table())
    rows = jaxops.RowSparse(next(WORK.batches()), normal(WORK.ids, WORK.width), table.shape)
    for name, params, ours, theirs, calls in [
        ("64 values", small, small, small, 100),
        ("The standard table", table, rows, rows.to_dense(), 1),
    ]:
        contenders = {
            "jaxops": update(models.sparse_rmsprop(), params, ours),
            "optax": update(models.dense_rmsprop(), params, theirs),
        }
        row(name, *map(show, race(contenders, calls).values()))
