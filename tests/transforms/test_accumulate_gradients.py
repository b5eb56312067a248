import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import jaxops
from jaxops import RowSparse, accumulate_gradients
from tests.helpers import MB, assert_close, normal, run, spec, sweep, temporary_bytes, train_step

pytestmark = pytest.mark.usefixtures("standard_promotion")


def mean_loss(params, batch):
    ids, mask = batch
    return jnp.sum(mask * jnp.sin(params["table"][ids] @ params["w"])) / jnp.sum(mask)


@pytest.mark.parametrize("loop", sweep(["python", "scan"], always=["scan"]))
@pytest.mark.parametrize("tables", sweep([None, "table"], always=["table"]))
def test_uneven_micro_batches_equal_one_large_batch(tables, loop):
    params = {"table": normal(0, 20, 3), "w": normal(1, 3)}
    ids = np.random.default_rng(0).integers(20, size=(8, 5))
    mask = np.arange(5) < np.array([5, 1, 0, 3, 2, 4, 4, 1])[:, None]
    grad_fn = jaxops.sparse_grad(mean_loss, tables) if tables else jax.grad(mean_loss)
    inner = jaxops.rmsprop(optax.linear_schedule(0.1, 0.01, 2), momentum=0.9)
    tx = accumulate_gradients(inner, 4, tables=tables, capacity=tables and 20)

    def step(tx, carry, batch):
        params, state = carry
        updates, state = tx.update(grad_fn(params, batch), state, params, weight=batch[1].sum())
        return optax.apply_updates(params, updates), state

    small, large = (params, tx.init(params)), (params, inner.init(params))
    if loop == "scan":
        small, _ = jax.lax.scan(lambda c, batch: (step(tx, c, batch), None), small, (ids, mask))
    else:
        for batch in zip(ids, mask, strict=True):
            small = step(tx, small, batch)
    # A micro-batch with no examples has weight 0, and so lists no rows.
    for window in ([0, 1, 3], [4, 5, 6, 7]):
        large = step(inner, large, (ids[window].ravel(), mask[window].ravel()))
    assert_close((small[0], small[1].inner_state), large)


def test_a_non_finite_gradient_is_skipped_and_counted():
    tx = accumulate_gradients(optax.sgd(1.0), 2, skip_nonfinite=True)
    params, state = run(tx, 1.0, [1.0, np.nan, 3.0])
    assert (params, state.accumulator.refused.non_finite) == (-1, 1)


def test_a_nan_does_not_outlive_its_window():
    tx = accumulate_gradients(optax.chain(optax.zero_nans(), optax.sgd(1.0)), 2)
    assert run(tx, 1.0, [np.nan, 1.0, 1.0, 1.0])[0] == 0


def test_a_flush_uses_what_is_held_and_does_nothing_when_empty():
    tx = accumulate_gradients(optax.sgd(1.0), 4)
    update, state = tx.update(4.0, run(tx, 1.0, [2.0])[1], flush=True)
    assert (update, state.updated, state.accumulator.global_step) == (-3, True, 1)
    update, state = tx.update(9.0, state, local_step=0, flush=True)
    assert (update, state.updated, state.accumulator.global_step) == (0, False, 1)


@pytest.mark.parametrize(("max_staleness", "accepted"), [(0, 1), (2, 3)])
def test_a_lagging_worker_is_dropped_after_max_staleness_updates(max_staleness, accepted):
    tx = accumulate_gradients(optax.sgd(1.0), 1, max_staleness=max_staleness)
    params, state = run(tx, 0.0, [1.0] * 5, local_step=0)
    assert (params, state.accumulator.refused.stale) == (-accepted, 5 - accepted)


def test_num_required_can_follow_a_schedule():
    tx = accumulate_gradients(optax.sgd(1.0), lambda step: step + 1, reduction="sum")
    params, state = run(tx, 0.0, [1.0] * 8)
    assert (params, state.accumulator.global_step, state.accumulator.num_accumulated) == (-6, 3, 2)


