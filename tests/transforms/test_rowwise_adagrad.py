import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops import RowSparse, rowwise_adagrad
from tests import reference, strategies
from tests.helpers import assert_close, assert_identical, listed, normal, run

TABLE = normal(0, 5, 3)
GRAD = RowSparse([1, 3, 1], normal(1, 3, 3), (5, 3))


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.25}, {"max_norm": 1.5}], ids=str)
@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.tuples(strategies.ids(5, [7]), strategies.exact_values((7, 3))), max_size=3),
    st.booleans(),
)
def test_it_follows_its_formula(options, batches, is_dense):
    gradients = [RowSparse(ids, rows, (5, 3)) for ids, rows in batches]
    w, s = TABLE, np.full(5, 0.5)
    for grad in gradients:
        rows = list(range(5) if is_dense else listed(grad))
        w, s = reference.rowwise_adagrad(w, s, grad.to_dense(), rows, 0.1, 0.01, **options)
    gradients = [grad.to_dense() if is_dense else grad for grad in gradients]
    table, state = run(rowwise_adagrad(0.1, 0.5, 0.01, **options), TABLE, gradients)
    assert_close((table, state.sum_of_squares), (w, s))
    assert state.count == len(gradients)


def test_repeated_ids_are_summed_before_they_are_squared():
    gradients = [RowSparse(ids, [[1.0, 7.0]] * 2, (4, 2)) for ids in ([3, 3], [3, 1])]
    _, state = run(rowwise_adagrad(0.5), jnp.zeros((4, 2)), gradients)
    assert state.sum_of_squares.tolist() == [0, 25, 0, 125]


@pytest.mark.parametrize(("shape", "kept"), [((), ()), ((5,), (5,)), ((5, 2, 3), (5, 2))])
def test_the_state_lacks_the_last_axis_unless_it_is_the_only_one(shape, kept):
    grads = [jnp.full(shape, 2.0)]
    if shape:
        grads.append(RowSparse(range(5), grads[0], shape))
    for grad in grads:
        params, state = run(rowwise_adagrad(0.5), jnp.ones(shape), [grad])
        assert_close((params, state.sum_of_squares), (np.full(shape, 0.5), np.full(kept, 4)))


def test_a_schedule_sees_the_count():
    tx = rowwise_adagrad(lambda count: jnp.where(count == 0, 0.0, 2**0.5))
    assert_close(run(tx, jnp.ones(2), [jnp.ones(2)] * 2)[0], np.zeros(2))


def test_16_bit_params_get_float32_state():
    tx, table = rowwise_adagrad(0.1), TABLE.astype(jnp.bfloat16)
    updates, state = tx.update(table, tx.init(table))
    assert (updates.dtype, state.sum_of_squares.dtype) == (jnp.bfloat16, jnp.float32)


def test_a_traced_hyperparameter_out_of_range_changes_nothing():
    table, state = jax.jit(lambda eps: run(rowwise_adagrad(0.1, eps=eps), TABLE, [GRAD]))(-1.0)
    assert_identical((table, state.sum_of_squares), (TABLE, jnp.zeros(5)))


@pytest.mark.parametrize("name", ["eps", "weight_decay", "max_norm", "initial_accumulator_value"])
def test_a_negative_hyperparameter_is_refused(name):
    with pytest.raises(ValueError, match=name):
        rowwise_adagrad(0.1, **{name: -1})


def test_bad_calls():
    tx = rowwise_adagrad(0.1, weight_decay=0.1)
    with pytest.raises(ValueError, match="need the params"):
        tx.update(GRAD, tx.init(TABLE))
    with pytest.raises(ValueError, match="does not go with"):
        tx.update(GRAD, tx.init(TABLE[:4]), TABLE)
    with pytest.raises(ValueError, match="updates has shape"):
        rowwise_adagrad(0.1).update(GRAD, tx.init(TABLE[:4]))
    with pytest.raises(TypeError, match="another optimizer"):
        tx.update(GRAD, optax.adam(0.1).init(TABLE), TABLE)


@pytest.mark.parametrize("zero", [0.0, 0, np.float32(0), "injected"])
def test_a_max_norm_of_zero_is_no_limit(zero):
    make = rowwise_adagrad
    tx = (
        optax.inject_hyperparams(make)(0.1, max_norm=0.0)
        if zero == "injected"
        else make(0.1, max_norm=zero)
    )
    table, grads = jnp.ones((3, 2)), [RowSparse([1], [[1.0, 1.0]], (3, 2))]
    assert_close(run(tx, table, grads)[0], np.array([[1, 1], [0.9, 0.9], [1, 1]]))
