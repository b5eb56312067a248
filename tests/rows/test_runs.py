"""The forms that an accelerator gets, at lengths on each side of their blocks' ends."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops.lowering.cumulative import running_max, running_sum
from jaxops.rows.batch import Batch
from jaxops.rows.merge_all import merge_all, merge_in_order
from jaxops.rows.runs import sum_by
from tests.back_ends import BackEnds, as_for_a_gpu, assert_same
from tests.helpers import assert_close, normal, spec, sweep
from tests.reference import PAD

SUM_BY = as_for_a_gpu(sum_by, 2)
MERGE_ALL = BackEnds(
    lambda batches, sizes, in_order: (
        list(map(merge_in_order, batches, sizes))
        if in_order
        else merge_all(batches, nums_rows=sizes)
    ),
    (1, 2),
)


def sums_of(ids, rows, count):
    sums, is_real = np.zeros((count, *rows.shape[1:]), rows.dtype), (ids >= 0) & (ids < count)
    with np.errstate(invalid="ignore"):
        np.add.at(sums, ids[is_real], rows[is_real])
    return sums


@pytest.mark.parametrize("length", sweep([1, 2, 32, 33, 512, 513, 9001], always=[33, 9001]))
@given(st.integers(0, 2**16), st.sampled_from([1, 2, 40, 3000]), st.sampled_from([0, 0.1, 1]))
def test_each_id_gets_the_sum_of_its_own_rows_only(length, seed, spread, share_dropped):
    rng = np.random.default_rng(seed)
    ids = (rng.zipf(1.2, length) % spread).astype(np.int32)
    ids = np.where(rng.random(length) < share_dropped, rng.choice([-1, 3000, PAD], length), ids)
    rows = rng.integers(-8, 9, (length, 3)).astype(np.float32)
    rows[rng.integers(length, size=3), [0, 1, 1]] = np.nan, np.inf, -np.inf
    assert_same(SUM_BY(ids.astype(np.int32), rows, 3000), sums_of(ids, rows, 3000))


def test_a_symbolic_length_may_be_any_length():
    (n,) = jax.export.symbolic_shape("n")
    export = jax.export.export(
        jax.jit(lambda ids, rows: sum_by(ids, rows, 5)),
        platforms=["cuda"],
        disabled_checks=[jax.export.DisabledSafetyCheck.platform()],
    )
    exported = export(spec(n, dtype="int32"), spec(n, 2))
    for length in (1, 700):
        ids, rows = np.arange(length, dtype=np.int32) % 3, np.ones((length, 2), np.float32)
        assert_same(exported.call(ids, rows), sums_of(ids, rows, 5))


def test_it_has_the_derivative_and_the_batching_of_a_plain_sum():
    ids, rows = np.int32([[2, 0, 2, PAD] * 10, [1, 1, -1, 0] * 10]), normal(0, 2, 40, 3)

    def slopes(total):
        return jax.vmap(jax.value_and_grad(lambda x, i: jnp.sin(total(i, x)).sum()))

    actual = as_for_a_gpu(slopes(lambda i, x: sum_by(i, x, 3)))(rows, ids)
    assert_close(actual, slopes(lambda i, x: jax.ops.segment_sum(x, i, 3))(rows, ids), atol=1e-5)


@pytest.mark.parametrize("in_order", sweep([True, False], always=[False]))
@given(st.integers(0, 2**16))
@settings(max_examples=5)
def test_batches_that_share_a_merge_keep_their_own_rows_and_their_own_limits(in_order, seed):
    rng, nums_rows = np.random.default_rng(seed), (9, 30, 20, None, 30)

    def batch(length, num_bags=None):
        ids = rng.integers(-2, 33, length, dtype=np.int32)
        values = rng.integers(-8, 9, (num_bags or length, 2)).astype(np.float32)
        return Batch(ids, values, num_bags and rng.integers(num_bags, size=length, dtype=np.int32))

    batches = [batch(50), batch(50, 7), batch(40), batch(50), batch(50, 7)]
    for results in MERGE_ALL(batches, nums_rows, in_order):
        for given_batch, count, result in zip(batches, nums_rows, results, strict=True):
            ids, values, bags = given_batch.ids, given_batch.values, given_batch.bags
            distinct = [x for x in dict.fromkeys(ids.tolist()) if 0 <= x < (count or PAD)]
            expected, listed = distinct + [PAD] * (len(ids) - len(distinct)), result.ids.tolist()
            assert listed == expected if in_order else sorted(listed) == sorted(expected)
            sums = sums_of(ids, values if bags is None else values[bags], 34)
            assert_same(result.values, sums[np.minimum(result.ids, 33)])  # Row 33 is zero.


def test_only_coalesce_pays_for_the_order_of_first_appearance():
    tx, table = jaxops.lazy(optax.sgd(1.0)), jnp.zeros(9)

    def update(ids):
        return tx.update(jaxops.RowSparse(ids, jnp.ones(5), (9,)), tx.init(table), table)[0]

    def num_sorts(fun):
        export = jax.export.export(jax.jit(fun), platforms=["cuda"])
        return export(ids).mlir_module().count("stablehlo.sort")

    ids = np.int32([7, 3, 3, 7, 8])
    assert num_sorts(lambda ids: update(ids).values) == 1
    listed, merged = as_for_a_gpu(
        lambda ids: (update(ids).indices, update(ids).coalesce().indices)
    )(ids)
    assert merged.tolist() == [x for x in listed.tolist() if x != PAD] + [PAD] * 2
    assert sorted(merged.tolist()) == [3, 7, 8, PAD, PAD]


@pytest.mark.parametrize("length", sweep([0, 1, 128, 129, 16_384, 16_513], always=[16_513]))
def test_running_sums_and_maxima(length):
    x = np.random.default_rng(0).integers(-999, 999, length, dtype=np.int32)
    x += np.arange(length, dtype=np.int32) - 9999
    sums, maxima = as_for_a_gpu(lambda x: (running_sum(x), running_max(x)))(x)
    assert_same((sums, maxima), (np.cumsum(x, dtype=np.int32), np.maximum.accumulate(x)))
