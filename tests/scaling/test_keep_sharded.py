"""With keep_sharded, a step on four devices equals one device, however its ids fall."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import PAD, RowSparse
from jaxops.engine.rule import Job
from jaxops.engine.update import update_table
from jaxops.rows.batch import Batch
from tests import reference
from tests.helpers import assert_close, listed, make_mesh, normal, run, sweep, train_step

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS, WIDTH, BATCH = 1024, 4, 128
PARAMS = {"table": normal(0, ROWS, WIDTH), "w": normal(1, WIDTH)}
RNG = np.random.default_rng(0)
BATCHES = {
    "spread": RNG.integers(ROWS, size=BATCH),
    "in_one_shard": 256 + RNG.permutation(256)[:BATCH],
    "all_equal": np.full(BATCH, 300),
    "padded": np.where(RNG.random(BATCH) < 0.5, PAD, RNG.integers(290, 310, BATCH)),
    "only_padding": np.full(BATCH, PAD),
    "the_same_on_each_device": np.tile(np.arange(280, 312), 4),
}
CLIPPED = jaxops.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)))


def accumulated(inner, capacity=2 * BATCH, **options):
    return jaxops.accumulate_gradients(inner, 2, tables="table", capacity=capacity, **options)


OPTIMIZERS = {
    "rmsprop": jaxops.rmsprop(0.1, momentum=0.9),
    "catch_up": jaxops.rmsprop(0.1, centered=True, catch_up=True),
    "rowwise": jaxops.rowwise_adagrad(0.1, weight_decay=0.1, max_norm=2.0),
    "clipped": CLIPPED,
    "lamb": jaxops.lazy(optax.lamb(0.1)),
    "accumulated": accumulated(CLIPPED, reduction="mean"),
    "flushed": accumulated(jaxops.rmsprop(0.1), BATCH, skip_nonfinite=True),
    "held_whole": accumulated(jaxops.rmsprop(0.1), 2 * BATCH + 1),
}


def look_up(table, ids):
    spec = jax.typeof(ids).sharding.spec
    return table.at[ids].get(
        out_sharding=spec if jax.sharding.get_abstract_mesh().explicit_axes else None
    )


def plain(params, ids):
    return jnp.sum(jnp.sin(look_up(params["table"], ids) * params["w"]))


def in_control_flow(params, ids):
    def term(k):
        return lax.cond(k > 0, lambda: jax.checkpoint(plain)(params, ids // (k + 1)), lambda: 0.0)

    return lax.map(term, jnp.arange(3)).sum()


LOSSES = {
    "bags": lambda p, i: jnp.sin(look_up(p["table"], i.reshape(-1, 4)).mean(1) * p["w"]).sum(),
    "embedding_bag": lambda p, i: jnp.sin(jaxops.embedding_bag(p["table"], i.reshape(-1, 4))).sum(),
    "several_lookups": lambda p, i: plain(p, i) + plain(p, i // 2) + plain(p, jnp.arange(3)),
    "split_on_axis_1": lambda p, i: plain(p, jnp.stack([i, i // 2])),
    "scaled": lambda p, i: plain(p | {"table": p["table"] * p["w"][None]}, i),
    "control_flow": in_control_flow,
}


def train(loss, tx, params, place=lambda x: x, **options):
    step = jax.jit(train_step(loss, tx, "table", **options))
    state, values = tx.init(params), []
    before = jax.tree.map(lambda x: x.sharding, (params, state))
    for ids in BATCHES.values():
        params, state, value = step(params, state, place(ids.astype(np.int32)))
        values.append(value)
    kept = jax.tree.map(
        lambda x, s: x.sharding.is_equivalent_to(s, x.ndim), (params, state), before
    )
    assert all(jax.tree.leaves(kept))
    return params, getattr(state, "inner_state", state), values


def assert_equals_one_device(loss, tx, mesh=((4,), ("x",)), axes="x", params=PARAMS):
    expected = train(loss, tx, params)
    with jax.set_mesh(make_mesh(*mesh)):
        params = jax.device_put(params, {"table": P(axes), "w": P()})
        actual = train(loss, tx, params, lambda x: jax.device_put(x, P(axes)), keep_sharded=True)
        grad_fn = jaxops.sparse_grad(loss, "table", keep_sharded=True)
        rows = jax.jit(grad_fn)(params, jax.device_put(BATCHES["spread"], P(axes)))["table"]
        assert rows.values.sharding.spec[0] == rows.indices.sharding.spec[0] == axes
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["rowwise"]))
def test_each_optimizer_equals_one_device(name):
    assert_equals_one_device(plain, OPTIMIZERS[name])


@pytest.mark.parametrize("name", sweep(LOSSES, always=["bags"]))
def test_each_lookup_equals_one_device(name):
    assert_equals_one_device(LOSSES[name], jaxops.rmsprop(0.1))


@pytest.mark.sweep
@pytest.mark.parametrize("axes", [("x", "y"), "y"])
def test_it_takes_several_mesh_axes_or_some_of_them(axes):
    assert_equals_one_device(plain, CLIPPED, ((2, 2), ("x", "y")), axes)


@pytest.mark.sweep
def test_stochastic_rounding_makes_the_same_choices():
    def loss(params, ids):
        return jnp.sum(look_up(params["table"], ids).astype(jnp.float32))

    params = PARAMS | {"table": PARAMS["table"].astype(jnp.bfloat16)}
    tx = jaxops.stochastic_rounding(jaxops.lazy(optax.sgd(2.0**-10)))
    assert_equals_one_device(loss, tx, params=params)


@jax.jit
def add_and_measure(table, ids, values):
    rows = RowSparse(ids, values, table.shape, row_axes=2)
    merged, _ = jaxops.lazy(optax.identity()).update(rows, optax.EmptyState())
    return table + rows, merged, jaxops.global_norm(rows)


@pytest.mark.parametrize("spec", sweep([P("x"), P(None, "x")], always=[P(None, "x")]))
@given(seed=st.integers(0, 99), low=st.integers(-3, 1000), span=st.sampled_from([1, 40, 2000]))
def test_no_id_is_dropped_or_counted_twice(spec, seed, low, span):
    ids = np.random.default_rng(seed).integers(low, low + span, 256, np.int32)
    values, expected = np.arange(256, dtype=np.float32), np.zeros(ROWS)
    is_row = (ids >= 0) & (ids < ROWS)
    sums = reference.row_sums(ids[is_row], values[is_row])
    expected[list(sums)] = list(sums.values())
    with jax.set_mesh(make_mesh((4,), ("x",))):
        args = jax.device_put((np.zeros((4, 256), np.float32), ids, values), (spec, P("x"), P("x")))
        table, merged, norm = add_and_measure(*args)
    assert_close([np.ravel(table), norm], [expected, np.linalg.norm(expected)])
    assert sorted(i for i in merged.indices.tolist() if i != PAD) == sorted(sums)
    assert_close(np.ravel(merged.to_dense()), expected)


@pytest.mark.sweep
def test_a_step_has_a_derivative():
    def after_a_step(params, ids, **options):
        tx = jaxops.rmsprop(0.1, momentum=0.9)
        params, _, _ = train_step(plain, tx, "table", **options)(params, tx.init(params), ids)
        return jnp.sum(params["table"] ** 2)

    expected = jax.jit(jax.grad(after_a_step))(PARAMS, BATCHES["padded"])
    with jax.set_mesh(make_mesh((4,), ("x",))):
        args = jax.device_put((PARAMS, BATCHES["padded"]), ({"table": P("x"), "w": P()}, P("x")))
        actual = jax.jit(jax.grad(lambda *args: after_a_step(*args, keep_sharded=True)))(*args)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [(AxisType.Auto, P("x")), (AxisType.Explicit, P(None, "x")), (AxisType.Explicit, P())],
)
@pytest.mark.sweep
def test_any_other_layout_gets_the_default_path(axis_type, spec):
    grad_fn = jax.jit(jaxops.sparse_grad(plain, "table", keep_sharded=True))
    expected = jax.grad(plain)(PARAMS, BATCHES["spread"])
    with jax.set_mesh(make_mesh((4,), ("x",), (axis_type,))):
        layout = {"table": spec, "w": P()}, P("x")
        grads = grad_fn(*jax.device_put((PARAMS, BATCHES["spread"]), layout))
        assert_close(grads, expected, atol=1e-5)
    assert listed(grads["table"]) == set(BATCHES["spread"])


def test_an_optimizer_that_cannot_take_split_rows_gets_them_all_with_a_warning():
    tx = jaxops.lazy(optax.stateless_with_tree_map(lambda g, _: g / jnp.vdot(g, g)))
    ids, values = jnp.arange(8) % 3, normal(2, 8, WIDTH)
    expected, _ = run(tx, PARAMS["table"], [RowSparse(ids, values, (ROWS, WIDTH))])
    with jax.set_mesh(make_mesh((4,), ("x",))):
        table, *parts = jax.device_put((PARAMS["table"], ids, values), P("x"))
        with pytest.warns(UserWarning, match="cannot run on sharded rows"):
            assert_close(run(tx, table, [RowSparse(*parts, table.shape)])[0], expected)


def test_any_other_error_of_a_rule_is_not_taken_for_one_of_sharding():
    rule = mock.Mock(side_effect=KeyError("a bug"))
    with jax.set_mesh(make_mesh((4,), ("x",))):
        table, ids = jax.device_put((PARAMS["table"], jnp.arange(ROWS)), P("x"))
        with pytest.raises(KeyError, match="a bug"):
            update_table(rule, Job(Batch(ids, table), (ROWS,), {"table": table}))
    assert rule.call_count == 1


def test_an_empty_batch_changes_nothing():
    def step(params, ids):
        grads = jaxops.sparse_grad(plain, "table", keep_sharded=True)(params, ids)
        return run(jaxops.rmsprop(0.1), params, [grads])[0], jaxops.global_norm(grads)

    with jax.set_mesh(make_mesh((4,), ("x",))):
        layout = {"table": P("x"), "w": P()}, P("x")
        assert_close(jax.jit(step)(*jax.device_put((PARAMS, jnp.arange(0)), layout)), (PARAMS, 0))
