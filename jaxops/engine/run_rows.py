"""Merging ids, reading their rows, running a vector program and writing the rows, as one step.

A kernel takes a block of rows through all four while it is in the cache. The reference does the
same in plain JAX, in an order that lets XLA update each table in place.

The operation gets its batch twice: merged, and as it came. An implementation uses whichever suits
it, and XLA deletes a merge that nothing reads. One that merges for itself may visit the rows in any
order, and so on many threads, unless `keeps_order` says that the order of the merged ids shows.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._static import STATIC
from jaxops._types import Ids, PyTree, Rows, Table
from jaxops.engine.vector_program import Extent, VectorProgram, run
from jaxops.lowering.after import after
from jaxops.lowering.operation import Implementation, Needs, operation
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD, gather, per_row
from jaxops.rows.merge_all import row_types
from jaxops.rows.read import read_rows
from jaxops.rows.write import write_rows
from jaxops.sharding import mesh

# Without its kernel, a CPU updates rows this many values at a time, so that they stay in
# the cache between the program's passes, and so that the padding left by a merge is skipped.
_CHUNK_VALUES = 2**15


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rowwise:
    """A vector program, and all that it runs on."""

    program: VectorProgram = dataclasses.field(metadata=STATIC)
    batch: Batch
    merged: Batch
    tables: list[Table]
    operands: list[jax.Array]
    """An operand that has rows has them in the order of the merged ids."""
    num_rows: int | None = dataclasses.field(metadata=STATIC)
    row_axes: int = dataclasses.field(default=1, metadata=STATIC)
    shows_ids: bool = dataclasses.field(default=True, metadata=STATIC)
    """Whether the caller reads the merged ids among the results."""

    @property
    def keeps_order(self) -> bool:
        """Whether a result or an operand lists its rows by position, and not by id."""
        has_rows = any(Extent.PER_ROW in x for x in self.program.operands)
        return self.shows_ids or has_rows or self.program.update is not None

    @property
    def suits_a_kernel(self) -> bool:
        """Whether it has ids, and only the dtypes that kernels compute with."""
        others = (x for x in (*self.tables, *self.operands) if x.dtype != jnp.int32)
        floats = self.batch.values, *others
        return (
            all(x.dtype in KERNEL_FLOATS and x.size > 0 for x in floats) and self.batch.ids.size > 0
        )

    @property
    def stores(self) -> list[Table]:
        """The tables that the program changes."""
        return [self.tables[table] for table, _ in self.program.stores]

    def with_stores(self, stores: list[Table]) -> "Rowwise":
        new = {table: x for (table, _), x in zip(self.program.stores, stores, strict=True)}
        return self.replace(tables=[new.get(i, x) for i, x in enumerate(self.tables)])

    def replace(self, **changes: Any) -> "Rowwise":
        return dataclasses.replace(self, **changes)


class Written(NamedTuple):
    ids: Ids
    """The merged ids. Without `keeps_order`, they may be anything."""
    stores: list[Table]
    update: Rows | None
    """The program's update, which for `PAD` may be anything, or else its total."""
    applied: Table | None = None
    """A table plus the update, as `fused_apply.py` offers it."""


def _result_types(work: PyTree) -> Written:
    program = work.program
    update: Any = program.update and row_types(work.merged, program.update[1])
    if program.total is not None:
        update = work.merged.values.update(shape=(), dtype=jnp.float32, weak_type=False)
    return Written(work.merged.ids, work.stores, update)


@operation("update_rows", _result_types)
def run_on_rows(work: Rowwise) -> Written:
    program, tables, row_axes = work.program, work.tables, work.row_axes
    ids, values = work.merged.ids, work.merged.values
    # A slot that the rest of the program sees only by its new value can be written at once.
    early = {
        source: table
        for table, source in program.stores
        if (tables[table].dtype, tables[table].shape[row_axes:]) == (jnp.float32, values.shape[1:])
        and program.is_replaced_by(table, source)
        and not mesh.is_sharded(values)
    }
    written: dict[int, Table] = {}

    def write_early(index: int, rows: Rows) -> Rows:
        # Reading the rows back lets XLA fuse each read, the arithmetic and the write into one pass.
        # Reusing the value would make it keep a copy.
        if index not in early or rows.shape != values.shape:
            return rows
        written[early[index]] = write_rows(tables[early[index]], ids, rows)
        return gather(written[early[index]], ids, row_axes)

    rows = [
        (gather if i in early.values() else read_rows)(x, ids, row_axes)
        for i, x in enumerate(tables)
    ]
    new, update = run(program, values, rows, work.operands, write_early, ids)
    late = {i: x for (i, _), x in zip(program.stores, new, strict=True) if i not in written}
    late_ids = after(ids, [rows[i] for i in late])
    written |= {i: write_rows(tables[i], late_ids, x) for i, x in late.items()}
    return Written(ids, [written[table] for table, _ in program.stores], update)


def _in_chunks(work: Rowwise) -> Written:
    program, ids, values = work.program, work.merged.ids, work.merged.values
    length, chunk = ids.shape[0], max(_CHUNK_VALUES // max(math.prod(values.shape[1:]), 1), 2)
    is_short = jax.export.is_symbolic_dim(length) or length <= 2 * chunk
    if is_short or mesh.has_mesh(values) or program.total is not None:
        return run_on_rows.reference(work)

    def step(i: jax.Array, carry: PyTree) -> PyTree:
        changed, update = carry
        # The last chunk may overlap the one before, whose rows must not be updated twice.
        start = jnp.minimum(i * chunk, length - chunk)
        is_new = start + jnp.arange(chunk, dtype=start.dtype) >= i * chunk

        def part(x: jax.Array, extent: Extent = Extent.PER_ROW) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, chunk) if Extent.PER_ROW in extent else x

        own = work.with_stores(changed).replace(
            merged=Batch(jnp.where(is_new, part(ids), PAD), part(values)),
            operands=list(map(part, work.operands, program.operands)),
        )
        _, stores, rows, _ = run_on_rows.reference(own)
        if rows is not None:
            rows = jnp.where(per_row(is_new, update), rows, part(update))
            update = lax.dynamic_update_slice_in_dim(update, rows, start, 0)
        return stores, update

    zeros = program.update and jnp.zeros(values.shape, program.update[1])
    end = jnp.max(jnp.where(ids == PAD, 0, lax.iota(jnp.int32, length) + 1))
    num_chunks = -(-end // chunk)
    return Written(ids, *lax.fori_loop(0, num_chunks, step, (work.stores, zeros)))


run_on_rows.add(Implementation("cpu", _in_chunks, needs=Needs.WHOLE_ARRAYS))
