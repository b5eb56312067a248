"""Choosing the tables that take the dense step.

Under a stock optimizer, a table can be trained in two ways that give one run. The sparse step sorts
or hashes the ids, and visits their rows at random. The dense step adds the rows' gradients into an
array of zeros, and runs the optimizer over all the table, as optax would. A small table, a narrow
one or a large batch makes the dense step the cheaper.

The choice depends only on shapes and on the platform, so a resumed run makes the same one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxops.autodiff.rewritten import Site
from jaxops.autodiff.views import View

FORCED: bool | None = None
"""For tests and benchmarks: whether every table that has the choice takes the dense step."""


class Costs(NamedTuple):
    """The unit is the time in which the dense step reads and writes one value of one array."""

    fixed: float
    """What the sparse step costs a table, however few its ids."""
    per_id: float
    """What it costs to merge an id."""
    per_row: float
    """What it costs to visit a row at random, whatever its width."""
    per_value: float
    """What each value of the row and its slots adds to that visit."""
    per_pooled: float = 0
    """What the dense step pays for each value in a bag. On a GPU it makes a row for each id."""
    cached: float = math.inf
    """With more values than this in its gradient, the dense step costs twice as much."""


# These are fitted to the times of `benchmarks/run.py --parts choice`, on a CPU and on an H100.
_CPU = Costs(fixed=300_000, per_id=16, per_row=200, per_value=2, cached=2**23)
_ACCELERATOR = Costs(fixed=35_000_000, per_id=40, per_row=150, per_value=1.2, per_pooled=3)


def is_cheaper(
    table: View, sites: Sequence[Site], num_arrays: int, num_swept: int, platform: str
) -> bool:
    """Whether the dense step is, for a table that with its slots makes `num_arrays`.

    The ids are taken to be uniform, which is the sparse step's worst case. So a table is never much
    slower than under dense optax, though with very skewed ids it might have been faster still.
    """
    if FORCED is not None:
        return FORCED
    num_ids = sum(x.size for x in sites)
    if not isinstance(num_ids, int):  # It is symbolic, and may be small.
        return False
    costs, width = _CPU if platform == "cpu" else _ACCELERATOR, math.prod(table.row_shape)
    num_distinct = -table.num_rows * math.expm1(-num_ids / max(table.num_rows, 1))
    per_row = costs.per_row + costs.per_value * width * num_arrays
    sparse = costs.fixed + costs.per_id * num_ids + per_row * (num_distinct + num_swept)
    # The gradient is one more array.
    dense = table.size * (num_arrays + 1) * (1 if table.size <= costs.cached else 2)
    return dense + costs.per_pooled * width * sum(x.size for x in sites if x.num_bags) < sparse
