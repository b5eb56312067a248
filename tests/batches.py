"""Tables and batches that reach every branch of a kernel."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from tests.reference import PAD

DTYPES = [np.dtype(x) for x in (jnp.float32, jnp.bfloat16, jnp.float16)]
# The table's shape and the number of ids. The last two are shared among threads.
SIZES = [
    ((9, 3), 0),
    ((9, 3), 1),
    ((5,), 7),
    ((40, 17), 33),
    ((70, 2), 300),
    ((900, 8), 60),
    ((30, 2, 32), 50),
    ((3, 1100), 5),
    ((5000, 65), 3000),
    ((9000, 64), 2500),
]


class Batch(NamedTuple):
    table: np.ndarray
    ids: np.ndarray
    rows: np.ndarray

    @property
    def is_real(self):
        return (self.ids >= 0) & (self.ids < len(self.table))


@st.composite
def ids_for(draw, num_rows, length):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    ids = rng.integers(draw(st.sampled_from([num_rows, min(num_rows, 3), 1])), size=length)
    strays = rng.choice([PAD, PAD - 1, num_rows, -1, -num_rows, -(2**31)], length)
    share = draw(st.sampled_from([0.2, 0, 1]))
    return np.where(rng.random(length) < share, strays, ids).astype(np.int32)


@st.composite
def values_for(draw, shape, dtype):
    """Multiples of 1/8, whose float32 sums are exact, and perhaps some that are not finite."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    special = rng.choice([np.nan, np.inf, -np.inf], shape)
    share = draw(st.sampled_from([0, 0.02]))
    return np.where(rng.random(shape) < share, special, rng.integers(-32, 33, shape) / 8).astype(
        dtype
    )


@st.composite
def batches(draw, dtype, sizes=SIZES):
    shape, length = draw(st.sampled_from(sizes))
    return Batch(
        draw(values_for(shape, dtype)),
        draw(ids_for(shape[0], length)),
        draw(values_for((length, *shape[1:]), dtype)),
    )


def merged(batch):
    """In float64, the distinct ids in order of first appearance, and the sum for each."""
    ids, rows = batch.ids[batch.is_real], batch.rows[batch.is_real].astype(np.float64)
    sums = np.zeros(batch.table.shape)
    with np.errstate(invalid="ignore"):
        np.add.at(sums, ids, rows)
    distinct = np.array(list(dict.fromkeys(ids.tolist())), np.int32)
    return distinct, sums[distinct]


def padded(x, length, fill):
    return np.concatenate([x, np.full((length - len(x), *x.shape[1:]), fill, x.dtype)])
