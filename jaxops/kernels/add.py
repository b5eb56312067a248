"""Adding to rows of a table."""

from jaxops import _dtypes
from jaxops._types import Ids, Rows, Table
from jaxops.kernels import mesh
from jaxops.kernels.indexing import scatter
from jaxops.kernels.merge import merge
from jaxops.kernels.primitive import Kernel, holds_floats
from jaxops.kernels.read import read_rows
from jaxops.kernels.write import write_rows


def add_rows(table: Table, ids: Ids, rows: Rows) -> Table:
    """Adds to rows. Ids may repeat; a half-precision row is rounded once."""
    return _KERNEL(table, ids, rows)[0]


def _reference(table: Table, ids: Ids, rows: Rows) -> list[Table]:
    if _dtypes.wide(table.dtype) == table.dtype:
        rows = mesh.replicate(rows.astype(table.dtype))
        return [scatter(table, mesh.replicate(ids), "add", rows)]
    ids, rows, _ = merge(ids, rows, table.shape[0])
    sums = read_rows(table, ids).astype(rows.dtype) + rows
    return [write_rows(table, ids, sums)]


_KERNEL = Kernel(
    "add",
    reference=_reference,
    result_types=lambda table, ids, rows: [table],
    accepts=lambda table, ids, rows: holds_floats(table, rows),
    in_place=lambda *_: {0: 0},
)
