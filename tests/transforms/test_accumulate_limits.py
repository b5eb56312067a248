"""What `accumulate_gradients` does when rows or numbers do not fit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax.experimental import checkify

import jaxops
from jaxops import PAD, AccumulatorStatus, RowSparse, accumulate_gradients
from tests.helpers import (
    MB,
    assert_close,
    assert_identical,
    listed,
    rounded_for,
    run,
    spec,
    step_temporary_bytes,
    sweep,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

SGD = jaxops.lazy(optax.sgd(1.0))


def summing(num_required, capacity, **options):
    return accumulate_gradients(
        SGD, num_required, tables=True, capacity=capacity, reduction="sum", **options
    )


def ones_at(ids, num_rows=8):
    return RowSparse(ids, jnp.ones(len(ids)), (num_rows,))


def test_by_default_every_gradient_is_applied():
    tx, table = summing(4, 250), jnp.zeros(100_000)
    batches = np.random.default_rng(0).integers(len(table), size=(1000, 64))

    def step(carry, item):
        updates, state = tx.update(ones_at(item[0], len(table)), carry[1], flush=item[1])
        return (carry[0] + updates, state), None

    items = np.concatenate([batches, np.full((1, 64), PAD)]), np.arange(1001) == 1000
    (table, state), _ = jax.lax.scan(step, (table, tx.init(table)), items)
    np.testing.assert_array_equal(-table, np.bincount(batches.ravel(), minlength=len(table)))
    assert not any(state.accumulator.refused)
    assert state.accumulator.global_step > 300


FLUSHING = summing(3, 4)
flushing_update = jax.jit(FLUSHING.update)


# Three of the shortest batches always fit, but one may come when a longer one is held.
BATCHES = st.sampled_from([1, 4]).flatmap(
    lambda n: st.lists(st.sampled_from([*range(6), PAD]), min_size=n, max_size=n)
)


@given(st.lists(st.tuples(BATCHES, st.integers(0, 1))))
@example([([0, 1, 2, 3], 0), ([4], 0), ([4], 0), ([0], 0)])
def test_windows_close_as_a_plain_model_says(submissions):
    state, window, step, stale = FLUSHING.init(jnp.zeros(8)), [], 0, 0
    for ids, lag in submissions:
        updates, state = flushing_update(ones_at(ids), state, local_step=step - lag)
        rows, closed = [i for i in ids if i != PAD], None
        if lag:
            stale += 1
        elif len(set(rows).union(*window)) > 4:
            closed, window = window, [rows]
        elif len(window := [*window, rows]) == 3:
            closed, window = window, []
        step += closed is not None
        assert_close(updates, -np.bincount([i for x in closed or [] for i in x], minlength=8))
        held = state.accumulator
        assert (state.updated, held.global_step) == (closed is not None, step)
        assert (held.num_accumulated, held.sums.size) == (len(window), len(set().union(*window)))
        assert (held.refused.stale, held.refused.overflow) == (stale, 0)


@pytest.mark.parametrize("reduction", ["mean", "batch_mean"])
def test_the_gradient_that_overflows_opens_the_next_window_whole(reduction):
    tx = accumulate_gradients(SGD, 3, tables="t", capacity=3, reduction=reduction)
    update, params = jax.jit(tx.update), {"t": jnp.zeros(8), "w": 0.0}
    first, second = (
        {"t": ones_at(ids), "w": jnp.float32(ids[0])} for ids in ([1, 2, 1], [7, 3, 7])
    )
    _, state = update(second, update(first, tx.init(params), weight=2)[1], weight=5)
    alone = update(second, tx.init(params), weight=5)[1].accumulator
    assert_identical(state.accumulator, alone._replace(global_step=jnp.int32(1)))


@pytest.mark.parametrize("reduction", sweep(["batch_mean", "mean", "sum"], always=["mean"]))
def test_a_gradient_that_is_flushed_joins_its_window_even_if_it_does_not_fit(reduction):
    def make(capacity):
        tx = accumulate_gradients(SGD, 9, tables="t", capacity=capacity, reduction=reduction)
        return jax.jit(tx.update), tx.init({"t": jnp.zeros(8), "w": 0.0})

    tight, roomy = make(4), make(8)
    ids = st.lists(st.sampled_from([*range(8), PAD]), min_size=4, max_size=4)

    @given(ids, ids, st.sampled_from([0.0, 1.0, 3.0]))
    @example([0, 1, 2, 2], [2, 5, 6, 7], 3.0)
    def check(first, last, weight):
        results = []
        for update, state in (tight, roomy):
            _, state = update({"t": ones_at(first), "w": 1.0}, state, weight=2.0, flush=False)
            last_gradient = {"t": 3 * ones_at(last), "w": 5.0}
            updates, state = update(last_gradient, state, weight=weight, flush=True)
            held = state.accumulator
            assert (held.num_accumulated, held.sums["t"].size, held.global_step) == (0, 0, 1)
            assert not any(held.refused)
            again = update({"t": ones_at(first), "w": 1.0}, state, weight=1.0, flush=True)[0]
            results.append((updates, again))
        assert_close(*results)

    check()


def test_only_a_gradient_that_cannot_fit_alone_is_an_error():
    _, state = FLUSHING.update(ones_at([0, 1, 7]), FLUSHING.init(jnp.zeros(8)))
    error, _ = checkify.checkify(flushing_update)(ones_at([2, 3]), state)
    assert error.get() is None
    updates, state = FLUSHING.update(ones_at([2, 3]), state)
    assert (listed(updates), state.accumulator.status) == ({0, 1, 7}, AccumulatorStatus.ACCEPTED)
    with pytest.raises(ValueError, match="raise capacity"):
        FLUSHING.update(ones_at([3, 4, 5, 6, 7]), state)


def test_a_step_whose_gradient_might_not_fit_alone_is_refused_with_remedies_that_work():
    def trace(tx, length):
        state, ids = tx.init(jnp.zeros(8)), spec(length, dtype="int32")
        return jax.eval_shape(lambda ids: tx.update(ones_at(ids), state), ids)

    def ones_at(ids):
        return RowSparse(ids, jnp.ones(ids.shape), (8,))

    with pytest.raises(ValueError, match=r'20 ids.*capacity of 3.*raise it to 8.*"refuse"'):
        trace(summing(2, 3), 20)
    trace(summing(2, 8), 20)
    trace(summing(2, 3, on_overflow="refuse"), 20)
    with pytest.raises(ValueError, match="constrain n <= 3"):
        trace(summing(2, 3), *jax.export.symbolic_shape("n"))
    trace(summing(2, 3), *jax.export.symbolic_shape("n", constraints=["n <= 3"]))
    with pytest.raises(ValueError, match='on_overflow must be "flush" or "refuse"'):
        summing(2, 3, on_overflow=None)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_flushing_costs_no_loop(platform):
    def loops(tx):
        export = jax.export.export(jax.jit(tx.update), platforms=[platform])
        return export(ones_at([0, 1]), tx.init(jnp.zeros(8))).mlir_module().count("stablehlo.while")

    assert loops(summing(2, 4)) == loops(summing(2, 4, on_overflow="refuse")) > 0


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "value", "reduction"),
    [
        ("float16", "float16", 40_000, "sum"),
        ("float16", "float32", 100_000, "mean"),
        ("float32", "float32", 3e38, "batch_mean"),
    ],
)
def test_no_overflow_reaches_the_optimizer(is_table, dtype, grad_dtype, value, reduction):
    def grad(value):
        values = jnp.full(1, value, grad_dtype)
        return RowSparse([0], values, (1,)) if is_table else values

    tables = {"tables": True, "capacity": 1} if is_table else {}
    inner, params = rounded_for(dtype, jaxops.rmsprop(0.1)), jnp.ones(1, dtype)
    tx = accumulate_gradients(inner, 2, reduction=reduction, skip_nonfinite=True, **tables)
    new, state = run(tx, params, [grad(value)] * 2)
    held = state.accumulator
    assert_close((new, state.inner_state), (params, inner.init(params)))
    assert (state.updated, held.global_step, held.num_accumulated) == (False, 0, 0)
    assert (held.status, held.refused.non_finite) == (AccumulatorStatus.NON_FINITE, 2)
    after = run(tx, params, [grad(value)] * 2 + [grad(1)] * 2)[0]
    assert_close(after, run(tx, params, [grad(1)] * 2)[0])
    assert after < 1


def test_a_take_that_overflows_is_not_ready_and_a_sum_that_comes_back_is():
    state = jaxops.sparse_conditional_accumulator(
        (2,), "float16", capacity=1, reduction="sum", skip_nonfinite=True
    )
    state = jaxops.sparse_accumulator_apply_gradient(state, 0, [1, 1], [40_000, 40_000])
    gradient, dropped, ready = jaxops.accumulator_take_gradient(state, 1)
    assert (ready, listed(gradient), gradient.values[0], dropped.refused.non_finite) == (
        0,
        set(),
        0,
        1,
    )
    state = jaxops.sparse_accumulator_apply_gradient(state, 0, [1], [-40_000])
    assert jaxops.accumulator_take_gradient(state, 1).gradient.to_dense().tolist() == [0, 40_000]


def test_weight_0_lists_no_rows_and_takes_no_room():
    inner = jaxops.lazy(optax.adamw(0.1, weight_decay=1.0))
    tx = accumulate_gradients(inner, 2, tables=True, capacity=1, on_overflow="refuse")
    params = jnp.ones(8)
    _, state = tx.update(ones_at([0, 2]), tx.init(params), params, weight=0)
    assert listed(tx.update(ones_at([1]), state, params)[0]) == {1}


def test_the_state_claims_no_staleness_bound_that_it_does_not_hold():
    state = accumulate_gradients(optax.sgd(1.0), 2, max_staleness=3).init(0.0)
    assert "max_staleness=None" in repr(state)
    with pytest.warns(UserWarning, match="max_staleness it does not know"):
        assert jaxops.accumulator_apply_gradient(state.accumulator, 0, 1.0).num_accumulated == 1


@pytest.mark.memory
@pytest.mark.parametrize(
    "inner", [jaxops.rmsprop(0.1), jaxops.lazy(optax.adamw(0.1))], ids=["rmsprop", "lazy"]
)
def test_neither_option_copies_a_table(inner):
    tx = accumulate_gradients(inner, 4, tables=True, capacity=512, skip_nonfinite=True)
    table, ids = spec(10**6, 64), spec(256, dtype="int32")
    assert step_temporary_bytes(lambda t, ids: jnp.sin(t[ids]).sum(), tx, table, ids) < 2 * MB


@pytest.mark.parametrize(("weight", "is_refused"), [(2.0, False), (np.inf, True), (np.nan, True)])
def test_a_bag_whose_weight_is_not_finite_is_refused(weight, is_refused):
    @jax.jit
    def status(weights):
        table, ids = jnp.ones((5, 2)), jnp.array([[0, 3]])
        grad = jaxops.sparse_grad(lambda x: jaxops.embedding_bag(x, ids, weights).sum(), True)(
            table
        )
        held = jaxops.sparse_conditional_accumulator((5, 2), capacity=4, skip_nonfinite=True)
        return jaxops.accumulator_apply_gradient(held, 0, grad).status

    assert (status(np.float32([[1, weight]])) == AccumulatorStatus.NON_FINITE) == is_refused
