"""Overwriting rows of a table."""

from jaxops._types import Ids, Rows, Table
from jaxops.kernels.indexing import scatter


def write_rows(table: Table, ids: Ids, rows: Rows) -> Table:
    """Overwrites the rows of distinct ids."""
    return scatter(table, ids, "set", rows.astype(table.dtype))
