"""Large batches, which the kernel deals out among its threads, in rows of every kind of width."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops.engine.rule import Change, Job
from jaxops.engine.update import update_table
from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch
from jaxops.rows.pool import pool
from jaxops.rows.read import read_rows
from tests import reference
from tests.back_ends import BackEnds, assert_same
from tests.batches import DTYPES, ids_for, values_for
from tests.helpers import all_pairs, assert_close, normal, sweep
from tests.reference import PAD, f64

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")

LENGTH, NUM_BAGS = 36_000, 4500
# With few rows for the batch, ids index an array. With many, they are hashed. Threads share out
# the rows of a table of over 4 MiB.
FLOAT32, BFLOAT16, FLOAT16 = DTYPES
TABLES = [
    *((5000, width, FLOAT32) for width in (1, 4, 8, 16, 64)),
    *((150_000, width, FLOAT32) for width in (2, 3, 8)),
    *((1_100_000, width, FLOAT32) for width in (1, 4)),
    (5000, 1, BFLOAT16),
    (5000, 16, BFLOAT16),
    (5000, 16, FLOAT16),
    (150_000, 1, FLOAT16),
]
CASES = {"{} x {}, {}".format(*table): table for table in TABLES}
each_case = pytest.mark.parametrize("name", sweep(CASES, always=["150000 x 2, float32"]))


def rule(grad, rows):
    visits = rows["visits"] + 1
    table = rows["table"].astype(jnp.float32) * visits[:, None] + grad
    return Change({"table": table.astype(rows["table"].dtype), "visits": visits})


def every_kernel(table, batch, segments):
    arrays = {"table": table, "visits": jnp.ones(len(table))}
    updated = update_table(rule, Job(batch, table.shape[:1], arrays))
    pooled = pool(table, batch.ids, batch.weights, segments, NUM_BAGS)
    return updated.tables, add_rows(table, batch), read_rows(table, batch.ids), pooled


EVERY_KERNEL = BackEnds(every_kernel)


@each_case
@given(data=st.data())
@settings(max_examples=settings().max_examples // 8)
def test_each_row_gets_its_whole_gradient_once(name, data):
    num_rows, width, dtype = CASES[name]
    table, ids = (
        data.draw(values_for((num_rows, width), dtype)),
        data.draw(ids_for(num_rows, LENGTH)),
    )
    bags = weights = None
    rows = values = data.draw(values_for((LENGTH, width), np.float32))
    if data.draw(st.booleans()):
        bags, values = data.draw(ids_for(NUM_BAGS, LENGTH)), values[:NUM_BAGS]
        weights = np.resize(np.float32([1, -0.5, 0, 2, 1]), LENGTH)
        has_bag = (bags >= 0) & (bags < NUM_BAGS)
        rows = np.where(has_bag[:, None], weights[:, None] * values[bags * has_bag], 0)
    is_real, sums = (ids >= 0) & (ids < num_rows), np.zeros(table.shape)
    np.add.at(sums, ids[is_real], rows[is_real])
    is_listed = np.isin(np.arange(num_rows), ids)

    def plus_sums(factor):
        return np.where(is_listed[:, None], factor * f64(table) + sums, table).astype(dtype)

    updated = {"table": plus_sums(2), "visits": 1 + is_listed.astype(np.float32)}
    segments = data.draw(ids_for(NUM_BAGS, LENGTH))
    if data.draw(st.booleans()):
        segments.sort()
    pooled = reference.embedding_bag(table, ids, weights, segments, NUM_BAGS, "sum")
    expected = (
        updated,
        plus_sums(1),
        table[np.clip(ids, 0, num_rows - 1)],
        pooled.astype(np.float32),
    )
    for result in EVERY_KERNEL(table, Batch(ids, values, bags, weights), segments):
        assert_same(result, expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("num_rows", "width", "has_weights"),
    [*all_pairs([5000, 600_000], [2, 16], [False, True]), (5000, 64, False), (5000, 64, True)],
)
def test_sums_that_depend_on_their_order_follow_the_batch(num_rows, width, has_weights):
    rng, weights = np.random.default_rng(0), np.ones(LENGTH, np.float32) if has_weights else None
    ids = rng.integers(5000, size=LENGTH, dtype=np.int32) * (num_rows // 5000)
    table = np.zeros((num_rows, width), np.float32)
    rows, expected = rng.standard_normal((LENGTH, width), np.float32), table.copy()
    np.add.at(expected, ids, rows)
    updated, added, *_ = EVERY_KERNEL(table, Batch(ids, rows, None, weights), ids)[-1]
    assert_same((updated["table"], added), (expected, expected))


@pytest.mark.parametrize("width", sweep([2, 16], always=[2]))
def test_ascending_bags_may_be_empty_or_very_long_or_lie_between_padding(width):
    rng = np.random.default_rng(0)
    lengths = rng.choice([0, 1, 5], NUM_BAGS + 1)
    lengths[[0, 1, -2]], lengths[NUM_BAGS // 2] = (7, 0, 0), 20_000
    segments = np.full(LENGTH, PAD, np.int32)
    segments[: lengths.sum()] = np.repeat(np.arange(-1, NUM_BAGS), lengths)
    ids = rng.integers(5000, size=LENGTH, dtype=np.int32)
    table = rng.integers(-32, 33, (5000, width)).astype(np.float32)
    expected = reference.embedding_bag(table, ids, None, segments, NUM_BAGS, "sum")
    for *_, pooled in EVERY_KERNEL(table, Batch(ids, table[ids]), segments):
        assert_same(pooled, expected.astype(np.float32))


def test_what_xla_computes_for_each_row_reaches_that_row():
    """Only the tables are results, but XLA's values come in the order of the merged ids."""

    def step(table, ids):
        def by_tanh(grad, rows):
            return Change({"table": jnp.tanh(rows["table"]) + grad})

        batch = Batch(ids, jnp.zeros((LENGTH, 2)))
        return update_table(by_tanh, Job(batch, table.shape[:1], {"table": table})).tables["table"]

    table, ids = (
        normal(0, 5000, 2),
        np.random.default_rng(0).integers(5000, size=LENGTH, dtype="i4"),
    )
    for result in BackEnds(step)(table, ids):
        assert_close(result, table.at[ids].set(np.tanh(table)[ids]))
