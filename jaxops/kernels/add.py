"""Adding to rows of a table."""

from jaxops import _dtypes
from jaxops._types import Ids, Rows, Table
from jaxops.kernels import mesh
from jaxops.kernels.indexing import gather, scatter
from jaxops.kernels.merge import merge


def add_rows(table: Table, ids: Ids, rows: Rows) -> Table:
    """Adds to rows. Ids may repeat; a half-precision row is rounded once."""
    if _dtypes.wide(table.dtype) == table.dtype:
        return scatter(table, mesh.replicate(ids), "add", mesh.replicate(rows.astype(table.dtype)))
    ids, rows, _ = merge(ids, rows, table.shape[0])
    sums = gather(table, ids).astype(rows.dtype) + rows
    return scatter(table, ids, "set", sums.astype(table.dtype))
