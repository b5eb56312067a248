"""The training step on four devices."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import (
    all_pairs,
    assert_close,
    compiled,
    is_sparse,
    make_mesh,
    normal,
    sweep,
    train_step,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS, WIDTH, BATCH = 40_000, 8, 16
SHARD_VALUES = ROWS * WIDTH // 4
PARAMS = {"table": normal(0, ROWS, WIDTH), "w": normal(1, WIDTH)}
BATCHES = np.random.default_rng(0).choice([0, 7, 9_999, 10_000, 25_000, ROWS - 1], (4, BATCH))
LAZY = jaxops.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)))
OPTIMIZERS = {
    "rmsprop": jaxops.rmsprop(0.1, momentum=0.9),
    "catch_up": jaxops.rmsprop(0.1, centered=True, catch_up=True),
    "lazy": LAZY,
    "accumulate": jaxops.accumulate_gradients(LAZY, 2, tables="table", capacity=2 * BATCH),
}


def loss_fn(params, ids, out_sharding=None):
    rows = params["table"].at[ids].get(out_sharding=out_sharding)
    return jnp.sum(jnp.sin(rows * params["w"]))


def train(step, params, state, place=lambda ids: ids):
    for ids in BATCHES:
        params, state, loss = step(params, state, place(ids))
    return params, state, loss


@functools.cache
def on_one_device(name):
    tx = OPTIMIZERS[name]
    return tx, train(jax.jit(train_step(loss_fn, tx, "table")), PARAMS, tx.init(PARAMS))


@pytest.fixture(params=sweep(OPTIMIZERS, always=["lazy"]))
def case(request, standard_promotion):
    return on_one_device(request.param)


def assert_moves_only_batch_sized_data(lowered):
    program = compiled(lowered)
    collectives = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)"
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(re.findall(collectives, program.as_text())))
    assert 0 < max(math.prod(map(int, s.split(","))) for s in shapes) <= 4 * BATCH * WIDTH
    assert program.memory_analysis().temp_size_in_bytes < 4 * SHARD_VALUES / 10


# The shape of the mesh, and how the table is split over it.
LAYOUTS = {
    "rows": ((4, 1), P("x")),
    "columns": ((4, 1), P(None, "x")),
    "both": ((2, 2), P("y", "x")),
}
SETUPS = [", ".join(x) for x in all_pairs(OPTIMIZERS, LAYOUTS, ["Explicit", "Auto"])]


@pytest.mark.memory
@pytest.mark.parametrize("setup", sweep(SETUPS, always=[x for x in SETUPS if "lazy, rows" in x]))
def test_a_sharded_step_equals_one_device(setup):
    name, layout, kind = setup.split(", ")
    (tx, expected), (shape, table_spec) = on_one_device(name), LAYOUTS[layout]
    axis_type = AxisType[kind]
    mesh = make_mesh(shape, ("x", "y"), (axis_type,) * 2)
    rows_spec = P("x") if axis_type == AxisType.Explicit else None
    step = train_step(lambda p, ids: loss_fn(p, ids, rows_spec), tx, "table")
    with jax.set_mesh(mesh):
        params = jax.device_put(jax.device_get(PARAMS), {"table": table_spec, "w": P()})
        state = tx.init(params)
        before = jax.tree.map(lambda x: x.sharding, (params, state))
        for x in jax.tree.leaves(state):
            assert len(x.shape) < 2 or x.shape[0] != ROWS or x.sharding == params["table"].sharding

        def place(ids):
            return jax.device_put(ids, P("x"))

        step = jax.jit(step, donate_argnums=(0, 1))
        assert_moves_only_batch_sized_data(step.lower(params, state, place(BATCHES[0])))
        result = train(step, params, state, place)
    assert_close(result, expected, atol=1e-5)
    kept = jax.tree.map(lambda x, s: x.sharding.is_equivalent_to(s, x.ndim), result[:2], before)
    changed = [jax.tree_util.keystr(path) for path, ok in jax.tree.leaves_with_path(kept) if not ok]
    if axis_type == AxisType.Auto and len(table_spec) == 2:
        # The compiler splits w like the columns that it multiplies, as it does under jax.grad.
        changed = [path for path in changed if not path.endswith("['w']")]
    assert changed == []


@pytest.mark.sweep
def test_sharded_arrays_need_no_mesh_context(case):
    tx, expected = case
    mesh = make_mesh((4,), ("x",), (AxisType.Auto,))
    params = jax.device_put(
        PARAMS, {"table": NamedSharding(mesh, P("x")), "w": NamedSharding(mesh, P())}
    )
    step = jax.jit(train_step(loss_fn, tx, "table"))
    result = train(
        step, params, tx.init(params), lambda x: jax.device_put(x, params["table"].sharding)
    )
    assert_close(result, expected, atol=1e-5)
    assert result[0]["table"].sharding.is_equivalent_to(params["table"].sharding, 2)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("dtype", sweep(["float32", "bfloat16"], always=["float32"]))
@pytest.mark.sweep
def test_ops_and_sums_take_sharded_tables(axis_type, dtype):
    def work(var, grad, ids):
        new = jaxops.sparse_apply_rms_prop(var, var * var, var, 0.1, 0.9, 0.5, 1e-3, grad, ids).var
        rows = jaxops.RowSparse(ids, grad, var.shape)
        return jaxops.accumulate_n([new, rows, rows.coalesce()])

    args = PARAMS["table"].astype(dtype), normal(2, BATCH, WIDTH).astype(dtype), BATCHES[0]
    expected = jax.jit(work)(*args)
    with jax.set_mesh(make_mesh((4,), ("x",), (axis_type,))):
        result = jax.jit(work)(*jax.device_put(args, P("x")))
    assert result.sharding.spec[0] == "x"
    assert_close(result, expected)


def test_lookups_in_control_flow_on_an_explicit_mesh():
    def loss(params, ids, spec=None):
        def body(total, k):
            term = jax.lax.cond(k > 0, lambda: loss_fn(params, ids - k, spec), lambda: 0.0)
            return total + term, None

        return jax.lax.scan(body, 0.0, jnp.arange(3))[0]

    expected = jax.grad(loss)(PARAMS, BATCHES[0])
    with jax.set_mesh(make_mesh((4,), ("x",))):
        params = jax.device_put(PARAMS, {"table": P(None, "x"), "w": P()})
        grad_fn = jax.jit(jaxops.sparse_grad(lambda p, i: loss(p, i, P("x")), "table"))
        grads = grad_fn(params, jax.device_put(BATCHES[0], P("x")))
        assert_close(grads, expected, atol=1e-5)


@pytest.mark.memory
@pytest.mark.parametrize(
    "style", sweep(["summed_by_grad", "varying", "unchecked"], always=["summed_by_grad"])
)
def test_data_parallel_steps_inside_shard_map_equal_one_device(case, style):
    tx, expected = case

    def step(params, state, ids):
        local = jax.lax.pcast(params, "x", to="varying") if style == "varying" else params
        loss, grads = jaxops.value_and_sparse_grad(loss_fn, "table")(local, ids)
        grads = grads if style == "summed_by_grad" else jaxops.psum(grads, "x")
        assert is_sparse(grads["table"])
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, jaxops.psum(loss, "x")

    mesh = make_mesh((4,), ("x",), (AxisType.Auto,))
    specs = {"in_specs": (P(), P(), P("x")), "out_specs": P(), "check_vma": style != "unchecked"}
    step = jax.jit(jax.shard_map(step, mesh=mesh, **specs), donate_argnums=(0, 1))
    start = jax.device_put(jax.device_get((PARAMS, tx.init(PARAMS))), NamedSharding(mesh, P()))
    assert_moves_only_batch_sized_data(step.lower(*start, BATCHES[0]))
    assert_close(train(step, *start), expected, atol=1e-5)


@pytest.mark.sweep
def test_per_device_work_inside_shard_map_stays_per_device():
    tx = jaxops.accumulate_gradients(LAZY, 1, tables="table", capacity=BATCH)

    def local(params, ids):
        def loss(params):
            return jaxops.accumulate_map(lambda i: loss_fn(params, i), ids.reshape(2, -1))

        grads = jaxops.sparse_grad(loss, "table")(params)
        return tx.update(grads, tx.init(params), params)[0]["table"]

    def mapped(params, ids):
        return local(jax.lax.pcast(params, "x", to="varying"), ids)

    mesh = make_mesh((4,), ("x",), (AxisType.Auto,))
    mapped = jax.shard_map(mapped, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    expected = jaxops.accumulate_n([jax.jit(local)(PARAMS, ids) for ids in np.split(BATCHES[0], 4)])
    assert_close(jax.device_get(jax.jit(mapped)(PARAMS, BATCHES[0])), expected)


def test_psum_takes_several_axes_and_values_that_are_equal_everywhere():
    def total(ids):
        return jaxops.psum(
            [jaxops.RowSparse(ids, [1.0], (3,)), jnp.ones((), "bfloat16")], ("a", "b")
        )

    mesh = make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    total = jax.jit(jax.shard_map(total, mesh=mesh, in_specs=P(("a", "b")), out_specs=P()))
    assert_close(total(jnp.array([2, 0, 2, 1])), [np.array([1, 1, 2]), 4])
