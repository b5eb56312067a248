"""At NaN, infinity and signed zero, a rewritten lookup gives JAX's result for every param."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.helpers import assert_close, assert_identical, listed, normal, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS = np.array([[1, 2, 3], [4, 5, 2], [0, 6, 6]], np.int32)
MASK = np.array([[1, 0, 1], [1, 1, 0], [0, 1, 1]], bool)


def params(row=(3,), **changes):
    """Each change is a position and the value to put there."""
    arrays = {"t": normal(0, 9, *row), "w": normal(1, 3, 3), "v": normal(2, 3, 3)}
    return arrays | {name: arrays[name].at[at].set(x) for name, (at, x) in changes.items()}


def compare(model, params, *, is_pooled, ids=IDS):
    """The model's result, after checking it and all gradients against JAX's."""

    def loss(p, ids, mask):
        result = model(p["t"], ids, p["w"], p["v"], mask)
        return jnp.sum(result * normal(3, *result.shape)), result

    ours = jax.jit(jaxops.value_and_sparse_grad(loss, "t", has_aux=True)).trace(params, ids, MASK)
    assert ("jaxops_pool" in str(ours.jaxpr)) == is_pooled
    actual = ours.lower().compile()(params, ids, MASK)
    expected = jax.jit(jax.value_and_grad(loss, has_aux=True))(params, ids, MASK)
    assert_close(actual, expected, atol=1e-5, equal_nan=True)
    return actual[0][1], actual[1]


LOOKUPS = {
    "take": lambda t, i: jnp.take(t, i, axis=0),
    "embed": lambda t, i: nn.Embed(*t.shape).apply({"params": {"embedding": t}}, i),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("has_stray", [False, True])
def test_a_fill_value_reaches_only_the_weight_of_an_id_out_of_range(lookup, has_stray):
    def model(t, i, w, v, m):
        return (LOOKUPS[lookup](t, i) * w[..., None]).sum(1)

    is_stray = has_stray & (IDS == 3)
    _, grads = compare(model, params(), is_pooled=True, ids=np.where(is_stray, 99, IDS))
    assert np.isnan(grads["w"]).tolist() == is_stray.tolist()


MASKED_LATE = {
    "where": lambda t, i, w, v, m: (t[i] * w[..., None]).sum(1, where=m[..., None]),
    "segments": lambda t, i, w, v, m: jax.ops.segment_sum(
        t[i.ravel()] * w.reshape(9, 1), 3 * ~m.ravel(), 3
    ),
}


@pytest.mark.parametrize("name", MASKED_LATE)
def test_a_mask_after_a_product_hides_nan_from_the_loss_but_not_from_the_gradients(name):
    result, grads = compare(
        MASKED_LATE[name], params(t=(2, np.nan), w=((2, 0), np.inf)), is_pooled=True
    )
    assert np.isfinite(result).all()
    assert np.isnan(grads["w"]).tolist() == (IDS == 2).tolist()
    assert np.isnan(grads["t"].to_dense()).any(1).tolist() == [True] + [False] * 8


@pytest.mark.parametrize(("row", "hides"), [((), True), ((1,), True), ((3,), False)])
def test_a_product_with_bools_hides_nan_just_where_it_does_in_jax(row, hides):
    def model(t, i, w, v, m):
        return (t[i] * m.reshape(3, 3, *[1] * len(row))).sum(1)

    result, _ = compare(model, params(row, t=(2, np.nan)), is_pooled=True)
    assert np.isfinite(result).all() == hides


def test_so_it_does_in_a_loop_where_xla_keeps_the_product():
    def loss(p, slopes):
        def bags(_):
            return (p["t"][IDS] * p["w"] * MASK).sum(1)

        return jnp.sum(jax.lax.map(bags, jnp.arange(2)) * slopes[None])

    args = params(row=()), jnp.array([1, np.inf, np.nan])
    ours = jax.jit(jaxops.sparse_grad(loss, "t"))(*args)
    assert_close(ours, jax.jit(jax.grad(loss))(*args), equal_nan=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_product_with_bools_is_left_to_xla(dtype):
    def loss(table, mask):
        return (table[IDS] * mask).sum(1).astype(float).sum()

    table = jnp.ones(9, dtype).at[2].set(np.nan)
    ours = jax.jit(jaxops.value_and_sparse_grad(loss, True))(table, MASK)
    assert_close(ours, jax.jit(jax.value_and_grad(loss))(table, MASK), equal_nan=True)


def test_a_mask_that_is_broadcast_does_not_hide_a_fill_value_or_a_weight():
    def model(t, i, w, v, m):
        return (jnp.take(t, i, axis=0) * w[..., None] * m[..., None]).sum(1)

    ids = np.where(IDS == 0, 99, IDS)
    result, _ = compare(model, params(w=((0, 1), np.inf)), is_pooled=True, ids=ids)
    assert np.isnan(result).all(1).tolist() == [True, False, True]


UNBOUNDED = {
    "two weights": lambda t, i, w, v, m: (t[i] * w[..., None] * v[..., None]).sum(1),
    "divisor": lambda t, i, w, v, m: (t[i] / w[..., None]).sum(1),
    "infinite fill": lambda t, i, w, v, m: jnp.einsum(
        "bld,bl->bd", jnp.where(m[..., None], t[i], -np.inf), w
    ),
    "learned fill": lambda t, i, w, v, m: (
        jnp.where(m[..., None], t[i], w[..., None]) * v[..., None]
    ).sum(1),
}


@pytest.mark.parametrize("name", UNBOUNDED)
def test_a_learned_number_beside_one_that_may_be_infinite_is_not_pooled(name):
    compare(UNBOUNDED[name], params(w=((0, 0), 0.0), v=((0, 1), np.inf)), is_pooled=False)


def test_factors_that_are_not_learned_are_pooled_however_many():
    def model(t, i, w, v, m):
        return (t[i] * jnp.sqrt(i)[..., None] / jnp.log(i)[..., None]).sum(1)

    result, _ = compare(model, params(), is_pooled=True)
    assert np.isinf(result[0]).all()


@pytest.mark.parametrize(
    ("model", "is_pooled"),
    [
        (lambda t, i, w, v, m: t[i[:, :1]].sum(1), False),
        (lambda t, i, w, v, m: t[i].sum(1), True),
        (lambda t, i, w, v, m: jnp.full((4, 3), -0.0).at[i].add(t[i]), False),
    ],
    ids=["one id", "several", "added to -0"],
)
def test_a_sum_of_negative_zeros_has_the_sign_that_it_has_in_jax(model, is_pooled):
    zeros = params(t=(slice(None), -0.0))
    result, _ = compare(model, zeros, is_pooled=is_pooled)
    assert_identical(result, jax.jit(model)(zeros["t"], IDS, None, None, None))


CALLS = {
    "plain": lambda f: f,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda t: lax.map(lambda _: f(t), jnp.arange(2))[0],
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "wrap", sweep([lambda f: f, jax.jit], always=["jit"], ids=["eager", "jit"])
)
def test_a_lookup_keeps_the_sign_of_a_zero(call, wrap):
    def loss(table):
        return CALLS[call](lambda t: (1 / t[IDS[0]]).sum())(table)

    value, _ = wrap(jaxops.value_and_sparse_grad(loss, True))(jnp.full(9, -0.0))
    assert value == -np.inf


def swapped(x):
    return lax.broadcast_in_dim(x, (3, 3, 3), (1, 0))


TRANSPOSING = {
    "weights": ((3,), lambda t, i, w, v, m: (t[i] * swapped(w)).sum(1)),
    "mask": ((3,), lambda t, i, w, v, m: jnp.where(swapped(m), t[i], 0).sum(1)),
    "columns": (
        (3, 3),
        lambda t, i, w, v, m: lax.broadcast_in_dim(t, (9, 3, 3, 1), (0, 2, 1))[i[0]],
    ),
    "beside the table": (
        (3, 3),
        lambda t, i, w, v, m: (t * lax.broadcast_in_dim(w, t.shape, (2, 1)))[i[0]],
    ),
    "rows with columns": (
        (3, 3),
        lambda t, i, w, v, m: (t * lax.broadcast_in_dim(normal(4, 3, 9), t.shape, (1, 0)))[i[0]],
    ),
}


@pytest.mark.parametrize("name", TRANSPOSING)
def test_a_broadcast_that_transposes_does_so(name):
    row, model = TRANSPOSING[name]
    compare(model, params(row), is_pooled=False)


def test_a_broadcast_that_transposes_the_row_axes_of_a_stack_is_refused():
    def loss(stack):
        return lax.broadcast_in_dim(stack, (7, 7, 2, 1), (1, 0, 2))[IDS[0], IDS[1]].sum()

    with pytest.raises(ValueError, match="used densely by broadcast_in_dim"):
        jaxops.sparse_grad(loss, True, row_axes=2)(normal(0, 7, 7, 2))


def test_a_prescribed_algorithm_for_a_product_is_followed():
    def model(t, i, w, v, m):
        return jnp.einsum("bld,bl->bd", t[i], w, precision=lax.DotAlgorithmPreset.F32_F32_F32)

    compare(model, params(), is_pooled=False)


def test_skip_zeros_keeps_a_row_in_which_zero_met_nan():
    def loss(table, weights, slopes):
        return jnp.sum((table[IDS] * weights[..., None]).sum(1) * slopes)

    weights = jnp.array([[0, 0, 0], [np.inf, 1, 1], [0, 1, 1]])
    args = normal(0, 9, 3), weights, jnp.array([[np.nan], [0], [1]])
    rows = jax.jit(jaxops.sparse_grad(loss, True, skip_zeros=True))(*args)
    assert listed(rows) == {1, 2, 3, 4, 6}
    assert_close(rows, jax.grad(loss)(*args), equal_nan=True)
