"""What a trainer allocates."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from tests.helpers import BFLOAT16_IN_PLACE, MB, compiled, spec, sweep, temporary_bytes
from tests.training.dense import ADAMW
from tests.transforms.exact.runs import loss

pytestmark = [pytest.mark.memory, pytest.mark.usefixtures("standard_promotion")]

ROWS, BATCH = 1_000_000, (spec(256, dtype=jnp.int32), spec(256, 64))
WINDOW = jaxops.accumulate_gradients(jaxops.exact(ADAMW, "table"), 2, tables="table", capacity=512)
TRAINERS = {
    "stock": jaxops.Trainer(loss, ADAMW, "table"),
    "averaged and clipped": jaxops.Trainer(
        loss, optax.chain(optax.clip_by_global_norm(1.0), ADAMW), "table", average=0.9
    ),
    "window": jaxops.Trainer(loss, WINDOW, "table"),
    "lazy": jaxops.Trainer(loss, jaxops.lazy(ADAMW), "table"),
}


def run_of(trainer, dtype="float32", rows=ROWS, width=64):
    return jax.eval_shape(trainer.init, {"table": spec(rows, width, dtype=dtype), "w": spec(width)})


@pytest.mark.parametrize("dtype", ["float32", BFLOAT16_IN_PLACE])
@pytest.mark.parametrize("name", sweep(TRAINERS, always=["stock"]))
def test_a_step_copies_no_table_slot_or_stamps(name, dtype):
    run = run_of(TRAINERS[name], dtype)
    assert temporary_bytes(TRAINERS[name].step, run, BATCH, donate=0) < 3 * MB


@pytest.mark.sweep
def test_nor_does_a_scan_of_steps():
    trainer, data = TRAINERS["stock"], jax.tree.map(lambda x: x.update(shape=(5, *x.shape)), BATCH)
    scan = lambda run, data: jax.lax.scan(trainer.step, run, data)  # noqa: E731
    assert temporary_bytes(scan, run_of(trainer), data, donate=0) < 3 * MB


def test_evaluate_works_on_just_the_rows_that_are_read_even_if_the_function_starts_from_all():
    def cosines(params, ids):
        table = params["table"]
        return (table / jnp.linalg.norm(table, axis=1, keepdims=True))[ids] @ params["w"]

    trainer = TRAINERS["stock"]
    evaluate = lambda run, ids: trainer.evaluate(run, cosines, ids)  # noqa: E731
    assert temporary_bytes(evaluate, run_of(trainer), BATCH[0], donate=0) < 3 * MB


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("width", [2, 64])
def test_params_allocates_no_slot(width, averaged):
    trainer, size = TRAINERS["averaged and clipped"], 64 * ROWS
    run = run_of(trainer, rows=size // width, width=width)
    memory = compiled(
        jax.jit(trainer.params, static_argnums=1).lower(run, averaged)
    ).memory_analysis()
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < 1.5 * 4 * size
