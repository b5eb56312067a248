"""Setting rows of tables to a few values in turn, without making a row for each id."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids, Rows, Table
from jaxops.backends.kernel import Kernel, can_move
from jaxops.rows.group import group
from jaxops.rows.indexing import PAD, gather, scatter
from jaxops.rows.stacks import row_axes_of


def fill_rows(tables: Sequence[Table], ids: Ids, values: Sequence[Rows]) -> list[Table]:
    """In each table, the j-th id gets row `j % k` of its `k` values. Of repeats, the last wins."""
    backwards = group(ids[::-1], None)
    from_end = lax.iota(jnp.int32, ids.shape[0])
    last = ids.shape[0] - 1 - scatter(jnp.full_like(ids, PAD), backwards.target, "min", from_end)
    return [
        _KERNEL(backwards.ids, last, table, ids, rows.astype(table.dtype))[0]
        for table, rows in zip(tables, values, strict=True)
    ]


def _reference(distinct: Ids, last: Ids, table: Table, ids: Ids, values: Rows) -> list[Table]:
    return [scatter(table, distinct, "set", gather(values, last % values.shape[0]))]


_KERNEL = Kernel(
    "fill",
    reference=_reference,
    result_types=lambda distinct, last, table, ids, values: [table],
    accepts=lambda table, ids, values: can_move(table),
    stacks=lambda table, ids, values: {0: row_axes_of(table, values)},
    in_place=lambda *_: {0: 0},
    num_spared=2,
)
