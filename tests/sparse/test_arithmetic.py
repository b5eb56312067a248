"""Everyday arithmetic on a RowSparse equals that on its dense form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import PAD, RowSparse
from tests.helpers import MB, assert_close, assert_identical, normal, spec, sweep, temporary_bytes

TABLE, IDS = normal(0, 5, 2), np.array([[1, 3], [1, 0]])
OPERATIONS = {
    "times": lambda g: g * 2,
    "numpy_times": lambda g: np.float32(3) * g,
    "array_times": lambda g: jnp.float32(3) * g,
    "over": lambda g: g / 4.0,
    "negated": lambda g: -g,
    "difference": lambda g: g - 0.25 * g,
    "from_a_table": lambda g: TABLE - g,
    "from_a_numpy_table": lambda g: np.asarray(TABLE) - g,
    "less_a_table": lambda g: g - TABLE,
    "cast": lambda g: (g * 0).astype(jnp.bfloat16).astype(jnp.float32) + g,
    "norm": lambda g: jaxops.global_norm({"table": g, "other": TABLE, "none": None}),
}


def pooled(table):
    return jnp.sum(table[IDS].sum(1) ** 2)


@pytest.mark.parametrize(
    "wrap", sweep([lambda f: f, jax.jit], always=["jit"], ids=["eager", "jit"])
)
@pytest.mark.parametrize("name", OPERATIONS)
def test_it_equals_dense_arithmetic(name, wrap):
    actual = wrap(lambda t: OPERATIONS[name](jaxops.sparse_grad(pooled, True)(t)))(TABLE)
    assert_close(actual, OPERATIONS[name](jax.grad(pooled)(TABLE)))
    assert jaxops.is_sparse(actual) == ("table" not in name and name != "norm")


@pytest.mark.memory
def test_a_hand_written_step_copies_no_table():
    def step(params, ids, lr):
        grads = jaxops.sparse_grad(lambda p: jnp.sin(p["t"][ids]).sum(), "t")(params)
        return jax.tree.map(lambda p, g: p - lr * g / jaxops.global_norm(grads), params, grads)

    args = {"t": spec(10**6, 16)}, spec(64, dtype="i4"), spec()
    assert temporary_bytes(step, *args, donate=0) < MB


def test_the_norm_sums_repeats_first_and_ignores_padding():
    rows = RowSparse([1, 1, 2, PAD], [1.0, 1.0, 1.0, np.nan], (3,))
    assert_close(jaxops.global_norm(rows), np.sqrt(5))
    assert_identical(jaxops.global_norm(300 * rows.astype(jnp.float16)), jnp.sqrt(450_000.0))
    assert jaxops.global_norm([3j, np.array([0, 4])]) == 5
    assert jaxops.global_norm({}) == 0


def test_casting_to_integers_sums_repeats_first():
    assert RowSparse([1, 1], [0.5, 0.5], (2,)).astype(int).to_dense().tolist() == [0, 1]


@pytest.mark.parametrize(
    "misuse", [lambda g: g * jnp.ones(2), lambda g: g * g, lambda g: 1 / g, lambda g: g**2]
)
def test_what_would_be_wrong_for_repeats_or_unlisted_rows_is_refused(misuse):
    with pytest.raises(TypeError, match=r"is_leaf=jaxops\.is_sparse.*jaxops\.global_norm"):
        misuse(RowSparse([1, 1], [1.0, 2.0], (2,)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_guard_names_these(wrap):
    with pytest.raises((TypeError, ValueError), match=r"jaxops\.global_norm"):
        wrap(optax.tree.norm)(RowSparse([1], [1.0], (2,)))
