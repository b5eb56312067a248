import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given

import jaxops
from jaxops import RowSparse
from tests import reference, strategies
from tests.helpers import (
    BFLOAT16_IN_PLACE,
    MB,
    assert_close,
    normal,
    rounded_for,
    run,
    spec,
    step_temporary_bytes,
    sweep,
)


@given(strategies.sparse_problems())
def test_a_mixed_tree_follows_the_formula(problem):
    start, (lr, rho, momentum, eps), values, ids = problem
    var, centered = start["var"], "mg" in start
    tx = jaxops.rmsprop(lr, rho, eps, centered=centered, momentum=momentum)
    rows = RowSparse(ids, values, var.shape)
    params, _ = run(tx, [var, var], [[rows, rows.to_dense()]] * 2)
    sparse = dense = {name: np.full(var.shape, name == "ms") for name in start} | {"var": var}
    for _ in range(2):
        sparse = reference.sparse_rms_prop(sparse, lr, rho, momentum, eps, values, ids)
        dense = reference.rms_prop(dense, lr, rho, momentum, eps, rows.to_dense())
    assert_close(params, [sparse["var"], dense["var"]], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("momentum", [None, 0.9])
@pytest.mark.parametrize("centered", [False, True])
def test_dense_scheduled_steps_equal_optax(centered, momentum):
    args = optax.linear_schedule(0.1, 0.01, 5), 0.9, 1e-10, 1.0
    gradients = [normal(i, 4) for i in range(8)]
    ours, theirs = (
        run(make(*args, centered=centered, momentum=momentum), jnp.ones(4), gradients)[0]
        for make in (jaxops.rmsprop, optax.rmsprop)
    )
    assert_close(ours, theirs)


def test_the_mean_square_starts_at_one():
    assert_close(run(jaxops.rmsprop(0.1), 1.0, [0.01])[0], 0.9989459, rtol=1e-7, atol=0)


def test_a_steady_gradient_leaves_the_centered_rule_finite():
    params, _ = run(jaxops.rmsprop(1e-3, centered=True), 1.0, [2.0] * 50 + [1.0] * 300)
    assert np.isfinite(params)


@pytest.mark.parametrize("momentum", [None, 0])
def test_no_slot_is_kept_that_is_not_needed(momentum):
    state = jaxops.rmsprop(0.1, momentum=momentum).init(jnp.ones(3))
    assert [x.shape for x in jax.tree.leaves(state)] == [(), (3,)]
    assert state.mom is state.mg is None


@pytest.mark.parametrize(
    ("dtype", "ms", "mom"),
    [("bfloat16", "f4", "f4"), ("float16", "f4", "f4"), ("complex64", "f4", "c8")],
)
def test_slots_are_wide_and_updates_have_the_gradient_dtype(dtype, ms, mom):
    tx, ones = jaxops.rmsprop(0.1, momentum=0.9), jnp.ones(3, dtype)
    params = [ones, ones.astype(mom)]  # A table needs 32 bits, though its gradient does not.
    updates, state = tx.update([ones, RowSparse([1], ones[:1], (3,))], tx.init(params), params)
    assert [x.dtype for x in updates] == [ones.dtype] * 2
    assert (state.ms[0].dtype, state.mom[0].dtype) == (np.dtype(ms), np.dtype(mom))
    assert_close(updates[1], np.array([0, -0.1, 0]), rtol=2**-8)


def test_mistakes_are_named():
    tx, params = jaxops.rmsprop(0.1), {"w": jnp.ones(3)}
    with pytest.raises(ValueError, match=r"decay must be finite and in \[0, 1\], but is 9"):
        jaxops.rmsprop(0.1, decay=9)
    with pytest.raises(TypeError, match=r"params\['w'\] must have a floating"):
        tx.init({"w": jnp.arange(3)})
    with pytest.raises(ValueError, match=r"updates\['w'\] has shape \(1,\), but params\['w'\]"):
        tx.update({"w": jnp.ones(1)}, tx.init(params))
    with pytest.raises(TypeError, match=r"updates\['w'\] must have a floating"):
        tx.update({"w": jnp.arange(3)}, tx.init(params))
    with pytest.raises(ValueError, match=r"missing \['w'\]; unexpected \['v'\]"):
        tx.update({"v": jnp.ones(3)}, tx.init(params))
    with pytest.raises(ValueError, match=r"state\.mom is missing"):
        jaxops.rmsprop(0.1, momentum=0.9).update(params, tx.init(params))


@pytest.mark.memory
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("dtype", ["float32", BFLOAT16_IN_PLACE])
@pytest.mark.parametrize("settings", [{}, {"catch_up": True}, {"momentum": 0.9, "centered": True}])
@pytest.mark.parametrize("ids", sweep([256, 4000], always=[4000]))
def test_the_donated_step_needs_no_table_sized_memory(settings, dtype, ids):
    def loss(params, ids):
        return jnp.tanh(params["embedding"][ids] @ params["w"]).sum()

    params = {"embedding": spec(10**6, 64, dtype=dtype), "w": spec(64, 64, dtype=dtype)}
    tx = rounded_for(dtype, jaxops.rmsprop(0.1, **settings))
    temporaries = step_temporary_bytes(loss, tx, params, spec(ids, dtype="int32"), "embedding")
    assert temporaries < 2 * MB * ids / 256


@pytest.mark.parametrize(("catch_up", "expected"), [(False, 1), (True, 0.829)])
def test_catch_up_decays_a_row_for_the_steps_it_sat_out(catch_up, expected):
    gradients = [RowSparse([row], [1.0], (2,)) for row in (0, 1, 1, 0)]
    _, state = run(jaxops.rmsprop(0.1, catch_up=catch_up), jnp.ones(2), gradients)
    assert_close(state.ms[0], expected)


@pytest.mark.parametrize(
    "wrap", sweep([lambda tx: tx, jaxops.lazy], always=["plain"], ids=["plain", "lazy"])
)
@pytest.mark.parametrize("centered", [False, True])
def test_catch_up_equals_the_dense_optimizer_over_200_steps(centered, wrap):
    rng = np.random.default_rng(0)
    sparse = [RowSparse(rng.integers(30, size=4), normal(i, 4, 3), (30, 3)) for i in range(200)]
    dense = [rows.to_dense() for rows in sparse]
    sparse[50] = dense[50]  # A leaf may be dense in one step and sparse in the next.
    args = optax.linear_schedule(0.1, 0.01, 200), 0.9, 1e-10, 1.0, centered
    ours, _ = run(wrap(jaxops.rmsprop(*args, catch_up=True)), jnp.ones((30, 3)), sparse)
    theirs, _ = run(optax.rmsprop(*args[:4], centered=centered), jnp.ones((30, 3)), dense)
    assert_close(ours, theirs, atol=1e-5)


def test_catch_up_refuses_momentum():
    with pytest.raises(ValueError, match="catch_up cannot be combined with momentum"):
        jaxops.rmsprop(0.1, momentum=0.9, catch_up=True)


def test_a_last_step_of_another_length_than_its_table_is_refused():
    tx = jaxops.rmsprop(0.1, catch_up=True)
    state = tx.init(jnp.ones((5, 2)))._replace(last_step=jnp.zeros(3, jnp.int32))
    with pytest.raises(ValueError, match=r"state.last_step has shape \(3,\), but state.ms has"):
        tx.update(RowSparse([4], jnp.ones((1, 2)), (5, 2)), state)
