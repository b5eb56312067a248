"""Merging ids, reading their rows, running a vector program and writing the rows, as one step.

A kernel takes a block of rows through all four while it is in the cache. The reference does the
same in plain JAX, in an order that lets XLA update each table in place.

The operation gets its batch twice: merged, and as it came. An implementation uses whichever suits
it, and XLA deletes a merge that nothing reads. One that merges for itself may visit the rows in any
order, and so on many threads, unless `keeps_order` says that the order of the merged ids shows.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._tree import split_list
from jaxops._types import Aval, Ids, PyTree, Rows, Table
from jaxops.engine.vector_program import Extent, Op, VectorProgram, run
from jaxops.lowering.after import after
from jaxops.lowering.operation import ACCELERATORS, Implementation, Needs, Operation
from jaxops.rows.add import add_rows
from jaxops.rows.batch import NUM_OPERANDS, Batch
from jaxops.rows.indexing import PAD, gather, per_row
from jaxops.rows.merge_all import row_types
from jaxops.rows.read import read_rows
from jaxops.rows.write import write_rows
from jaxops.sharding import mesh

# Without its kernel, a CPU updates rows this many values at a time, so that they stay in
# the cache between the program's passes, and so that the padding left by a merge is skipped.
_CHUNK_VALUES = 2**15
NUM_MERGED = 2
"""The operation's first arrays are the merged ids and their sums. The batch as it came follows."""


class Settings(NamedTuple):
    """The operation's keywords."""

    program: VectorProgram
    num_rows: int | None
    row_axes: int
    is_merged: bool
    keeps_order: bool

    @property
    def num_args(self) -> int:
        return NUM_MERGED + NUM_OPERANDS + self.program.num_inputs - 1

    @property
    def num_results(self) -> int:
        program = self.program
        return 1 + len(program.stores) + (program.update is not None or program.total is not None)


class Rowwise(NamedTuple):
    """A vector program, and all that it runs on."""

    program: VectorProgram
    batch: Batch
    merged: Batch
    tables: Sequence[Table]
    operands: Sequence[jax.Array]
    """An operand that has rows has them in the order of the merged ids."""
    num_rows: int | None
    row_axes: int = 1
    keeps_order: bool = True

    @property
    def args(self) -> tuple[jax.Array, ...]:
        pair = self.merged.ids, self.merged.values
        return *pair, *self.batch.operands(), *self.tables, *self.operands

    @property
    def settings(self) -> Settings:
        return Settings(
            self.program, self.num_rows, self.row_axes, self.batch.is_merged, self.keeps_order
        )

    @staticmethod
    def of(args: Sequence[jax.Array], settings: Settings) -> "Rowwise":
        """The inverse of `args` and `settings`."""
        program, num_rows, row_axes, is_merged, keeps_order = settings
        sizes = NUM_MERGED, NUM_OPERANDS, program.num_tables, len(program.operands)
        (ids, sums), batch, tables, operands = split_list(args, sizes)
        batches = Batch.of(*batch).replace(is_merged=is_merged), Batch(ids, sums, is_merged=True)
        return Rowwise(program, *batches, tables, operands, num_rows, row_axes, keeps_order)


class Written(NamedTuple):
    ids: Ids
    """The merged ids. Without `keeps_order`, they may be anything."""
    stores: list[Table]
    update: Rows | None
    """The program's update, which for `PAD` may be anything, or else its total."""

    @property
    def results(self) -> list[jax.Array]:
        return [self.ids, *self.stores, *([] if self.update is None else [self.update])]

    @staticmethod
    def of(results: Sequence[jax.Array], program: VectorProgram) -> "Written":
        """The inverse of `results`."""
        ids, *rest = results
        stores, others = rest[: len(program.stores)], rest[len(program.stores) :]
        return Written(ids, stores, others[0] if others else None)


def run_on_rows(work: Rowwise) -> Written:
    return Written.of(UPDATE_ROWS(*work.args, **work.settings._asdict()), work.program)


def suits_a_kernel(*avals: Aval, **_: object) -> bool:
    """Whether the operation has ids, and only the dtypes that kernels compute with."""
    ids, _bags, _weights, values, *arrays = avals[NUM_MERGED:]
    floats = values, *(x for x in arrays if x.dtype != jnp.int32)
    return all(x.dtype in KERNEL_FLOATS and x.size > 0 for x in floats) and ids.size > 0


def _on_merged(update: Callable[..., list[jax.Array]]) -> Callable[..., list[jax.Array]]:
    def run(
        ids: Ids, values: Rows, *args: jax.Array, program: VectorProgram, row_axes: int, **_: object
    ) -> list[jax.Array]:
        return update(program, row_axes, ids, values, *args[NUM_OPERANDS:])

    return run


