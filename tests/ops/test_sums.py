import functools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import jaxops
from jaxops import RowSparse, accumulate_map, accumulate_n
from tests import strategies
from tests.helpers import (
    MB,
    assert_close,
    assert_identical,
    count_compiles,
    is_sparse,
    normal,
    spec,
    sweep,
    temporary_bytes,
)

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
INEXACT = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def mapped(terms):
    return accumulate_map(lambda x: x, jax.tree.map(lambda *xs: jnp.stack(xs), *terms))


every_form = pytest.mark.parametrize(
    "total",
    [accumulate_n, lambda xs: accumulate_n(iter(xs)), jax.jit(accumulate_n), mapped],
    ids=["list", "iterator", "jit", "map"],
)


def test_the_tensorflow_name_is_the_same_function():
    assert jaxops.accumulate_n_v2 is accumulate_n


@every_form
@given(data=st.data(), count=st.sampled_from([1, 3, 33]))
def test_terms_are_added_from_left_to_right(total, data, count):
    terms = list(data.draw(strategies.values((count, 3))))
    np.testing.assert_array_equal(total(terms), functools.reduce(np.add, terms))


@every_form
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", INTEGERS + INEXACT)
def test_every_dtype_is_kept_and_integers_wrap(total, dtype):
    values, expected = [1, 2, 3], 6
    if dtype in INTEGERS:
        values, expected = [np.iinfo(dtype).max, 1, 1], np.iinfo(dtype).min + 1
    assert_identical(total([np.array(x, dtype) for x in values]), np.array(expected, dtype))


@every_form
@pytest.mark.parametrize(
    ("dtype", "values"),
    [("float16", [2048, 1, 1, 1, 1]), ("bfloat16", [256, 1, 1, 1, 1]), ("f2", [6e4, 6e4, -6e4])],
)
def test_half_precision_is_rounded_once(total, dtype, values):
    assert total([jnp.array(x, dtype) for x in values]).item() == sum(values)


@every_form
def test_pytrees_with_sparse_leaves_stay_sparse(total):
    def term(i):
        return {"rows": RowSparse([i % 2], [1.0], (3,)), "w": jnp.ones(2), "none": None}

    result = total([term(i) for i in range(3)])
    assert is_sparse(result["rows"])
    assert_close(result, {"rows": np.array([2, 1, 0]), "w": np.full(2, 3), "none": None})


@pytest.mark.parametrize("order", [list, reversed])
def test_one_dense_term_makes_the_sum_dense(order):
    rows = [RowSparse([i % 3], [1.0], (None,)) for i in range(70)]
    assert accumulate_n(order([*rows, jnp.ones(3)])).tolist() == [25, 24, 24]


@pytest.mark.parametrize("count", [1, 2, 70])
@pytest.mark.parametrize("form", [list, iter])
def test_inputs_are_never_donated(form, count):
    x = jnp.ones(3)
    assert_close(accumulate_n(form([x] * count)), np.full(3, count))
    assert_close(jax.grad(lambda x: accumulate_n(form([x] * count)).sum())(x), np.full(3, count))
    assert_close(x, np.ones(3))


@pytest.mark.parametrize("form", [list, iter])
def test_the_sum_has_both_derivatives(form):
    def total(x):
        return accumulate_n(form([i * x for i in range(1, 101)]))

    assert jax.value_and_grad(total)(2.0) == (10100, 5050)
    assert jax.jvp(total, (2.0,), (1.0,)) == (10100, 5050)


def test_a_generator_has_one_item_in_memory_at_a_time():
    alive, counts = [], []

    def make(i):
        x = jnp.full(1000, i, float)
        alive.append(weakref.ref(x))
        counts.append(sum(ref() is not None for ref in alive))
        return x

    assert accumulate_n(make(i) for i in range(20))[0] == 190
    assert max(counts) == 1


@pytest.mark.parametrize("form", [list, iter])
def test_10000_inputs_need_only_a_few_small_compiles(form):
    terms = [jnp.ones(13)] * 10_000
    with count_compiles() as compiles:
        result = accumulate_n(form(terms))
    assert result[0] == 10_000
    assert len(compiles) <= 3


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_long_list_is_added_in_order_in_loops(wrap):
    terms = list(np.asarray(normal(0, 700, 2)))
    np.testing.assert_array_equal(wrap(accumulate_n)(terms), functools.reduce(np.add, terms))
    assert jax.jit(accumulate_n).lower(terms).as_text().count("stablehlo.add") < 20


