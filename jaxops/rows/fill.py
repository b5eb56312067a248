"""Setting rows of tables to a few values in turn, without making a row for each id."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids, Rows, Table
from jaxops.lowering.cumulative import running_sum
from jaxops.lowering.operation import Operation
from jaxops.rows.group import group
from jaxops.rows.indexing import PAD, gather, is_row, scatter
from jaxops.rows.stacks import count_rows, row_axes_of

_T = TypeVar("_T")


def fill_rows(tables: Sequence[Table], ids: Ids, values: Sequence[Rows]) -> list[Table]:
    """In each table, the j-th of the ids that name a row gets row `j % k` of its `k` values.

    Of repeats, the last wins.
    """
    return FILL(ids, *tables, *(x.astype(t.dtype) for t, x in zip(tables, values, strict=True)))


def with_values(arrays: Sequence[_T]) -> list[tuple[_T, _T]]:
    """Each table with its values, given all the tables and then all the values."""
    return list(zip(arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :], strict=True))


def in_turns(ids: Ids, table: Table, values: Rows) -> tuple[Ids, Ids]:
    """The distinct ids, and for each, how many ids name a row before its last position."""
    backwards = group(ids[::-1], None, may_have_gaps=True)
    from_end = lax.iota(jnp.int32, ids.shape[0])
    last = ids.shape[0] - 1 - scatter(jnp.full_like(ids, PAD), backwards.target, "min", from_end)
    num_rows = count_rows(table.shape, row_axes_of(table, values))
    return backwards.ids, gather(running_sum(is_row(ids, num_rows)) - 1, last)


def _reference(ids: Ids, *arrays: jax.Array) -> list[Table]:
    distinct, turns = in_turns(ids, *with_values(arrays)[0])
    return [
        scatter(table, distinct, "set", gather(values, turns % values.shape[0]))
        for table, values in with_values(arrays)
    ]


FILL = Operation(
    "fill",
    reference=_reference,
    result_types=lambda ids, *arrays: [table for table, _ in with_values(arrays)],
)
