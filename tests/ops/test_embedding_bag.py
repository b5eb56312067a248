import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops import PAD, embedding_bag
from tests import reference, strategies
from tests.helpers import assert_close, listed, normal

TABLE = normal(0, 6, 3)
COMBINERS = ["sum", "mean", "sqrtn", "max"]


def slopes(fun, x):
    """Central differences in float64."""
    steps = 1e-6 * np.eye(x.size).reshape(x.size, *x.shape)
    x = reference.f64(x)
    return np.array([(fun(x + h) - fun(x - h)) / 2e-6 for h in steps]).reshape(x.shape)


@functools.cache
def outcomes(combiner, is_ragged):
    def loss(params, ids, bags, cotangent):
        table, weights = params
        options = {"segment_ids": bags, "num_bags": 3} if is_ragged else {}
        if not is_ragged:
            ids, weights = jax.tree.map(lambda x: x.reshape(3, 2), (ids, weights))
        pooled = embedding_bag(table, ids, weights, combiner=combiner, **options)
        return jnp.sum(pooled * cotangent), pooled

    makers = jax.grad, functools.partial(jaxops.sparse_grad, tables=(True, False))
    return jax.jit(lambda *args: [make(loss, has_aux=True)(*args) for make in makers])


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("combiner", COMBINERS)
@settings(max_examples=settings().max_examples * 2 // 3)
@given(
    ids=st.lists(st.sampled_from([*range(6), PAD, -1, 6]), min_size=6, max_size=6).map(np.int32),
    bags=strategies.ids(3, lengths=[6]),
    weights=st.none() | strategies.values(6, 0.5, 2),
)
@pytest.mark.sampled
def test_values_and_gradients_equal_numpy(combiner, is_ragged, ids, bags, weights):
    weights = None if combiner == "max" else weights
    bags, cotangent = bags if is_ragged else np.arange(6) // 2, np.asarray(normal(1, 3, 3))

    def pooled(table=TABLE, weights=weights):
        return reference.embedding_bag(np.asarray(table), ids, weights, bags, 3, combiner)

    expected = (
        slopes(lambda t: np.sum(pooled(table=t) * cotangent), TABLE),
        None
        if weights is None
        else slopes(lambda w: np.sum(pooled(weights=w) * cotangent), weights),
    )
    dense, sparse = outcomes(combiner, is_ragged)((TABLE, weights), ids, bags, cotangent)
    for result in (dense, sparse):
        assert_close(result, (expected, pooled()), atol=1e-5)
    assert listed(sparse[0][0]) == set(ids[(ids >= 0) & (ids < 6) & (bags != PAD)].tolist())


def test_a_mean_shares_each_bags_gradient_among_its_ids():
    def loss(table):
        ids, bags = [1, 4, 4, 2, 0], [0, 0, 2, 2, 2]
        return embedding_bag(table, ids, combiner="mean", segment_ids=bags, num_bags=4).sum()

    expected = np.array([1 / 3, 1 / 2, 1 / 3, 0, 5 / 6])
    assert_close(jaxops.sparse_grad(loss, True)(jnp.ones(5)), expected)


@pytest.mark.parametrize("combiner", COMBINERS[:3])
def test_padding_hides_its_weight_and_a_divisor_of_zero_gives_zero(combiner):
    def total(table, weights):
        return embedding_bag(table, [[PAD, PAD], [1, 2]], weights, combiner=combiner).sum()

    weights = jnp.array([[np.nan, np.inf], [0, 0]])
    value, grads = jax.value_and_grad(total, (0, 1))(TABLE.at[-1].set(np.nan), weights)
    assert value == 0
    assert all(np.isfinite(x).all() for x in grads)


@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize("shape", [(0, 2), (2, 0), (2,), (2, 1, 2)])
@pytest.mark.sampled
def test_ids_of_any_shape(combiner, shape):
    def loss(table):
        pooled = embedding_bag(table, np.ones(shape, int), combiner=combiner)
        return pooled.sum(), pooled

    rows, pooled = jax.jit(jaxops.sparse_grad(loss, True, has_aux=True))(TABLE)
    assert pooled.shape == (*shape[:-1], 3)
    assert_close(rows, jax.jit(jax.grad(loss, has_aux=True))(TABLE)[0])


def test_half_precision_is_summed_in_float32():
    pooled = embedding_bag(jnp.ones(2, jnp.bfloat16), np.zeros(1024, int))
    assert (pooled.dtype, pooled) == (jnp.bfloat16, 1024)


def test_vmap_and_second_derivatives():
    ids, weights = jnp.array([[[0, 1]], [[5, 5]]]), normal(2, 2, 1, 2)

    def curvature(bag):
        def loss(table, weights):
            return jnp.sin(jax.vmap(bag, (None, 0, 0))(table, ids, weights)).sum()

        return jax.jit(jax.hessian(loss, (0, 1)))(TABLE, weights)

    assert_close(curvature(embedding_bag), curvature(lambda t, i, w: (t[i] * w[..., None]).sum(1)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"combiner": "avg"}, ValueError, "combiner must be one of"),
        ({"combiner": "max", "weights": [1.0, 1.0]}, ValueError, "takes no weights"),
        ({"weights": [1.0]}, ValueError, r"weights has shape \(1,\)"),
        ({"weights": [1j, 1j]}, TypeError, "weights must be real"),
        ({"ids": 1}, ValueError, "axis to pool over"),
        ({"ids": [0.5]}, TypeError, "ids must"),
        ({"ids": [[0, 6]]}, ValueError, r"ids must be in \[0, 6\)"),
        ({"table": np.ones(6, int)}, TypeError, "real floats"),
        ({"table": 1.0}, ValueError, "rank 1 or more"),
        ({"segment_ids": [0, 0]}, ValueError, "go together"),
        ({"segment_ids": [0], "num_bags": 2}, ValueError, "segment_ids"),
        ({"segment_ids": [0, 2], "num_bags": 2}, ValueError, r"segment_ids must be in \[0, 2\)"),
        ({"segment_ids": [0, 0], "num_bags": -1}, ValueError, "num_bags"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        embedding_bag(**{"table": TABLE, "ids": [0, 1]} | options)


def test_a_traced_number_of_bags_is_refused():
    with pytest.raises(TypeError, match="num_bags must be a static"):
        jax.jit(lambda n: embedding_bag(TABLE, [0], segment_ids=[0], num_bags=n))(2)
