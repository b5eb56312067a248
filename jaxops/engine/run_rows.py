"""Merging ids, reading their rows, running a vector program and writing the rows, as one step.

The native kernel takes a block of rows through all four while it is in the cache. The reference
does the same in plain JAX, in an order that lets XLA update each table in place.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Aval, Eqn, Ids, PyTree, Rows, Table
from jaxops.backends.cpu.encode import encode
from jaxops.engine.vector_program import VectorProgram, run
from jaxops.lowering.after import after
from jaxops.lowering.operation import Kernel, holds_floats
from jaxops.rows.batch import NUM_OPERANDS, Batch
from jaxops.rows.indexing import PAD, gather, per_row
from jaxops.rows.merge_all import row_types
from jaxops.rows.read import read_rows
from jaxops.rows.write import write_rows
from jaxops.sharding import mesh

# Without the native kernel, a CPU updates rows this many values at a time, so that they stay in
# the cache between the program's passes, and so that the padding left by a merge is skipped.
_CHUNK_VALUES = 2**15
NUM_SPARED = 2


class Rowwise(NamedTuple):
    """A vector program, and all that it runs on."""

    program: VectorProgram
    batch: Batch
    merged: Batch
    """The native kernel merges `batch` itself, and every other form takes this."""
    tables: Sequence[Table]
    operands: Sequence[jax.Array]
    """One that has rows has them in the order of the merged ids."""
    num_rows: int | None
    row_axes: int = 1

    @property
    def args(self) -> tuple[jax.Array, ...]:
        pair = self.merged.ids, self.merged.values
        return *pair, *self.batch.operands(), *self.tables, *self.operands

    @property
    def params(self) -> dict[str, object]:
        return {
            "program": self.program,
            "num_rows": self.num_rows,
            "row_axes": self.row_axes,
            "is_merged": self.batch.is_merged,
            "lists_ids": True,
        }


class Written(NamedTuple):
    ids: Ids
    stores: list[Table]
    update: Rows | None
    """For `PAD`, it may be anything."""

    @staticmethod
    def of(program: VectorProgram, results: Sequence[jax.Array]) -> "Written":
        ids, *rest = results
        return Written(ids, rest[: len(program.stores)], rest[-1] if program.update else None)


def run_on_rows(work: Rowwise) -> Written:
    return Written.of(work.program, KERNEL(*work.args, **work.params))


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
    results = [ids, *(written[table] for table, _ in program.stores)]
    return results if update is None else [*results, update]


def _in_chunks(
    program: VectorProgram, row_axes: int, ids: Ids, values: Rows, *arrays: jax.Array
) -> list[jax.Array]:
    length, chunk = ids.shape[0], max(_CHUNK_VALUES // max(math.prod(values.shape[1:]), 1), 2)
    if jax.export.is_symbolic_dim(length) or length <= 2 * chunk or mesh.is_on_mesh(values):
        return _at_once(program, row_axes, ids, values, *arrays)
    tables, first_list = list(arrays[: program.num_tables]), len(arrays) - program.num_lists
    operands, lists = arrays[program.num_tables : first_list], arrays[first_list:]

    def step(i: jax.Array, carry: PyTree) -> PyTree:
        changed, update = carry
        # The last chunk may overlap the one before, whose rows must not be updated twice.
        start = jnp.minimum(i * chunk, length - chunk)
        is_new = start + jnp.arange(chunk, dtype=start.dtype) >= i * chunk

        def part(x: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, chunk) if x.shape[:1] == (length,) else x

        current = [changed.get(table, x) for table, x in enumerate(tables)]
        own_ids = jnp.where(is_new, part(ids), PAD)
        _, *results = _at_once(
            program, row_axes, own_ids, part(values), *current, *map(part, operands), *lists
        )
        if update is not None:
            rows = jnp.where(per_row(is_new, update), results.pop(), part(update))
            update = lax.dynamic_update_slice_in_dim(update, rows, start, 0)
        return dict(zip(stored, results, strict=True)), update

    stored = [table for table, _ in program.stores]
    zeros = program.update and jnp.zeros(values.shape, program.update[1])
    num_chunks = -(-jnp.sum(ids != PAD, dtype=jnp.int32) // chunk)
    changed, update = lax.fori_loop(0, num_chunks, step, ({i: tables[i] for i in stored}, zeros))
    return [ids, *(changed[table] for table in stored), *([] if update is None else [update])]


def prune(eqn: Eqn, is_used: list[bool]) -> Eqn:
    """Drops an update that nothing reads. With the ids unread too, the rows may be in any order."""
    program, outvars = eqn.params["program"], eqn.outvars
    if program.update and program.stores and not is_used[-1]:
        program, outvars = program._replace(update=None), outvars[:-1]
    params = eqn.params | {"program": program, "lists_ids": is_used[0]}
    return eqn.replace(outvars=outvars, params=params)


def _result_types(
    ids: Aval, values: Aval, *args: Aval, program: VectorProgram, **_: object
) -> list[Aval]:
    arrays = args[NUM_OPERANDS:]
    types = [ids, *(arrays[table] for table, _ in program.stores)]
    if program.update:
        types.append(row_types(ids, values, program.update[1]))
    return types


def _settings(
    *avals: Aval,
    program: VectorProgram,
    num_rows: int | None,
    is_merged: bool,
    lists_ids: bool,
    row_axes: int,
) -> list[int]:
    inputs = list(avals[NUM_OPERANDS - 1 :])
    for i in range(1, 1 + program.num_tables):
        inputs[i] = jax.core.ShapedArray(inputs[i].shape[row_axes - 1 :], inputs[i].dtype)
    return [PAD if num_rows is None else num_rows, is_merged, lists_ids, *encode(program, inputs)]


KERNEL = Kernel(
    "update_rows",
    reference=_on_merged(_at_once),
    result_types=_result_types,
    accepts=lambda ids, bags, weights, values, *arrays, **_: (
        holds_floats(values, *(x for x in arrays if x.dtype != jnp.int32)) and ids.size > 0
    ),
    in_place=lambda *_, program, **__: {
        NUM_OPERANDS + table: 1 + i for i, (table, _) in enumerate(program.stores)
    },
    settings=_settings,
    stacks=lambda *_, program, row_axes, **__: {
        NUM_OPERANDS + table: row_axes for table in range(program.num_tables)
    },
    num_spared=NUM_SPARED,
    prune=prune,
    version=3,
    on_cpu=_on_merged(_in_chunks),
)
