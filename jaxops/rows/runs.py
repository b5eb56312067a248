"""Summing the rows of equal ids in an order that is fixed, on any device.

A GPU's scatter-add takes its rows in whatever order its threads arrive. Devices that each add the
same batch to their own copy of a table would then differ in the last bits, and with nothing to pull
them back, drift apart. So off the CPU, the ids are sorted, which puts equal ones in a *run*, and
each row gets the sum from itself to the end of its run:

    ids 3 3 3 7 7    rows a b c d e    give a+b+c b+c c d+e e

A row first sums what is in its own block. The blocks' first rows then make a shorter list of runs,
which is treated in the same way. So the work has no loop, and is the same however often ids repeat.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops._types import Ids, Rows, Table
from jaxops.lowering.operation import ACCELERATORS, Implementation, Operation
from jaxops.rows.indexing import PAD, gather, is_row, per_row, scatter
from jaxops.rows.stacks import count_rows, row_axes_of
from jaxops.sharding import mesh

# Each row costs as many additions as its block has rows. A short list is one block.
_BLOCK, _LAST_BLOCK = 16, 32


class Runs(NamedTuple):
    """A batch, sorted by id."""

    ids: Ids
    """Each id that names a row, at the start of its run, and `PAD` everywhere else."""
    origins: Ids
    """The positions in the batch. They ascend within a run."""
    sums: Rows
    """At the start of a run, the sum of its rows."""


def sum_runs(ids: Ids, rows: Rows, num_rows: int | None) -> Runs:
    length = ids.shape[0]
    ids = jnp.where(is_row(ids, num_rows), ids, PAD)
    ids, origins = lax.sort_key_val(ids, lax.iota(jnp.int32, length))
    is_start = ids != jnp.pad(ids, (1, 0), constant_values=PAD)[:length]
    bound = PAD if jax.export.is_symbolic_dim(length) else length
    sums = _to_ends(ids, gather(rows, origins), bound)
    return Runs(jnp.where(is_start, ids, PAD), origins, sums)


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


def scatter_add(table: Table, ids: Ids, rows: Rows) -> Table:
    """Adds rows whose ids may repeat, with the same bits in every run and on every device."""
    if not (_dtypes.is_inexact(table.dtype) and ids.size):
        return scatter(table, ids, "add", rows)
    return SCATTER_ADD(table, ids, rows)[0]


def sum_by(ids: Ids, rows: Rows, count: int) -> Rows:
    """For each id below `count`, the sum of its rows."""
    return scatter_add(jnp.zeros_like(rows, shape=(count, *rows.shape[1:])), ids, rows)


def _by_runs(table: Table, ids: Ids, rows: Rows) -> list[Table]:
    num_rows = count_rows(table.shape, row_axes_of(table, rows))
    runs = sum_runs(mesh.replicate(ids), mesh.replicate(rows), num_rows)
    return [scatter(table, runs.ids, "add", runs.sums, are_distinct=True)]


SCATTER_ADD = Operation(
    "scatter_add",
    reference=lambda table, ids, rows: [scatter(table, ids, "add", rows)],
    result_types=lambda table, ids, rows: [table],
)
SCATTER_ADD.add(Implementation(ACCELERATORS, _by_runs))
