"""A trainer whose optimizer accumulates gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import assert_close, make_mesh
from tests.scaling.test_exact import loss as sharded_loss
from tests.training.dense import ADAMW, Dense, steps, train, with_more_rows
from tests.transforms.exact.runs import assert_near, loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion")


def windowed(inner, length=3, capacity=24, **options):
    return jaxops.accumulate_gradients(inner, length, tables="table", capacity=capacity, **options)


def joined(data, length):
    """Each window's batches as one."""
    windows = (data[i : i + length] for i in range(0, len(data), length))
    return [tuple(map(np.concatenate, zip(*x, strict=True))) for x in windows]


INNER = optax.chain(ADAMW, optax.contrib.reduce_on_plateau(0.5, patience=1))
TRAINER = jaxops.Trainer(loss, windowed(jaxops.exact(INNER, "table")), "table")


def assert_is(dense, run):
    params, state = TRAINER.unwrap(run)
    assert_near((params, state.inner_state.inner_state), (dense.params, dense.state))


def test_a_window_gives_the_run_of_large_batches_also_for_an_optimizer_that_reads_the_loss():
    run = train(TRAINER, TRAINER.init(start()), steps(60))
    assert_is(dense := Dense(INNER).train(joined(steps(60), 3)), run)
    assert dense.state[1].scale < 0.2
    assert (run.count, *run.refused) == (60, 0, 0, 0, 0)


def test_a_stock_optimizer_in_a_window_gets_exact_and_the_average():
    tx = windowed(INNER)
    trainer, dense = jaxops.Trainer(loss, tx, "table", average=0.5), Dense(INNER, decay=0.5)
    run = train(trainer, trainer.init(start()), steps(60)[:59])
    params, state = trainer.unwrap(run)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))
    assert_close(trainer.unwrap(trainer.init(params, state)), (params, state))
    run = train(trainer, trainer.replace(run, params, state), steps(60)[59:])
    params, state = trainer.unwrap(run)
    dense.train(joined(steps(60), 3))
    assert_near((params, state.inner_state), (dense.params, dense.state))
    assert_near(trainer.params(run, averaged=True), dense.average)


@pytest.mark.sweep
def test_a_stock_optimizer_in_a_window_catches_up_the_rows_of_a_gradient_that_overflowed():
    stock, by_hand = (
        jaxops.Trainer(loss, windowed(x, capacity=10), "table")
        for x in (ADAMW, jaxops.exact(ADAMW, "table"))
    )
    runs = [train(x, x.init(start()), steps(40)) for x in (stock, by_hand)]
    assert_close(stock.params(runs[0]), by_hand.params(runs[1]))


@pytest.mark.sweep
def test_a_stock_optimizer_that_leaves_the_tables_alone_keeps_its_own_state_in_a_window():
    tx = windowed(optax.partition({0: optax.set_to_zero(), 1: ADAMW}, {"table": 0, "w": 1}))
    run = jaxops.Trainer(loss, tx, "table").init(start())
    assert jax.tree.structure(run._opt_state) == jax.tree.structure(tx.init(start()))


@pytest.mark.sweep
@pytest.mark.parametrize("state", ["kept", "unwrapped", "new"])
def test_an_open_window_outlasts_replace_and_growth(state):
    data, dense = steps(9), Dense(INNER)
    run = train(TRAINER, TRAINER.init(start()), data[:2])
    params, opt_state = TRAINER.unwrap(run)
    new = windowed(jaxops.exact(INNER, "table")).init(params)
    run = TRAINER.replace(run, params, {"unwrapped": opt_state, "new": new}.get(state))
    run = TRAINER.replace(run, with_more_rows(params, 40))
    dense.grow(with_more_rows(params, 40))
    assert_is(dense.train(joined(data, 3)), train(TRAINER, run, data[2:]))


@pytest.mark.sweep
def test_rows_may_widen_only_while_the_window_is_closed():
    run = train(TRAINER, TRAINER.init(start()), steps(2))
    with pytest.raises(ValueError, match=r"params\['table'\] in an open window.*flush"):
        TRAINER.replace(run, start(width=6))
    run = train(TRAINER, run, steps(1, 1), update_args={"flush": True})
    dense = Dense(INNER).train(joined(steps(2) + steps(1, 1), 3))
    dense.grow(start(width=6))
    run = train(TRAINER, TRAINER.replace(run, start(width=6)), steps(3, width=6))
    assert_is(dense.train(joined(steps(3, width=6), 3)), run)