def _at_once(
    program: VectorProgram, row_axes: int, ids: Ids, values: Rows, *arrays: jax.Array
) -> list[jax.Array]:
    tables, operands = arrays[: program.num_tables], arrays[program.num_tables :]
    # A slot that the rest of the program sees only by its new value can be written at once.
    early = {
        source: table
        for table, source in program.stores
        if (tables[table].dtype, tables[table].shape[row_axes:]) == (jnp.float32, values.shape[1:])
        and program.is_replaced_by(table, source)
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
    new, update = run(program, values, rows, operands, write_early, ids)
    late = {i: x for (i, _), x in zip(program.stores, new, strict=True) if i not in written}
    late_ids = after(ids, [rows[i] for i in late])
    written |= {i: write_rows(tables[i], late_ids, x) for i, x in late.items()}
    return Written(ids, [written[table] for table, _ in program.stores], update).results


def _in_chunks(
    program: VectorProgram, row_axes: int, ids: Ids, values: Rows, *arrays: jax.Array
) -> list[jax.Array]:
    length, chunk = ids.shape[0], max(_CHUNK_VALUES // max(math.prod(values.shape[1:]), 1), 2)
    is_short = jax.export.is_symbolic_dim(length) or length <= 2 * chunk
    if is_short or mesh.is_on_mesh(values) or program.total is not None:
        return _at_once(program, row_axes, ids, values, *arrays)
    tables, operands = arrays[: program.num_tables], arrays[program.num_tables :]

    def step(i: jax.Array, carry: PyTree) -> PyTree:
        changed, update = carry
        # The last chunk may overlap the one before, whose rows must not be updated twice.
        start = jnp.minimum(i * chunk, length - chunk)
        is_new = start + jnp.arange(chunk, dtype=start.dtype) >= i * chunk

        def part(x: jax.Array, extent: Extent = Extent.PER_ROW) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, chunk) if Extent.PER_ROW in extent else x

        current = [changed.get(table, x) for table, x in enumerate(tables)]
        own_ids = jnp.where(is_new, part(ids), PAD)
        _, *results = _at_once(
            program,
            row_axes,
            own_ids,
            part(values),
            *current,
            *map(part, operands, program.operands),
        )
        if update is not None:
            rows = jnp.where(per_row(is_new, update), results.pop(), part(update))
            update = lax.dynamic_update_slice_in_dim(update, rows, start, 0)
        return dict(zip(stored, results, strict=True)), update

    stored = [table for table, _ in program.stores]
    zeros = program.update and jnp.zeros(values.shape, program.update[1])
    end = jnp.max(jnp.where(ids == PAD, 0, lax.iota(jnp.int32, length) + 1))
    num_chunks = -(-end // chunk)
    changed, update = lax.fori_loop(0, num_chunks, step, ({i: tables[i] for i in stored}, zeros))
    return Written(ids, [changed[table] for table in stored], update).results


def _with_scatter_add(
    program: VectorProgram, row_axes: int, ids: Ids, values: Rows, *arrays: jax.Array
) -> list[jax.Array]:
    """Leaves the last store to a scatter-add, which is one launch fewer than a gather and a set."""
    table, step = program.stores[-1][0], program.instructions[-1].sources[0]
    shorter = program._replace(stores=program.stores[:-1], update=(step, arrays[table].dtype))
    *results, update = _at_once(shorter, row_axes, ids, values, *arrays)
    return [*results, add_rows(arrays[table], Batch(ids, update, is_merged=True))]


def _ends_by_adding(
    ids: Aval, values: Aval, *args: Aval, program: VectorProgram, row_axes: int, **_: object
) -> bool:
    """Whether the program's last act is to add to a float32 table, as `adding_update_to` has it."""
    if program.update or not program.stores:
        return False
    (table, source), (op, sources) = program.stores[-1], program.instructions[-1]
    own = args[NUM_OPERANDS + table]
    is_last = source == program.num_inputs + len(program.instructions) - 1
    is_full = (own.dtype, own.shape[row_axes:]) == (jnp.float32, values.shape[1:])
    return is_last and is_full and (op, sources[1:]) == (Op.ADD, (1 + table,))


def _result_types(
    ids: Aval, values: Aval, *args: Aval, program: VectorProgram, **_: object
) -> list[Aval]:
    arrays = args[NUM_OPERANDS:]
    types = [ids, *(arrays[table] for table, _ in program.stores)]
    if program.update:
        types.append(row_types(ids, values, program.update[1]))
    if program.total is not None:
        types.append(values.update(shape=(), dtype=jnp.float32, weak_type=False))
    return types


UPDATE_ROWS = Operation(
    "update_rows",
    reference=_on_merged(_at_once),
    result_types=_result_types,
)
UPDATE_ROWS.add(Implementation("cpu", _on_merged(_in_chunks), needs=Needs.WHOLE_ARRAYS))
UPDATE_ROWS.add(
    Implementation(ACCELERATORS, _on_merged(_with_scatter_add), _ends_by_adding, Needs.WHOLE_ARRAYS)
)
