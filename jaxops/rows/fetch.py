"""Saying ahead of time which rows of some tables a program is going to use."""

from jaxops._types import Ids, Table
from jaxops.lowering.operation import operation


@operation("fetch", lambda tables, ids, row_axes: tables)
def fetch_rows(tables: list[Table], ids: Ids, *, row_axes: int) -> list[Table]:
    """The tables, which have one shape, unchanged. No result depends on the ids being right.

    If the tables are in the host's memory, these rows come to the device, once each.
    """
    return tables