class Seen(NamedTuple):
    value: jax.Array
    gradient: jax.Array


def _record(updates, state, params, *, value, **extra_args):
    return jax.tree.map(jnp.zeros_like, updates), Seen(value, updates["w"])


# The loss is its own gradient, so the optimizer must be given the same number for both.
RECORDER = optax.GradientTransformationExtraArgs(lambda _: Seen(*jnp.zeros(2)), _record)
RECORDING = jaxops.Trainer(
    lambda params, x, ids: params["w"] * x + params["table"][ids].sum(),
    windowed(jaxops.lazy(RECORDER), capacity=3, skip_nonfinite=True),
    "table",
)
calls = st.tuples(
    st.sampled_from([1.0, -2.0, 5.0, 8.0, np.nan]),
    st.sampled_from([[0, 1], [0, 1], [2, 3], [1, 4]]),
    st.sampled_from([1.0, 1.0, 3.0, 0.0]),
    st.sampled_from([False, False, False, True]),
    st.sampled_from([99, 99, 99, -5]),
)


@given(st.lists(calls, min_size=8, max_size=20))
def test_the_value_is_the_mean_over_just_the_gradients_in_the_window(calls):
    """Some are weighted, stale, not finite, flushed, or wait because their rows do not fit."""
    run, has_weight = RECORDING.init({"table": jnp.zeros(5), "w": 1.0}), False
    for x, ids, weight, flush, local_step in calls:
        extra = {"weight": weight, "flush": np.bool_(flush), "local_step": local_step}
        run, _ = RECORDING.step(run, x, np.array(ids), update_args=extra)
        state = RECORDING.unwrap(run)[1]
        has_weight |= weight > 0 and local_step > 0 and np.isfinite(x)
        if state.updated and has_weight:
            assert_close(*state.inner_state)
        has_weight = state.accumulator.weight > 0
    assert run.refused.stale == sum(call[-1] < 0 for call in calls)


def test_a_value_among_the_update_args_takes_the_place_of_the_loss():
    run = RECORDING.init({"table": jnp.zeros(5), "w": 1.0})
    for value in (1.0, 2.0, 7.0):
        run, _ = RECORDING.step(run, 5.0, np.array([0, 1]), update_args={"value": value})
    assert RECORDING.unwrap(run)[1].inner_state == (7, 5)


@pytest.mark.sweep
def test_a_16_bit_table_in_a_window_is_rounded_and_follows_the_float32_run():
    params = start() | {"table": jnp.asarray(start()["table"], "bfloat16")}
    trainer = jaxops.Trainer(loss, windowed(jaxops.exact(ADAMW, "table")), "table")
    run = train(trainer, trainer.init(params), steps(30))
    dense = Dense(ADAMW, jax.tree.map(np.float32, params)).train(joined(steps(30), 3))
    assert_near(trainer.params(run), dense.params, 8 * 2**-7)
    assert not any(run.refused)


@pytest.mark.sweep
def test_a_last_gradient_that_overflows_is_applied_with_its_window():
    trainer = jaxops.Trainer(loss, windowed(jaxops.exact(INNER, "table"), capacity=8), "table")
    data = [(np.arange(8, dtype=np.int32) + 5 * i, x) for i, (_, x) in enumerate(steps(2))]
    run = train(trainer, trainer.init(start()), data[:1])
    params, state = trainer.unwrap(train(trainer, run, data[1:], update_args={"flush": True}))
    dense = Dense(INNER).train(joined(data, 2))
    assert_near((params, state.inner_state.inner_state), (dense.params, dense.state))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_so_it_is_if_the_held_rows_are_split_over_a_mesh(kind):
    tx, is_explicit = windowed(jaxops.exact(ADAMW, "table"), capacity=8), kind == AxisType.Explicit
    trainer = jaxops.Trainer(sharded_loss, tx, "table", keep_sharded=is_explicit)
    data = [(40 * (np.arange(8, dtype=np.int32) + 5 * i), x) for i, (_, x) in enumerate(steps(2))]
    with jax.set_mesh(make_mesh((4,), ("x",), (kind,))):
        run = trainer.init(jax.device_put(start(), {"table": P("x"), "w": P()}))
        for batch, flush in zip(jax.device_put(data, P("x")), (False, True), strict=True):
            run, _ = trainer.step(run, batch, update_args={"flush": flush})
        params = trainer.params(run)
    assert_near(params, Dense().train(joined(data, 2)).params)
