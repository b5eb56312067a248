import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from jaxops import RowSparse, stochastic_rounding
from tests.helpers import (
    MB,
    XLA_COPIES_BFLOAT16,
    assert_close,
    assert_identical,
    normal,
    run,
    spec,
    step_temporary_bytes,
    sweep,
)
from tests.reference import f64

pytestmark = pytest.mark.usefixtures("standard_promotion")

AS_GIVEN = jaxops.lazy(optax.identity())
OPTIMIZERS = {
    "lazy": jaxops.lazy(optax.adamw(0.01)),
    "rmsprop": jaxops.rmsprop(0.01, momentum=0.9),
    "rowwise": jaxops.rowwise_adagrad(0.01, weight_decay=0.1),
    "accumulated": jaxops.accumulate_gradients(
        jaxops.lazy(optax.adamw(0.01)), 1, tables=True, capacity=4
    ),
}


def edges(dtype):
    """Values, and steps that end between two neighbours."""
    info = jnp.finfo(dtype)
    eps, largest = float(info.eps), float(info.max)
    least = float(info.smallest_subnormal) if dtype == "float16" else 2.0**-118
    cases = [(1, 0.3 * eps), (1, -0.1 * eps), (-3, 21.5 * eps), (2 - eps, 1.5 * eps)]
    cases += [(1, eps / 256), (largest, -0.1 * eps * largest), (-largest, 0.2 * eps * largest)]
    if dtype == "float16":
        cases.append((1, -(2.0**-25)))  # float32 rounds the sum up to 1, above which gaps double.
        return [*cases, (0, 0.3 * least), (least, -1.4 * least), (float(info.tiny), -0.25 * least)]
    return [*cases, (least, 0.75 * eps * least)]


def neighbours(exact, dtype):
    with np.errstate(invalid="ignore"):
        values = f64(np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)))
    return values[values <= exact].max(), values[values >= exact].min()


@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_it_lands_on_a_neighbour_without_bias(dtype, is_sparse):
    starts, steps = np.float32(edges(dtype)).T
    count = 200_000
    table, grad = (np.repeat(x[:, None], count, 1) for x in (starts.astype(dtype), steps))
    grad = RowSparse(range(len(grad)), grad, grad.shape) if is_sparse else grad
    new, _ = run(stochastic_rounding(AS_GIVEN), table, [grad])
    assert new.dtype == dtype
    for row, exact in zip(f64(new), f64(starts) + f64(steps), strict=True):
        low, high = neighbours(exact, dtype)
        assert set(row) == {low, high}
        odds = (exact - low) / (high - low)
        assert abs(np.mean(row == high) - odds) < 4.5 * np.sqrt(odds * (1 - odds) / count)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_results_that_need_no_rounding_or_cannot_have_it(dtype):
    largest = float(jnp.finfo(dtype).max)
    table = jnp.array([1, 1, largest, largest, np.inf, 1], dtype)
    grad = RowSparse(range(6), np.float32([0, 0.5, largest / 2**13, largest, 1, np.nan]), (6,))
    new, _ = run(stochastic_rounding(AS_GIVEN), table, [grad])
    np.testing.assert_array_equal(f64(new), [1, 1.5, largest, np.inf, np.inf, np.nan])


def test_the_noise_differs_by_step_leaf_and_seed_and_not_by_batch():
    table, rows = jnp.ones((4, 64), jnp.bfloat16), jnp.full((2, 64), 2.0**-8)

    def noise(ids, seed=0, count=0):
        tx, params = stochastic_rounding(AS_GIVEN, seed=seed), [table, table]
        state = tx.init(params)._replace(count=jnp.int32(count))
        updates, _ = tx.update([RowSparse(ids, rows, (4, 64))] * 2, state, params)
        return [tuple(x.to_dense()[row].tolist()) for x in updates for row in ids]

    assert len({*noise([1, 2]), *noise([1, 2], seed=1), *noise([1, 2], count=1)}) == 12
    assert noise([1, 2])[0] == noise([3, 1])[1]


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["lazy", "rowwise"]))
def test_it_follows_float32_and_leaves_unlisted_rows_bit_identical(name):
    table = normal(0, 6, 8).astype(jnp.bfloat16).at[0].set(-0.0).at[5].set(np.nan)
    grad = RowSparse([1, 3, jaxops.PAD, 1], normal(1, 4, 8).astype(jnp.bfloat16), (6, 8))
    wide = RowSparse(grad.indices, grad.values.astype(float), (6, 8))
    new, state = run(stochastic_rounding(OPTIMIZERS[name]), table, [grad])
    expected, expected_state = run(OPTIMIZERS[name], table.astype(float), [wide])
    assert_identical(new[np.array([0, 2, 4, 5])], table[np.array([0, 2, 4, 5])])
    assert_close(new[:5], expected[:5], rtol=2**-7)
    assert_close(state.inner_state, expected_state)
    assert jax.tree.map(jax.typeof, state.inner_state) == jax.tree.map(jax.typeof, expected_state)


