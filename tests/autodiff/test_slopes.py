"""A loss may take a gradient inside itself, as the eikonal term of a neural field does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import PAD, embedding_bag
from tests.helpers import MB, assert_close, listed, normal, spec, step_temporary_bytes, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS = np.array([[1, 2, 7], [4, 4, PAD]], np.int32)
BAGS = {
    "sum": embedding_bag,
    "mean": lambda t, i, w: embedding_bag(t, i, w, combiner="mean"),
    "sqrtn": lambda t, i, w: embedding_bag(t, i, w, combiner="sqrtn"),
    "offsets": lambda t, i, w: embedding_bag(t, i.ravel(), w.ravel(), offsets=[0, 2, w.size]),
    "indexing": lambda t, i, w: (t[i] * w[..., None]).sum(1),
    "bfloat16": lambda t, i, w: embedding_bag(t.astype(jnp.bfloat16), i, w).astype(float),
}


def eikonal(bag):
    def loss(params, ids):
        def field(x):
            weights = jnp.exp(x * jnp.arange(ids.size).reshape(ids.shape) / ids.size)
            return jnp.sum(jnp.tanh(bag(params["table"], ids, weights) @ params["layer"]))

        value, slope = jax.value_and_grad(field)(0.25)
        return value + (slope - 1) ** 2 + jax.jvp(field, (0.5,), (1.0,))[1]

    return loss


def test_the_slope_between_two_rows():
    def loss(table):
        def field(x):
            return embedding_bag(table, [[1, 2]], jnp.stack([1 - x, x])[None]).sum()

        return (jax.grad(field)(0.25) - 1) ** 2

    rows = jaxops.sparse_grad(loss, True)(jnp.array([0.0, 1, 4, 9]))
    assert rows.to_dense().tolist() == [0, -4, 4, 0]


@pytest.mark.parametrize("name", sweep(BAGS, always=["mean"]))
def test_a_loss_on_a_slope_has_the_gradients_of_jax_grad(name):
    params, loss = {"table": normal(0, 9, 4), "layer": normal(1, 4) / 4}, eikonal(BAGS[name])
    ours = jax.jit(jaxops.value_and_sparse_grad(loss, "table"))(params, IDS)
    expected = jax.jit(jax.value_and_grad(loss))(params, IDS)
    assert_close(ours, expected, atol=2**-4 if name == "bfloat16" else 1e-5)
    assert listed(ours[1]["table"]) == {1, 2, 4, 7}


@pytest.mark.memory
def test_a_step_on_a_slope_copies_no_table():
    params, ids = {"table": spec(10**6, 8), "layer": spec(8)}, spec(256, 4, dtype="i4")
    tx = jaxops.rmsprop(0.1)
    assert step_temporary_bytes(eikonal(embedding_bag), tx, params, ids, "table") < MB


@pytest.mark.parametrize("name", ["sum", "indexing"])
@pytest.mark.sweep
def test_a_penalty_on_a_sparse_gradient_has_a_sparse_gradient(name):
    def inner(params):
        table, weights = params
        return jnp.sum(jnp.sin(BAGS[name](table, IDS % 9, weights) * table[IDS[:, 0]]))

    def penalty(grad_fn):
        return lambda params: jaxops.global_norm(grad_fn(params))

    params, tables = (normal(0, 9, 4), normal(1, 2, 3)), (True, False)
    ours = jax.jit(jaxops.sparse_grad(penalty(jaxops.sparse_grad(inner, tables)), tables))(params)
    assert_close(ours, jax.jit(jax.grad(penalty(jax.grad(inner))))(params), atol=1e-5)
