"""JAX's transformations see through a kernel to its reference."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests import reference
from tests.back_ends import kernels_in, needs_kernels
from tests.helpers import KERNELS_RUN, assert_close, make_mesh, normal, spec

pytestmark = pytest.mark.usefixtures("standard_promotion")

HYPER = 0.1, 0.9, 0.5, 1e-3
IDS = np.array([5, 1, 5, jaxops.PAD], np.int32)


def op(var, grad, ids=IDS):
    return jaxops.sparse_apply_rms_prop(var, var**2, var, *HYPER, grad, ids).var


def expected(var, grad, ids=IDS):
    state = {"var": var, "ms": var**2, "mom": var}
    return reference.sparse_rms_prop(state, *HYPER, grad, ids)["var"]


@pytest.fixture
def args():
    return normal(0, 8, 4), normal(1, 4, 4)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
def test_vmap_over_any_argument(axes):
    stacks = normal(0, 2, 8, 4), normal(1, 2, 4, 4), np.stack([IDS, IDS[::-1]])
    mapped = [x[0] if axis is None else x for x, axis in zip(stacks, axes, strict=True)]
    for i, result in enumerate(jax.jit(jax.vmap(op, axes))(*mapped)):
        own = (x[0 if axis is None else i] for x, axis in zip(stacks, axes, strict=True))
        assert_close(result, expected(*own))


def test_both_modes_of_differentiation_agree_with_differences(args):
    step = normal(2, 8, 4), normal(3, 4, 4)
    ahead, behind = (
        expected(
            *(reference.f64(x) + h * reference.f64(d) for x, d in zip(args, step, strict=True))
        )
        for h in (1e-6, -1e-6)
    )
    slope = (ahead - behind) / 2e-6
    assert_close(jax.jvp(op, args, step)[1], slope, rtol=1e-4, atol=1e-5)
    grads = jax.grad(lambda *args: op(*args).sum(), (0, 1))(*args)
    assert_close(sum(map(jnp.vdot, grads, step)), slope.sum(), rtol=1e-4)


def test_adding_rows_is_linear(args):
    def add(table, values):
        return table + jaxops.RowSparse(IDS, values, table.shape)

    table = args[0]
    rows = jnp.concatenate([table[IDS[:3]], jnp.zeros((1, 4))])
    assert_close(jax.linear_transpose(add, *args)(table), (table, rows))


def test_an_exported_program_needs_no_kernel(args):
    exported = jax.export.export(jax.jit(op))(*args)
    assert "jaxops_" not in "".join(
        line for line in exported.mlir_module().splitlines() if "custom_call" in line
    )
    assert_close(exported.call(*args), expected(*args))


def test_the_dense_op_exports_with_a_symbolic_shape():
    def dense(var, grad):
        return jaxops.apply_rms_prop(var, var**2, var, *HYPER, grad).var

    shape = jax.export.symbolic_shape("rows, 4")
    exported = jax.export.export(jax.jit(dense))(spec(*shape), spec(*shape))
    var, grad = normal(0, 4, 4), normal(1, 4, 4)
    assert_close(exported.call(var, grad), expected(var, grad, np.arange(4)))


def test_in_shardings_alone_gather_no_table(args):
    mesh = make_mesh((4,), ("rows",), (AxisType.Auto,))
    shardings = NamedSharding(mesh, P("rows")), NamedSharding(mesh, P())
    sharded = jax.jit(op, in_shardings=shardings)
    compiled = sharded.lower(spec(4000, 4), args[1]).compile()
    assert not kernels_in(compiled)
    assert "f32[4000,4]" not in compiled.as_text().partition("\n")[2]
    assert_close(sharded(*args), expected(*args))


@needs_kernels
def test_each_device_of_a_shard_map_runs_the_kernel():
    mesh = make_mesh((4,), ("x",), (AxisType.Auto,))
    each = jax.jit(jax.shard_map(op, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x")))
    var, grad = normal(0, 32, 4), normal(1, 4, 4)
    assert "update_rows" in kernels_in(each.lower(var, grad))
    assert_close(each(var, grad), np.concatenate([expected(x, grad) for x in np.split(var, 4)]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_of_one_device(args, kind):
    with jax.set_mesh(make_mesh((1,), ("x",), (kind,))):
        var, grad = jax.device_put(args, (P("x"), P()))
        assert ("update_rows" in kernels_in(jax.jit(op).lower(var, grad))) == KERNELS_RUN
        assert_close(jax.jit(op)(var, grad), expected(*args))


def test_debugging_modes(args):
    with jax.disable_jit():
        assert_close(op(*args), expected(*args))
    error, result = jax.jit(checkify.checkify(op))(*args)
    error.throw()
    assert_close(result, expected(*args))


@pytest.mark.parametrize("donate", [(), 0])
def test_a_table_may_be_its_own_gradient(donate):
    def step(table):
        ids = np.arange(len(table))[::-1]
        new = jaxops.sparse_apply_rms_prop(table, table, table, *HYPER, table, ids)
        return table + jaxops.RowSparse(ids, table, table.shape), new.var

    table = np.abs(normal(0, 3000, 64))
    state = dict.fromkeys(["var", "ms", "mom"], table)
    var = reference.sparse_rms_prop(state, *HYPER, table, np.arange(3000)[::-1])["var"]
    assert_close(jax.jit(step, donate_argnums=donate)(jnp.array(table)), (table + table[::-1], var))


def test_lazy_runs_an_optimizer_that_is_written_with_the_dense_op(args):
    def update(grad, state, var):
        new = jaxops.apply_rms_prop(var, *state, *HYPER, grad)
        return new.var - var, (new.ms, new.mom)

    var, grad = args
    tx = jaxops.lazy(optax.GradientTransformation(lambda x: (x**2, x), update))
    updates, _ = tx.update(jaxops.RowSparse(IDS, grad, var.shape), tx.init(var), var)
    assert_close(var + updates, expected(var, grad))


def test_a_slot_that_no_mapped_argument_reaches_is_not_broadcast():
    def new_ms(var):
        ones = jnp.ones(9)
        return jaxops.sparse_apply_rms_prop(var, ones, ones, *HYPER, ones[:2], [1, 4]).ms

    assert_close(jax.vmap(new_ms, out_axes=None)(jnp.ones((3, 9))), new_ms(jnp.ones(9)))
