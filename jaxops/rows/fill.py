"""Setting rows of tables to a few values in turn, without making a row for each id."""

import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids, Rows, Table
from jaxops.lowering.cumulative import running_sum
from jaxops.lowering.operation import operation
from jaxops.rows.group import group
from jaxops.rows.indexing import PAD, gather, is_row, scatter
from jaxops.rows.stacks import count_rows, row_axes_of
from jaxops.rows.write import write_rows


@operation("fill", lambda ids, tables, values: tables)
def fill_rows(ids: Ids, tables: list[Table], values: list[Rows]) -> list[Table]:
    """In each table, the j-th of the ids that name a row gets row `j % k` of its `k` values.

    Of repeats, the last wins. The values have their table's dtype.
    """
    distinct, turns = in_turns(ids, tables[0], values[0])
    return [
        write_rows(table, distinct, gather(rows, turns % rows.shape[0]))
        for table, rows in zip(tables, values, strict=True)
    ]


def in_turns(ids: Ids, table: Table, values: Rows) -> tuple[Ids, Ids]:
    """The distinct ids, and for each, how many ids name a row before its last position."""
    backwards = group(ids[::-1], None, may_have_gaps=True)
    from_end = lax.iota(jnp.int32, ids.shape[0])
    last = ids.shape[0] - 1 - scatter(jnp.full_like(ids, PAD), backwards.target, "min", from_end)
    num_rows = count_rows(table.shape, row_axes_of(table, values))
    return backwards.ids, gather(running_sum(is_row(ids, num_rows)) - 1, last)
