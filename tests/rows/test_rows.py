"""Each kernel that moves or sums rows equals its references and float64 NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops.rows.accumulator.drain import drain
from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch as KernelBatch
from jaxops.rows.merge_all import merge_in_order
from jaxops.rows.read import read_rows
from jaxops.rows.sum import sum_terms
from jaxops.rows.write import write_rows
from tests.back_ends import BackEnds, assert_same, kernels_in, needs_kernels
from tests.batches import DTYPES, Batch, batches, merged, padded, values_for
from tests.helpers import IS_EMULATING, sweep
from tests.reference import PAD, f64

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
each_dtype = pytest.mark.parametrize("dtype", sweep(DTYPES, DTYPES[:1]), ids=str)

READ, WRITE = BackEnds(read_rows), BackEnds(write_rows)
ADD = BackEnds(lambda table, ids, rows: add_rows(table, KernelBatch(ids, rows)))
MERGE = BackEnds(lambda ids, rows, n: merge_in_order(KernelBatch(ids, rows), n), 2)
DRAIN = BackEnds(lambda *args: drain(*args[:3], dtype=args[3]), 3)
SUM = BackEnds(lambda terms, dtype: sum_terms(terms, dtype=dtype), 1)


@each_dtype
@given(data=st.data())
def test_a_read_gives_the_nearest_row(dtype, data):
    table, ids, _ = data.draw(batches(dtype))
    for result in READ(table, ids):
        assert_same(result, table[np.clip(ids, 0, len(table) - 1)])


@each_dtype
@given(data=st.data())
def test_a_write_changes_only_the_rows_named(dtype, data):
    table, ids, rows = batch = data.draw(batches(dtype))
    is_first = np.isin(np.arange(len(ids)), np.unique(ids, return_index=True)[1])
    expected = table.copy()
    expected[ids[is_first & batch.is_real]] = rows[is_first & batch.is_real]
    for result in WRITE(table, np.where(is_first | ~batch.is_real, ids, PAD), rows):
        assert_same(result, expected)


def check_add(batch):
    ids, sums = merged(batch)
    expected = batch.table.copy()
    expected[ids] = f64(expected[ids]) + sums
    for result in ADD(*batch):
        assert_same(result, expected)


@each_dtype
@given(data=st.data())
def test_an_add_sums_repeats_and_rounds_once(dtype, data):
    check_add(data.draw(batches(dtype)))


@pytest.mark.sweep
@settings(max_examples=2)
@given(batches(DTYPES[0], [((140_000, 61), 3000), ((1_700_000, 5), 30_000)]))
def test_threads_share_an_add_to_a_large_table(batch):
    check_add(batch._replace(ids=np.resize(np.arange(-5, 900, dtype=np.int32), len(batch.ids))))


@each_dtype
@given(data=st.data())
def test_a_merge_lists_each_row_once_in_order_of_appearance(dtype, data):
    batch = data.draw(batches(dtype))
    ids, sums = merged(batch)
    length = len(batch.ids)
    expected = padded(ids, length, PAD), padded(sums.astype(np.float32), length, 0)
    for result in MERGE(batch.ids, batch.rows, len(batch.table)):
        assert_same((result.ids, result.values), expected)


@pytest.mark.sweep
@pytest.mark.skipif(IS_EMULATING, reason="this is the order of the CPU's sums")
def test_sums_that_depend_on_their_order_follow_the_batch():
    rng = np.random.default_rng(0)
    ids = rng.integers(2000, size=9000).astype(np.int32)
    table, rows = np.zeros((140_000, 64), np.float32), rng.standard_normal((9000, 64), np.float32)
    expected = table.copy()
    np.add.at(expected, ids, rows)
    assert_same(ADD(table, ids, rows)[-1], expected)
    result = MERGE(ids, rows, len(table))[-1]
    assert_same(result.values[result.ids != PAD], expected[merged(Batch(table, ids, rows))[0]])


@pytest.mark.sweep
@each_dtype
@given(st.sampled_from([(5,), (7, 3), (3000, 65), (33_000, 64)]), st.data())
@settings(max_examples=12)
def test_a_drain_divides_and_clears_the_first_rows(dtype, shape, data):
    sums, count = data.draw(values_for(shape, np.float32)), data.draw(st.integers(0, shape[0]))
    divisors = 2 ** np.resize(np.arange(3, dtype=np.float32), shape[0])
    left, means = sums.copy(), (f64(sums).T / divisors).T.astype(dtype)
    left[:count], means[count:] = 0, 0
    for result in DRAIN(sums, divisors, np.int32(count), dtype):
        assert_same(result, (left, means))


@each_dtype
@given(st.sampled_from([(1, (2**15,)), (6, (3, 11_111)), (11, (140_001,))]), st.data())
@settings(max_examples=8)
def test_a_sum_rounds_once(dtype, size, data):
    terms = [data.draw(values_for(size[1], dtype)) for _ in range(size[0])]
    for result in SUM(terms, dtype):
        assert_same(result, sum(map(f64, terms)).astype(dtype))


@needs_kernels
@pytest.mark.parametrize("dtype", sweep(DTYPES, always=DTYPES[:1]), ids=str)
def test_these_tests_reach_the_kernels(dtype):
    table, ids, rows = np.ones((600, 64), dtype), np.zeros(5, np.int32), np.ones((5, 64), dtype)
    for back_ends, args, names in [
        (READ, (table, ids), ["read"]),
        (WRITE, (table, ids, rows), ["write"]),
        (ADD, (table, ids, rows), ["add"]),
        (MERGE, (ids, rows, 9), ["group", "merge"]),
        (DRAIN, (rows.astype(np.float32), np.float32(ids + 1), np.int32(1), dtype), ["drain"]),
        (SUM, ([table, table], dtype), ["sum"]),
    ]:
        back_ends(*args)
        assert kernels_in(back_ends.native.lower(*args)) == names
        assert not kernels_in(back_ends.cpu.lower(*args))
        assert not kernels_in(back_ends.accelerator.lower(*args))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float64, np.complex64, np.int16, jnp.float8_e4m3fn])
def test_other_dtypes_use_the_reference(dtype):
    table, ids = np.ones((4, 2), dtype), np.array([3, PAD, 3], np.int32)
    rows = np.ones((3, 2), dtype)
    assert "add" not in kernels_in(ADD.native.lower(table, ids, rows))
    for result in ADD(table, ids, rows):
        np.testing.assert_array_equal(f64(result), [[1, 1]] * 3 + [[3, 3]])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_half_precision_value_is_widened_and_every_tie_rounded_to_even(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = halves.astype(np.float32)
    assert_same(SUM([halves], np.dtype(np.float32))[-1], wide)

    ordered = np.sort(f64(halves)[np.isfinite(wide)])
    ordered = np.append(ordered, 2 * ordered[-1] - ordered[-2])
    ties = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
    values = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_same(SUM([values], dtype)[-1], values.astype(dtype))