def test_shape_may_be_partial_and_name_is_a_scope():
    total = jax.jit(lambda xs: accumulate_n(xs, (None, 2), "my_sum"))
    assert "my_sum" in total.lower([jnp.ones((3, 2))] * 2).as_text(debug_info=True)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (([],), ValueError, "at least one term"),
        ((iter([]),), ValueError, "at least one term"),
        ((np.ones((2, 2)),), TypeError, "list or an iterator"),
        (({"a": 1.0},), TypeError, "list or an iterator"),
        (([np.ones(2), np.ones(1)],), ValueError, r"inputs\[1\] has shape \(1,\)"),
        (([np.ones(2), np.ones(2, "f2")],), TypeError, r"inputs\[1\] has dtype float16"),
        (([{"a": 1.0}, {"b": 1.0}],), ValueError, r"inputs\[1\] does not have the structure"),
        (([np.ones(2, bool)],), TypeError, "has dtype bool"),
        (([np.array(2**40)],), ValueError, "do not fit in int32"),
        (([np.ones(2)], [3]), ValueError, r"has shape \(2,\), but shape is \(3,\)"),
        (([np.ones(2)], [-1]), ValueError, "use None for an unknown size"),
    ],
)
def test_bad_inputs_are_named(args, error, message):
    with pytest.raises(error, match=message):
        accumulate_n(*args)


@pytest.mark.parametrize(
    ("fn", "xs", "error", "message"),
    [
        (sum, [np.ones(2), np.ones(3)], ValueError, r"xs\[1\] has leading size 3"),
        (abs, 1.0, ValueError, "leading axis"),
        (abs, [], ValueError, "at least one array"),
        (jnp.isnan, np.ones(2), TypeError, "has dtype bool"),
        (jnp.abs, np.array([2**40]), ValueError, "do not fit in int32"),
    ],
)
def test_bad_maps_are_named(fn, xs, error, message):
    with pytest.raises(error, match=message):
        accumulate_map(fn, xs)


def test_a_map_over_nothing_is_zero():
    assert accumulate_map(jnp.cos, jnp.ones((0, 2))).tolist() == [0, 0]


def test_a_map_takes_keys_and_compiles_once():
    keys = jax.random.split(jax.random.key(0), 3)
    expected = jax.vmap(jax.random.uniform)(keys).sum()
    accumulate_map(jax.random.uniform, keys)
    with count_compiles() as compiles:
        result = accumulate_map(jax.random.uniform, keys)
    assert (result.item(), compiles) == (pytest.approx(expected.item()), [])


@pytest.mark.usefixtures("x64")
def test_a_map_has_derivatives_for_its_items_and_its_closure():
    def total(w, xs):
        return accumulate_map(lambda x: jnp.sin(w * x), xs)

    check_grads(total, (normal(0, 2).astype(float), normal(1, 3, 2).astype(float)), order=2)


def test_a_map_keeps_nothing_that_it_closed_over():
    with jax.checking_leaks():
        assert jax.jit(lambda w: accumulate_map(lambda x: w * x, jnp.ones(3)))(2.0) == 6


def test_a_map_sums_half_precision_gradients_in_float32():
    def total(w):
        return accumulate_map(lambda x: w * x, jnp.ones(1024, jnp.bfloat16))

    assert jax.grad(total)(jnp.bfloat16(1)).item() == 1024


@pytest.mark.memory
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "backward"])
def test_a_map_needs_the_same_memory_for_16_and_160_terms(transform):
    def total(w, xs):
        return accumulate_map(lambda x: jnp.tanh(jnp.tanh(x @ w) @ w), xs).sum()

    few, many = (
        temporary_bytes(transform(total), spec(64, 64), spec(n, 99, 64)) for n in (16, 160)
    )
    assert few == many


@pytest.mark.memory
@pytest.mark.parametrize("dtype", sweep(["float32", "bfloat16"], always=["float32"]))
@pytest.mark.parametrize("map_is_inside", [False, True])
def test_a_map_over_sparse_gradients_never_holds_a_table(map_is_inside, dtype):
    def loss(table, ids):
        return jnp.sum(table[ids] ** 2)

    def gradient(table, ids):
        if map_is_inside:
            return jaxops.sparse_grad(lambda t: accumulate_map(lambda i: loss(t, i), ids), True)(
                table
            )
        return accumulate_map(lambda i: jaxops.sparse_grad(loss, True)(table, i), ids)

    assert_close(
        gradient(jnp.arange(3, dtype=dtype), np.array([[1, 2], [2, 2]])), np.array([0, 2, 12])
    )
    assert temporary_bytes(gradient, spec(10**6, 8, dtype=dtype), spec(16, 32, dtype="i4")) < MB


def test_a_dtype_in_the_place_of_the_name_is_explained():
    with pytest.raises(TypeError, match="there is no tensor_dtype argument"):
        accumulate_n([1.0, 2.0], None, jnp.float32)


def test_a_long_list_is_no_long_chain_for_xla_to_compile():
    text = jax.jit(accumulate_n).lower([np.ones(2, np.float32)] * 1024).as_text()
    assert "stablehlo.while" in text
    assert text.count("call @") < 32
