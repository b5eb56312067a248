"""Choosing the tables that take the dense step.

Under a stock optimizer, a table can be trained in two ways that give one run. The sparse step sorts
or hashes the ids, and visits their rows at random. The dense step adds the rows' gradients into an
array of zeros, and runs the optimizer over all the table, as optax would. A small table, a narrow
one or a large batch makes the dense step the cheaper.

The choice depends only on shapes and on the platform, so a resumed run makes the same one.
"""

import math
from typing import NamedTuple

from jaxops.autodiff.views import View

FORCED: bool | None = None
"""For tests and benchmarks: whether every table that has the choice takes the dense step."""


class Costs(NamedTuple):
    """What the sparse step costs more than the dense one's lookups and sums do.

    The unit is the time in which the dense step reads and writes one value of one array.
    """

    fixed: float
    per_id: float
    per_value: float
    """For each value of a row that is touched, in the table or in a slot."""


# `python benchmarks/run.py --parts choice` times both steps, and shows what these choose.
_CPU = Costs(fixed=50_000, per_id=40, per_value=2)
_ACCELERATOR = Costs(fixed=10_000_000, per_id=40, per_value=2)


def is_cheaper(table: View, num_ids: int, num_arrays: int, platform: str) -> bool:
    """Whether the dense step is, for a table that with its slots has `num_arrays`."""
    if FORCED is not None:
        return FORCED
    if not isinstance(num_ids, int):  # It is symbolic, and may be small.
        return False
    costs, width = _CPU if platform == "cpu" else _ACCELERATOR, math.prod(table.row_shape)
    touched = min(num_ids, table.num_rows) * width * num_arrays
    sparse = costs.fixed + costs.per_id * num_ids + costs.per_value * touched
    # The dense gradient is one more array.
    return table.num_rows * width * (num_arrays + 1) < sparse
