"""What XLA's compiler for an H100 makes of programs on offloaded tables. Nothing is run."""

import dataclasses
import functools

import cases
import h100
import jax
import jax.numpy as jnp
import large_cases
import pytest

from jaxops._tree import FlatTree
from jaxops.backends.cuda import offload
from jaxops.training import offload as offloading
from jaxops.training.programs import on_tables_in_place, settle
from tests.cuda.test_compiled import assert_assembles, collecting_ptx
from tests.helpers import MB, spec
from tests.training import test_offload as small

pytestmark = [
    pytest.mark.h100,
    pytest.mark.skipif(jax.__version_info__ < offload.OLDEST_JAX, reason="offload is refused"),
    pytest.mark.usefixtures("standard_promotion"),
]

ROWS, WORKS = 30_000_000, large_cases.offloaded_cases()
# These hand an array on, and touch none of its values.
PASSING = {"parameter", "tuple", "get-tuple-element", "while", "conditional", "opt-barrier"}


def compiled(case, folder=None):
    with collecting_ptx() as kernels:
        program = h100.compile_case(case)
    assert program.on_host - PASSING == {"custom-call"}
    assert program.largest_copy < ROWS // 3
    if folder:
        assert_assembles(kernels, folder)
    return program


def enlarged(name):
    """A case of the emulator's tests, on a table of about 1 GB."""
    loss, tx, shape, dtype, options = small.CASES[name]
    shape = {1: (ROWS,), 2: (ROWS, small.WIDTH), 3: (3, ROWS // 3, small.WIDTH)}[len(shape)]
    params = small.start() | {"table": spec(*shape, dtype=dtype)}
    trainer, _ = small.trainers(loss, tx, **options)
    given = cases.keys_of if "raw_ids" in options else jnp.asarray

    def init():
        return trainer.init(jax.tree.map(jnp.zeros_like, params))

    def step(run, ids):
        return trainer.step(run, ids=given(ids))

    return trainer, cases.Case(init, step, (16, 3), ROWS, offloaded=shape)


@pytest.mark.parametrize("name", WORKS)
def test_the_three_works_need_only_the_fetched_rows_on_the_device(name, tmp_path):
    step, work = compiled(WORKS[name].case, tmp_path), WORKS[name].work
    assert step.temporaries <= 4 * work.width * sum(work.sizes) + 100 * MB
    assert step.launches <= 30
    assert step.loops == 0


@pytest.mark.parametrize("name", [x for x in small.CASES if x != "no ids"])
def test_only_kernels_touch_an_offloaded_array(name, tmp_path):
    is_assembled = name in ("AdamW on bags", "float16 in a window")
    step = compiled(enlarged(name)[1], tmp_path if is_assembled else None)
    assert step.temporaries < 100 * MB


@pytest.mark.parametrize("name", ["a scan of steps", "evaluate", "unwrap", "new slots"])
def test_so_it_is_in_a_trainers_other_programs(name):
    trainer, case = enlarged("AdamW on bags")

    def new_slots(run, _):
        optimizer = trainer._optimizer(run._params)
        state = FlatTree("state", run._opt_state)
        slots = {x: state.leaves[state.paths.index(x)] for x in optimizer.offloaded_slots}
        fill = functools.partial(offloading._initialized, optimizer)
        filled = offload.in_place(fill, slots, run._params)
        return run._replace(_opt_state=state.unflatten(map(filled.get, state.paths, state.leaves)))

    programs = {
        "a scan of steps": lambda run, ids: jax.lax.scan(
            trainer.step, run, ids + ids[:4, :1, None]
        ),
        "evaluate": lambda run, ids: trainer.evaluate(run, small.bags, ids),
        "unwrap": lambda run, _: on_tables_in_place(settle)(run, dense=frozenset()),
        "new slots": new_slots,
    }
    assert compiled(dataclasses.replace(case, step=programs[name])).temporaries < 200 * MB


def test_the_measure_sees_any_other_operation():
    def step(table, ids):
        return table, table, ids + 1  # XLA has to copy it.

    case = cases.Case(lambda: jnp.zeros((ROWS, 8)), step, (4,), ROWS, offloaded=(ROWS, 8))
    assert h100.compile_case(case).on_host - PASSING - {"custom-call"}
