import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import checkify
from jax.sharding import AxisType

import jaxops
from jaxops import PAD, embedding_bag
from tests import reference, strategies
from tests.back_ends import BackEnds
from tests.helpers import assert_close, listed, make_mesh, normal, sweep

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
@pytest.mark.parametrize("combiner", sweep(COMBINERS, always=["mean", "max"]))
@settings(max_examples=settings().max_examples * 2 // 3)
@given(
    ids=st.lists(st.sampled_from([*range(6), PAD, -1, 6]), min_size=6, max_size=6).map(np.int32),
    bags=strategies.ids(3, lengths=[6]),
    weights=st.none() | strategies.values(6, 0.5, 2),
)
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


@pytest.mark.parametrize("combiner", sweep(COMBINERS, always=["sum"]))
@pytest.mark.parametrize("shape", [(0, 2), (2, 0), (2,), (2, 1, 2)])
def test_ids_of_any_shape(combiner, shape):
    def loss(table):
        pooled = embedding_bag(table, np.ones(shape, int), combiner=combiner)
        return pooled.sum(), pooled

    rows, pooled = jax.jit(jaxops.sparse_grad(loss, True, has_aux=True))(TABLE)
    assert pooled.shape == (*shape[:-1], 3)
    assert_close(rows, jax.jit(jax.grad(loss, has_aux=True))(TABLE)[0])


@pytest.mark.parametrize("length", [1, 2])
def test_negative_zeros_sum_to_zero_on_every_back_end(length):
    table, ids = jnp.full((3, 2), -0.0), np.ones((4, length), np.int32)
    for pooled in BackEnds(embedding_bag)(table, ids):
        assert not np.signbit(pooled).any()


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
        ({"offsets": [0, 2, 1]}, ValueError, "never fall, but entry 2 is 1, after 2"),
        ({"offsets": [0, 3]}, ValueError, r"offsets must be in \[0, 2\].* entry 1 is 3"),
        ({"offsets": [-1, 2]}, ValueError, r"offsets must be in \[0, 2\].* entry 0 is -1"),
        ({"offsets": [0, 2**32 + 1]}, ValueError, r"offsets must be in \[0, 2\]"),
        ({"offsets": []}, ValueError, "end of the last, but has 0 entries"),
        ({"offsets": [0, 1], "num_bags": 2}, ValueError, "has 2 entries for num_bags=2"),
        ({"offsets": [0.0, 2.0]}, TypeError, "offsets must hold integers"),
        ({"offsets": [[0, 2]]}, ValueError, "offsets must be a vector"),
        ({"offsets": [0, 2], "ids": [[0, 1]]}, ValueError, "ids must be a vector"),
        ({"offsets": [0, 2], "segment_ids": [0, 0]}, ValueError, "not both"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        embedding_bag(**{"table": TABLE, "ids": [0, 1]} | options)


def test_a_traced_number_of_bags_is_refused():
    with pytest.raises(TypeError, match="num_bags must be a static"):
        jax.jit(lambda n: embedding_bag(TABLE, [0], segment_ids=[0], num_bags=n))(2)


@pytest.mark.parametrize("size", sweep([1e-25, 1e25], always=[1e-25]))
@pytest.mark.parametrize("combiner", ["mean", "sqrtn"])
@pytest.mark.parametrize("options", [{}, {"offsets": [0, 2]}], ids=["rows", "offsets"])
def test_a_mean_does_not_depend_on_the_size_of_its_weights(size, combiner, options):
    def loss(params):
        table, weights = params
        return embedding_bag(table, [1, 3], weights, combiner=combiner, **options).sum()

    grad_fn = jax.jit(jaxops.value_and_sparse_grad(loss, (True, False)))
    value, (rows, slopes) = grad_fn((jnp.arange(5.0), jnp.full(2, size)))
    share = 0.5 if combiner == "mean" else 0.5**0.5
    expected = 4 * share, np.array([0, share, 0, share, 0]), np.array([-share, share])
    assert_close((value, rows, slopes * size), expected)


@functools.cache
def with_offsets(combiner):
    def loss(params, ids, offsets):
        pooled = embedding_bag(params[0], ids, params[1], combiner=combiner, offsets=offsets)
        return jnp.sum(pooled * normal(1, 3, 3)), pooled

    return jax.jit(jaxops.sparse_grad(loss, (True, False), has_aux=True))


@pytest.mark.parametrize("combiner", sweep(COMBINERS, always=["mean"]))
@given(
    ids=strategies.ids(6, lengths=[6]),
    offsets=st.lists(st.integers(-2, 8), min_size=4, max_size=4).map(np.int32),
    weights=strategies.values(6, 0.5, 2),
)
def test_traced_offsets_are_clipped_and_never_fall(combiner, ids, offsets, weights):
    weights, bags = None if combiner == "max" else weights, np.full(6, PAD, np.int32)
    for bag, (start, end) in enumerate(
        itertools.pairwise(np.maximum.accumulate(offsets.clip(0, 6)))
    ):
        bags[start:end] = bag
    grads, pooled = with_offsets(combiner)((TABLE, weights), ids, offsets)
    assert_close(
        pooled,
        reference.embedding_bag(np.asarray(TABLE), ids, weights, bags, 3, combiner),
        atol=1e-5,
    )
    assert_close(
        grads,
        outcomes(combiner, True)((TABLE, weights), ids, bags, normal(1, 3, 3))[0][0],
        atol=1e-5,
    )
    assert listed(grads[0]) == set(ids[bags != PAD].tolist()) - {PAD}


@pytest.mark.parametrize(
    ("ids", "offsets", "expected"),
    [
        ([1, 2, 3, 4, 9, 9], [0, 2, 2, 4], [3, 0, 7]),
        ([1, 2, 3], np.uint8([1, 3]), [5]),
        ([1, 2], [0], []),
        ([], [0, 0], [0]),
    ],
)
def test_ids_outside_the_offsets_are_in_no_bag(ids, offsets, expected):
    pooled = embedding_bag(jnp.arange(10.0), ids, offsets=offsets, num_bags=len(expected))
    assert pooled.tolist() == expected


@pytest.mark.parametrize(("offsets", "message"), [([0, 3], "must be in"), ([2, 1], "never fall")])
def test_checkify_reports_traced_offsets_that_are_wrong(offsets, message):
    checked = jax.jit(checkify.checkify(lambda x: embedding_bag(TABLE, [0, 1], offsets=x)))
    assert message in checked(jnp.array(offsets))[0].get()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_offsets_and_weights_on_a_mesh(kind):
    def pooled(table, ids, weights, offsets):
        return embedding_bag(table, ids, weights, combiner="mean", offsets=offsets)

    args = normal(0, 8, 3), jnp.arange(8)[::-1], 1 + normal(1, 8) ** 2, jnp.array([1, 3, 3, 7])
    expected = pooled(*args)
    with jax.set_mesh(make_mesh((4,), ("x",), (kind,))):
        assert_close(jax.jit(pooled)(*jax.device_put(args, jax.P("x"))), expected)
