"""An accumulator's hash table is saved with its state, so every back end must build the same."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops.rows.batch import Batch
from jaxops.sparse import held_rows
from tests.back_ends import BackEnds, assert_same, kernels_in, needs_kernels
from tests.batches import ids_for
from tests.reference import PAD


def _hold(held, ids):
    batch = Batch(ids, np.ones(len(ids), np.float32))
    location = held_rows.locate(held, batch, None)
    fits = location.size <= len(held.indices)
    held, positions = held_rows.add(held, location, batch, np.float32(1), fits)
    return held_rows.enter(held, location.groups.ids, positions, hashed=True)


HOLD = BackEnds(_hold)


@pytest.mark.sweep
@given(
    st.sampled_from([(1, 1), (16, 7), (2048, 700)]), st.sampled_from([40, 3000, PAD - 1]), st.data()
)
def test_every_back_end_holds_the_same_bits(sizes, num_rows, data):
    capacity, length = sizes
    held, counts = held_rows.empty(capacity, (), np.float32, np.float32), {}
    for _ in range(4):
        ids = data.draw(ids_for(num_rows, length))
        held, *others = HOLD(held, ids)
        for other in others:
            assert_same(other, held)
        real = ids[(ids >= 0) & (ids != PAD)].tolist()
        if len({*counts, *real}) <= capacity:
            for row in real:
                counts[row] = counts.get(row, 0) + 1
        assert held.indices[: held.size].tolist() == list(counts)
        assert held.values[: held.size].tolist() == list(counts.values())


@needs_kernels
def test_this_reaches_the_kernels():
    held = jax.eval_shape(lambda: held_rows.empty(4, (), np.float32, np.float32))
    lowered = HOLD.native.lower(held, np.zeros(3, np.int32))
    assert set(kernels_in(lowered)) == {"add", "find", "group", "insert", "read"}
