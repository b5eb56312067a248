"""Shapes come from short lists so that compilations are reused; values are free."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.reference import PAD

table_shapes = st.sampled_from([(6,), (5, 3), (4, 2, 2)])
shapes = st.one_of(st.just(()), table_shapes)


def floats(low, high):
    return st.floats(low, high, width=32, allow_subnormal=False)


def values(shape, low=-4, high=4):
    return arrays(np.float32, shape, elements=floats(low, high))


def exact_values(shape):
    """Multiples of 1/8, whose sums do not depend on their order."""
    return arrays(np.int32, shape, elements=st.integers(-32, 32)).map(
        lambda x: x.astype(np.float32) / 8
    )


def ids(num_rows, lengths=(0, 1, 7)):
    rows = st.sampled_from([*range(num_rows), PAD])
    return st.sampled_from(lengths).flatmap(lambda n: arrays(np.int32, n, elements=rows))


hyperparameters = st.tuples(floats(0, 1), floats(0, 1), floats(0, 1), floats(2**-4, 1))


@st.composite
def states(draw, shape, centered):
    state = {"var": draw(values(shape))}
    if centered:
        state["mg"] = draw(values(shape, -1, 1))
    return state | {"ms": draw(values(shape, 0, 4)), "mom": draw(values(shape))}


@st.composite
def sparse_problems(draw, row_values=exact_values):
    shape = draw(table_shapes)
    rows = draw(ids(shape[0]))
    state = draw(states(shape, draw(st.booleans())))
    return state, draw(hyperparameters), draw(row_values((len(rows), *shape[1:]))), rows
