"""The kernels that pool, take pooled gradients or round equal their references and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch
from jaxops.rows.merge_all import merge_in_order
from jaxops.rows.pool import pool
from jaxops.rows.round import round_rows
from tests import batches, reference
from tests.back_ends import BackEnds, assert_same
from tests.batches import DTYPES, ids_for, values_for
from tests.helpers import sweep
from tests.reference import PAD, f64

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
each_dtype = pytest.mark.parametrize("dtype", sweep(DTYPES, DTYPES[:1]), ids=str)

# The table's shape, the number of bags and their length. The last is shared among threads.
SIZES = [
    ((9, 3), 4, 0),
    ((5,), 3, 2),
    ((60, 4), 9, 4),
    ((40, 91), 7, 5),
    ((30, 2, 32), 1, 9),
    ((900, 64), 700, 6),
]


def pool_and_pull_back(table, ids, weights, bags, cotangent):
    num_bags = None if bags is None else len(cotangent)
    sums, pull_back = jax.vjp(lambda w: pool(table, ids, w, bags, num_bags), weights)
    return sums, pull_back(cotangent)[0]


POOL, ROUND = BackEnds(pool_and_pull_back), BackEnds(round_rows)
MERGE_AND_ADD = BackEnds(
    lambda table, batch: (merge_in_order(batch, len(table)), add_rows(table, batch))
)


@st.composite
def bagged(draw, dtype):
    """A table, ids, their bags and weights, and a row for each bag."""
    shape, num_bags, length = draw(st.sampled_from(SIZES))
    count = num_bags * length
    weights = np.nan_to_num(draw(values_for((count,), np.float32)), posinf=0, neginf=0)
    bags = draw(ids_for(num_bags, count))
    return (
        draw(values_for(shape, dtype)),
        draw(ids_for(shape[0], count)),
        np.sort(bags) if draw(st.booleans()) else bags,
        weights if draw(st.booleans()) else None,
        draw(values_for((num_bags, *shape[1:]), np.float32)),
    )


@each_dtype
@given(data=st.data(), is_ragged=st.booleans())
def test_pooling_and_the_gradient_of_its_weights(dtype, data, is_ragged):
    table, ids, bags, weights, cotangent = data.draw(bagged(dtype))
    cotangent, shape = np.nan_to_num(cotangent, posinf=0, neginf=0), ids.shape
    if not is_ragged:
        shape = (len(cotangent), len(ids) // len(cotangent))
        bags = np.repeat(np.arange(shape[0]), shape[1])
    sums = reference.embedding_bag(table, ids, weights, bags, len(cotangent), "sum")
    dots = np.zeros(len(ids))
    for i in np.flatnonzero((ids >= 0) & (ids < len(table)) & (bags >= 0) & (bags < len(sums))):
        dots[i] = np.sum(f64(table[ids[i]]) * cotangent[bags[i]])
    own_weights = None if weights is None else weights.reshape(shape)
    for result in POOL(
        table, ids.reshape(shape), own_weights, bags if is_ragged else None, cotangent
    ):
        np.testing.assert_array_equal(result[0], sums)
        if weights is not None:
            np.testing.assert_array_equal(result[1].ravel(), dots)


@pytest.mark.sweep
@each_dtype
@given(data=st.data())
def test_a_gradient_in_bags_merges_and_adds_as_its_expansion_does(dtype, data):
    table, ids, bags, weights, values = data.draw(bagged(dtype))
    has_bag = (bags >= 0) & (bags < len(values))
    rows = values[np.where(has_bag, bags, 0)].T * (1 if weights is None else weights)
    distinct, sums = batches.merged(batches.Batch(table, ids, np.where(has_bag, rows, 0).T))
    expected = table.copy()
    expected[distinct] = f64(table[distinct]) + sums
    for merged, added in MERGE_AND_ADD(table, Batch(ids, values, bags, weights)):
        np.testing.assert_array_equal(merged.ids, batches.padded(distinct, len(ids), PAD))
        np.testing.assert_array_equal(merged.values, batches.padded(sums, len(ids), 0))
        np.testing.assert_array_equal(f64(added), f64(expected))


@pytest.mark.parametrize("dtype", sweep(DTYPES[1:], always=DTYPES[1:2]), ids=str)
@given(
    data=st.data(), key=st.integers(-(2**31), 2**31 - 1), scale=st.sampled_from([1e-6, 0.01, 3e3])
)
def test_rounding_gives_the_same_bits_on_every_back_end(dtype, data, key, scale):
    table, ids, rows = batch = data.draw(batches.batches(dtype))
    update = rows.astype(np.float32) * np.float32(scale)
    first, *others = (x[batch.is_real] for x in ROUND(table, ids, update, jnp.int32(key)))
    for other in others:
        np.testing.assert_array_equal(other, first)
    new = table[ids[batch.is_real]].astype(np.float32) + first
    assert_same(new.astype(dtype).astype(np.float32), new)


def test_bfloat16_rounds_alike_where_the_lost_bits_of_the_sum_decide():
    # That happens to a few values in a million. Powers of two have a smaller gap below them.
    rng, shape = np.random.default_rng(0), (16_384, 150)
    old = rng.choice([-1, 1], shape) * rng.choice([1, 1.5, 255 / 128], shape)
    scales = 2.0 ** rng.integers(-100, 100, (len(old), 1))
    update = rng.standard_normal(shape) * 2.0 ** rng.integers(-26, 4, shape) * scales
    table, ids = (old * scales).astype(jnp.bfloat16), np.arange(len(old), dtype=np.int32)
    first, *others = ROUND(table, ids, update.astype(np.float32), jnp.int32(7))
    assert_same(others, [first] * len(others))
