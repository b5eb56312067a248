"""Work that reaches a row in many ways costs its distinct rows, or is refused at once."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from tests.helpers import assert_close, normal, spec, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")


def neighbour_sums(table, count):
    for _ in range(count):
        table = table[1:] + table[:-1]
    return table


def padded_sums(table, count):
    for _ in range(count):
        table = jnp.pad(table[1:], [(0, 1), (0, 0)]) + jnp.pad(table[:-1], [(1, 0), (0, 0)])
    return table


def shuffled(x):
    for _ in range(3):
        x = jnp.concatenate([x[i::17] for i in range(17)])
    return x


def loss_after(work):
    return lambda table: jnp.sum(work(table)[jnp.arange(16)] ** 2)


@pytest.mark.parametrize("count", [10, 30])
def test_shifts_list_each_neighbour_once(count):
    grad_fn = jaxops.sparse_grad(loss_after(lambda t: neighbour_sums(t, count)), True)
    assert jax.eval_shape(grad_fn, spec(5000, 8)).values.shape == (16 * (count + 1), 8)


WORK = {
    "shifts": lambda t: neighbour_sums(t, 4),
    "pads": lambda t: padded_sums(t, 2),
    "strides": lambda t: neighbour_sums(neighbour_sums(t, 2)[::2], 2),
    "unequal shifts": lambda t: neighbour_sums(t[3:] * t[:-3], 2),
}


@pytest.mark.parametrize("name", sweep(WORK, always=["shifts"]))
def test_the_gradient_equals_jax_grad(name):
    loss, table = loss_after(WORK[name]), normal(0, 40, 2)
    ours = jax.jit(jaxops.value_and_sparse_grad(loss, True))(table)
    assert_close(ours, jax.jit(jax.value_and_grad(loss))(table), rtol=1e-4, atol=1e-3)


def test_index_maps_that_multiply_are_refused_with_the_line():
    grad_fn = jaxops.sparse_grad(loss_after(lambda t: padded_sums(t, 30)), True)
    message = r"add at test_index_maps.py:\d+ .* ways.* look the rows up"
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(grad_fn, spec(5000, 8))


def test_an_array_beside_the_table_is_computed_whole_instead():
    def loss(table, other):
        return jnp.sum((table * shuffled(other))[jnp.array([3, 5])])

    table, other = normal(0, 34, 2), normal(1, 34, 2)
    grad_fn = jax.jit(jaxops.sparse_grad(loss, True))
    assert len(grad_fn.trace(table, other).jaxpr.eqns) < 5000
    assert_close(grad_fn(table, other), jax.grad(loss)(table, other))


@pytest.mark.sweep
def test_work_with_no_gradient_is_computed_whole_instead():
    def loss(table):
        return table[3, 0] * shuffled(lax.stop_gradient(table))[jnp.array([7])].sum()

    table = normal(0, 34, 2)
    assert_close(jax.jit(jaxops.sparse_grad(loss, True))(table), jax.grad(loss)(table), atol=1e-3)
