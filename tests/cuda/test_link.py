"""The bytes that cross the link to the host, which are the whole cost of an offloaded step."""

import jax
import large_cases
import numpy as np
import optax
import pytest

import jaxops
from jaxops.transforms.exact import ring
from jaxops.transforms.exact_state import Ring
from jaxops.transforms.wrapping import find_states
from tests.back_ends import needs_cuda, with_cuda_kernels
from tests.cuda import emulator
from tests.helpers import IS_ON_CPU, sweep
from tests.training.test_offload import ADAMW, bags, lookups, ragged_bags, start, weighted_bags

pytestmark = [
    needs_cuda,
    pytest.mark.skipif(not IS_ON_CPU, reason="only the emulator counts"),
    pytest.mark.usefixtures("standard_promotion"),
]

SHAPE, ROW_BYTES = (20_011, 8), 32
LAZY = jaxops.lazy(ADAMW)
# The loss, the optimizer, the arrays on the host, and the trainer's options.
CASES = {
    "AdamW": (bags, ADAMW, 3, {}),
    "clipped and averaged": (
        bags,
        optax.chain(optax.clip_by_global_norm(1), ADAMW),
        4,
        {"average": 0.9},
    ),
    "lazy": (lookups, LAZY, 3, {}),
    "RMSProp": (ragged_bags, jaxops.rmsprop(0.01, momentum=0.9), 3, {}),
    "weighted bags": (weighted_bags, LAZY, 3, {}),
}


def test_the_three_works_move_each_distinct_row_once_in_each_direction():
    with with_cuda_kernels():
        for large in large_cases.offloaded_cases(0.002).values():
            case, width = large.case, large.work.width
            with emulator.counting(4 * np.prod(case.offloaded)) as take:
                state, ids = jax.block_until_ready(case.start()), next(case.batches())
                take()
                jax.block_until_ready(jax.jit(case.step, donate_argnums=0)(state, ids))
                assert len(np.unique(ids)) < 0.7 * ids.size
                assert take() == (large.traffic // 2 * width * len(np.unique(ids)),) * 2


def skewed(count):
    return np.int32(np.random.default_rng(0).zipf(1.2, (count, 1024, 3)) % SHAPE[0])


@pytest.mark.parametrize("name", sweep(CASES, always=[]))
def test_so_do_other_steps_whose_rows_include_the_sweep_of_exact(name):
    loss, tx, num_arrays, options = CASES[name]
    trainer = jaxops.Trainer(loss, tx, "table", offload=True, **options)
    with with_cuda_kernels(), emulator.counting(SHAPE[0] * ROW_BYTES) as take:
        run = jax.block_until_ready(trainer.init(start(SHAPE)))
        for ids in skewed(3):
            swept = [ring.sweep(x) for x in find_states(run._opt_state, Ring).values()]
            rows = np.unique(np.concatenate([ids.ravel(), *swept]))
            take()
            run, _ = jax.block_until_ready(trainer.step(run, ids))
            assert take() == (num_arrays * ROW_BYTES * np.sum(rows < SHAPE[0]),) * 2


@pytest.mark.sweep
def test_a_window_moves_the_table_at_each_step_and_the_slots_at_its_last():
    tx = jaxops.accumulate_gradients(LAZY, 3, tables="table", capacity=4096)
    trainer, data = jaxops.Trainer(bags, tx, "table", offload=True), skewed(3)
    with with_cuda_kernels(), emulator.counting(SHAPE[0] * ROW_BYTES) as take:
        run = jax.block_until_ready(trainer.init(start(SHAPE)))
        take()
        for ids in data:
            run, _ = jax.block_until_ready(trainer.step(run, ids))
        read, written = (x / ROW_BYTES for x in take())
    looked_up, updated = sum(len(np.unique(x)) for x in data), 3 * len(np.unique(data))
    assert updated <= read <= 1.1 * (updated + looked_up)
    assert updated <= written <= updated + looked_up


@pytest.mark.sweep
def test_evaluate_reads_each_distinct_row_once():
    trainer, (ids,) = jaxops.Trainer(bags, LAZY, "table", offload=True), skewed(1)
    with with_cuda_kernels(), emulator.counting(SHAPE[0] * ROW_BYTES) as take:
        run = jax.block_until_ready(trainer.init(start(SHAPE)))
        take()
        jax.block_until_ready(trainer.evaluate(run, bags, ids))
        assert take() == (ROW_BYTES * len(np.unique(ids)), 0)
