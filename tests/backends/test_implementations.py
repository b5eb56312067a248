"""An operation runs its latest implementation that suits the platform, types and program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops.backends.cuda import readiness
from jaxops.engine.fused_apply import in_one_visit, run_and_apply
from jaxops.engine.run_rows import run_on_rows
from jaxops.lowering.operation import ACCELERATORS, Implementation, Needs, Operation
from tests.helpers import IS_EMULATING, make_mesh, spec

pytestmark = pytest.mark.skipif(IS_EMULATING, reason="the emulator takes the CPU for a GPU")


def times(factor):
    return lambda x: factor * x


@pytest.fixture(scope="module")
def marked():
    """An operation whose implementations differ, so that its result shows which one ran."""
    operation = Operation("marked", reference=times(11), result_types=lambda x: x)
    operation.add(Implementation(ACCELERATORS, times(22)))
    operation.add(Implementation("cpu", times(33), needs=Needs.WHOLE_ARRAYS))
    operation.add(Implementation("cuda", times(44), lambda x: x.size > 4, Needs.THIS_PROCESS))
    return lambda x: operation(x)


def factors_in(text):
    return [x for x in (11, 22, 33, 44) if f"dense<{x / 10:f}e+01>" in text]


def lowered_for(platform, fun, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("platform", "size", "factor"),
    [("cpu", 8, 33), ("cuda", 8, 44), ("cuda", 4, 22), ("tpu", 8, 22)],
)
def test_the_platform_and_the_types_choose(marked, platform, size, factor):
    assert factors_in(lowered_for(platform, marked, spec(size))) == [factor]


@pytest.mark.parametrize(("platform", "factor"), [("cpu", 33), ("cuda", 22)])
def test_an_export_gets_no_kernel(marked, platform, factor):
    exported = jax.export.export(jax.jit(marked), platforms=[platform])(spec(8))
    assert factors_in(exported.mlir_module()) == [factor]


@pytest.mark.parametrize(("platform", "factor"), [("cpu", 11), ("cuda", 22)])
def test_a_derivative_and_a_map_get_one_that_needs_nothing(marked, platform, factor):
    for fun in (jax.grad(lambda x: marked(x).sum()), jax.vmap(marked)):
        assert factors_in(lowered_for(platform, fun, spec(8, 8))) == [factor]


def test_so_does_an_array_that_is_split_over_devices(marked):
    with jax.set_mesh(make_mesh((4,), ("x",))):
        result = jax.jit(marked)(jax.device_put(np.ones(8, np.float32), P("x")))
    assert result.tolist() == [11 if jax.default_backend() == "cpu" else 22] * 8


@pytest.mark.parametrize("reads_update", [False, True])
def test_a_new_back_end_is_told_to_share_the_visit_and_whether_order_shows(
    reads_update, monkeypatch
):
    calls, tx = [], jaxops.lazy(optax.sgd(0.1, momentum=0.9))

    def kernel(work):
        calls.append((len(work.program.stores), work.program.update is not None, work.keeps_order))
        return run_on_rows.reference(work)

    def step(table, state, ids):
        grad = jaxops.RowSparse(ids, jnp.ones((5, 4)), table.shape)
        update, state = tx.update(grad, state, table)
        return table + update, state, update.values if reads_update else None

    monkeypatch.setattr(run_and_apply, "implementations", list(run_and_apply.implementations))
    monkeypatch.setattr(readiness, "IS_WANTED", False)
    run = functools.partial(in_one_visit, lambda works: list(map(kernel, works)))
    run_and_apply.add(Implementation("cuda", run, needs=Needs.THIS_PROCESS))
    lowered_for("cuda", step, spec(9, 4), jax.eval_shape(tx.init, spec(9, 4)), spec(5, dtype="i4"))
    assert calls == [(2, reads_update, reads_update)]  # It stores the momentum and the table.
