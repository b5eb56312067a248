"""Summing the rows of equal ids in an order that is fixed, on any device.

A GPU's scatter-add takes its rows in whatever order its threads arrive. Devices that each add the
same batch to their own copy of a table would then differ in the last bits, and with nothing to pull
them back, drift apart. So off the CPU, the ids are sorted, which puts equal ones in a *run*, and
each row gets the sum from itself to the end of its run:

    ids 3 3 3 7 7    rows a b c d e    give a+b+c b+c c d+e e

A row first sums what is in its own block. The blocks' first rows then make a shorter list of runs,
which is treated in the same way. So the work has no loop, and is the same however often ids repeat.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops._types import Aval, Ids, Rows, Table
from jaxops.lowering.operation import ACCELERATORS, Implementation, operation
from jaxops.rows.indexing import PAD, gather, is_row, per_row, scatter
from jaxops.rows.stacks import count_rows, row_axes_of
from jaxops.sharding import mesh

# Each row costs as many additions as its block has rows. A short list is one block.
_BLOCK, _LAST_BLOCK = 16, 32


def sum_runs(ids: Ids, rows: Rows, num_rows: int | None) -> tuple[Ids, Rows]:
    """At the start of each run, its id and the sum of its rows. Every other id is `PAD`."""
    length = ids.shape[0]
    ids = jnp.where(is_row(ids, num_rows), ids, PAD)
    ids, origins = lax.sort_key_val(ids, lax.iota(jnp.int32, length))
    is_start = ids != jnp.pad(ids, (1, 0), constant_values=PAD)[:length]
    bound = PAD if jax.export.is_symbolic_dim(length) else length
    return jnp.where(is_start, ids, PAD), _to_ends(ids, gather(rows, origins), bound)


def _to_ends(ids: Ids, rows: Rows, bound: int) -> Rows:
    """The sum from each row to the end of its run. There are at most `bound` rows."""
    length, size = ids.shape[0], max(bound, 1) if bound <= _LAST_BLOCK else _BLOCK
    count = (length + size - 1) // size

    def blocks(x: jax.Array, fill: int) -> jax.Array:
        widths = [(0, count * size - length)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, widths, constant_values=fill).reshape(count, size, *x.shape[1:])

    def only(is_kept: jax.Array, rows: Rows) -> Rows:
        return jnp.where(per_row(is_kept, rows), rows, 0)

    ids, rows = blocks(ids, PAD), blocks(rows, 0)
    is_term = (ids[:, :, None] == ids[:, None]) & jnp.tri(size, dtype=bool).T[None]
    sums = only(is_term, rows[:, None]).sum(2)
    if bound > _LAST_BLOCK:
        rest = _to_ends(ids[:, 0], sums[:, 0], -(-bound // size))
        following = lax.iota(jnp.int32, count) + 1
        next_ids = jnp.where(following < count, gather(ids[:, 0], following), -1)
        sums += only(ids == next_ids[:, None], gather(rest, following)[:, None])
    return sums.reshape(count * size, *sums.shape[2:])[:length]


@operation("scatter_add", lambda table, ids, rows: table)
def scatter_add(table: Table, ids: Ids, rows: Rows) -> Table:
    """Adds rows whose ids may repeat, with the same bits in every run and on every device."""
    return scatter(table, ids, "add", rows)


def sum_by(ids: Ids, rows: Rows, count: int) -> Rows:
    """For each id below `count`, the sum of its rows."""
    return scatter_add(jnp.zeros_like(rows, shape=(count, *rows.shape[1:])), ids, rows)


def _by_runs(table: Table, ids: Ids, rows: Rows) -> Table:
    num_rows = count_rows(table.shape, row_axes_of(table, rows))
    ids, sums = sum_runs(mesh.replicate(ids), mesh.replicate(rows), num_rows)
    return scatter(table, ids, "add", sums, are_distinct=True)


def _is_rounded(table: Aval, ids: Aval, rows: Aval) -> bool:
    return _dtypes.is_inexact(table.dtype) and ids.size != 0


scatter_add.add(Implementation(ACCELERATORS, _by_runs, _is_rounded))
