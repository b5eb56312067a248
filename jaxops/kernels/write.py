"""Overwriting rows of a table."""

from jaxops._types import Ids, Rows, Table
from jaxops.kernels.indexing import scatter
from jaxops.kernels.primitive import Kernel, can_move
from jaxops.kernels.stacks import row_axes_of


def write_rows(table: Table, ids: Ids, rows: Rows) -> Table:
    """Overwrites the rows of distinct ids."""
    return _KERNEL(table, ids, rows.astype(table.dtype))[0]


_KERNEL = Kernel(
    "write",
    reference=lambda table, ids, rows: [scatter(table, ids, "set", rows)],
    result_types=lambda table, ids, rows: [table],
    accepts=lambda table, ids, rows: can_move(table),
    stacks=lambda table, ids, rows: {0: row_axes_of(table, rows)},
    in_place=lambda *_: {0: 0},
)
