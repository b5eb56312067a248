"""Every back end finds each stale row once, and counts them exactly."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops.rows.stale import Query, stale_rows
from tests.back_ends import BackEnds
from tests.batches import ids_for
from tests.helpers import sweep
from tests.reference import PAD

# For each table, the shape of its stamps and its number of ids.
TABLES = {
    "one id": [((5,), 1)],
    "no ids": [((5,), 0), ((9,), 4)],
    "several tables": [((9,), 40), ((3, 700), 1024), ((100_000,), 4096), ((1,), 3)],
}
# A GPU's kernel lists them in no fixed order.
FIND = BackEnds(lambda queries: [(x.ids.sort(), x.number) for x in stale_rows(queries)])


@pytest.mark.parametrize("name", sweep(TABLES, always=["several tables"]))
@given(data=st.data())
@settings(max_examples=settings().max_examples // 3)
def test_each_stale_row_is_listed_once(name, data):
    queries, expected = [], []
    for shape, length in TABLES[name]:
        stamps = np.resize(np.int32(data.draw(st.lists(st.integers(0, 2), min_size=1))), shape)
        now, ids = np.int32(data.draw(st.integers(0, 3))), data.draw(ids_for(stamps.size, length))
        queries.append(Query(stamps, now, ids))
        expected.append(sorted({i for i in ids if 0 <= i < stamps.size and stamps.flat[i] != now}))
    for results in FIND(queries):
        for (ids, number), rows in zip(results, expected, strict=True):
            assert (ids[ids != PAD].tolist(), number) == (rows, len(rows))