def train(tx, grad_at, steps):
    def step(i, carry):
        grad = RowSparse([0], jnp.full((1, 512), grad_at(i), jnp.bfloat16), (1, 512))
        updates, state = tx.update(grad, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    table = jnp.ones((1, 512), jnp.bfloat16)
    return lax.fori_loop(0, steps, step, (table, tx.init(table)))


def test_small_steps_add_up():
    tx = jaxops.rmsprop(1e-3)
    assert f64(train(stochastic_rounding(tx), lambda i: 1, 500)[0]).mean() == pytest.approx(
        0.5, abs=0.01
    )


def test_adams_second_moment_decays():
    tx = stochastic_rounding(jaxops.lazy(optax.adam(1e-3)))
    _, state = train(tx, lambda i: jnp.where(i < 3000, 1, 0.01), 6000)
    assert f64(state.inner_state[0].nu).mean() == pytest.approx(0.047, abs=1e-3)


def test_it_goes_inside_accumulate_gradients_too():
    inner = stochastic_rounding(jaxops.rmsprop(1e-3))
    tx = jaxops.accumulate_gradients(inner, 2, tables=True, capacity=2)
    assert f64(train(tx, lambda i: 1, 1000)[0]).mean() == pytest.approx(0.5, abs=0.01)


def test_other_leaves_pass_through():
    params, grads = [normal(0, 3), jnp.ones(3, jnp.float16)], [normal(1, 3), jnp.ones(3, "f2")]
    tx = optax.sgd(0.125)
    new, _ = run(stochastic_rounding(tx), params, [grads])
    assert_identical(new[0], run(tx, params[0], [grads[0]])[0])


@pytest.mark.memory
@pytest.mark.xfail(XLA_COPIES_BFLOAT16, reason="XLA", strict=True)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_table_is_copied_or_widened(name):
    tx, table = stochastic_rounding(OPTIMIZERS[name]), spec(10**6, 64, dtype="bfloat16")
    assert step_temporary_bytes(lambda t, i: t[i].sum(), tx, table, spec(4, dtype="i4")) < MB


def test_bad_calls():
    tx, table = stochastic_rounding(AS_GIVEN), jnp.ones(3, jnp.bfloat16)
    with pytest.raises(ValueError, match="needs the params"):
        tx.update(table, tx.init(table))
    with pytest.raises(ValueError, match="updates has shape"):
        tx.update(table[:1], tx.init(table), table)
    with pytest.raises(TypeError, match="another optimizer"):
        tx.update(table, AS_GIVEN.init(table), table)
    with pytest.raises(TypeError, match="seed"):
        stochastic_rounding(AS_GIVEN, seed=0.5)
    with pytest.raises(ValueError, match=r"stochastic_rounding\(jaxops.lazy"):
        run(
            jaxops.lazy(stochastic_rounding(optax.sgd(0.1))),
            table,
            [RowSparse([1], table[:1], (3,))],
        )


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["rowwise"]))
def test_wrapping_twice_is_wrapping_once(name):
    table = normal(0, 10, 4).astype(jnp.bfloat16)
    grads = [RowSparse([1, 7, 1], table[i : i + 3], table.shape) for i in range(2)]
    once = stochastic_rounding(OPTIMIZERS[name])
    twice = stochastic_rounding(stochastic_rounding(OPTIMIZERS[name], seed=1))
    assert_identical(run(twice, table, grads)[0], run(once, table, grads)[0])