def test_other_extra_arguments_reach_the_inner_optimizer():
    def update(updates, state, params, *, factor, sign):
        return updates * factor * {"minus": -1}[sign], state

    tx = accumulate_gradients(optax.GradientTransformationExtraArgs(lambda _: (), update), 1)
    assert run(tx, 0.0, [2.0], factor=3.0, sign="minus")[0] == -6


def test_state_dtypes_survive_float32_gradients_for_bfloat16_params():
    params = jnp.ones(2, jnp.bfloat16)
    tx = accumulate_gradients(optax.adam(0.1), 2)
    state, updates = jax.lax.scan(
        lambda s, g: tx.update(g, s)[::-1], tx.init(params), jnp.ones((4, 2))
    )
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(params))
    assert updates.dtype == jnp.float32
    assert_close(updates[:, 0], np.array([0, -0.1, 0, -0.1]), rtol=2**-6)


@pytest.mark.parametrize(("tables", "capacity", "dtype"), [(None, None, "f2"), (True, 2, "f4")])
def test_tree_map_params_reaches_dense_sums_but_not_held_rows(tables, capacity, dtype):
    tx = accumulate_gradients(optax.sgd(0.1), 2, tables=tables, capacity=capacity)
    sums = optax.tree_map_params(
        tx, lambda x: x.astype("f2"), tx.init(jnp.ones(3))
    ).accumulator.sums
    assert (sums.values if tables else sums).dtype == dtype


def test_an_overflow_raises_eagerly_and_is_counted_under_jit():
    tx = accumulate_gradients(jaxops.rmsprop(0.1), 1, tables=True, capacity=1, on_overflow="refuse")
    args = RowSparse([0, 1], [1.0, 1.0], (3,)), tx.init(jnp.ones(3))
    with pytest.raises(ValueError, match="raise capacity"):
        tx.update(*args)
    assert "raise capacity" in checkify.checkify(jax.jit(tx.update))(*args)[0].get()
    updates, state = jax.jit(tx.update)(*args)
    assert (updates.indices.tolist(), state.accumulator.refused.overflow) == ([jaxops.PAD], 1)


def test_mistakes_are_named():
    rows, params = RowSparse([0], [1.0], (3,)), jnp.ones(3)
    with pytest.raises(TypeError, match="name it in tables"):
        run(accumulate_gradients(jaxops.rmsprop(0.1), 2), params, [rows])
    with pytest.raises(TypeError, match=r"inside jaxops\.lazy"):
        run(accumulate_gradients(optax.sgd(0.1), 2, tables=True, capacity=2), params, [rows])
    with pytest.raises(TypeError, match="flush must be a bool"):
        run(accumulate_gradients(optax.sgd(0.1), 2), params, [params], flush=2.0)
    with pytest.raises(ValueError, match="num_required must be in"):
        accumulate_gradients(optax.sgd(0.1), 0)
    with pytest.raises(TypeError, match="inner must be an optax transformation"):
        accumulate_gradients(optax.sgd, 2)


@pytest.mark.memory
@pytest.mark.parametrize(
    "inner",
    [jaxops.rmsprop(0.1, momentum=0.9, centered=True), jaxops.lazy(optax.adamw(0.1))],
    ids=["rmsprop", "lazy"],
)
@pytest.mark.parametrize("ids", sweep([256, 2048], always=[2048]))
@pytest.mark.parametrize("in_scan", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_the_donated_step_copies_no_table_on_either_branch(inner, ids, in_scan):
    params = {"table": spec(10**6, 64), "w": spec(64)}
    tx = accumulate_gradients(inner, 4, tables="table", capacity=4 * ids)
    step = train_step(mean_loss, tx, "table")

    def steps(carry, batches):
        if in_scan:
            return jax.lax.scan(lambda c, batch: (step(*c, batch)[:2], None), carry, batches)[0]
        return step(*carry, (batches[0][0], batches[1][0]))[:2]

    args = (params, jax.eval_shape(tx.init, params)), (spec(3, ids, dtype="i4"), spec(3, ids))
    assert temporary_bytes(steps, *args, donate=0) < 4 * MB * ids / 256
