"""The operations that sum rows by id: updating, adding and merging."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._tree import chunks
from jaxops._types import Aval, Rows, Table
from jaxops.backends.cuda.call import MAX_LENGTH, implements
from jaxops.backends.cuda.launch import MAX_POINTERS
from jaxops.backends.cuda.runs import to_runs
from jaxops.backends.cuda.update import run_programs, update_tables
from jaxops.engine.run_rows import NUM_MERGED, UPDATE_ROWS, Rowwise, Settings, suits_a_kernel
from jaxops.engine.run_tables import UPDATE_TABLES, by_table
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram
from jaxops.rows.add import ADD
from jaxops.rows.batch import NUM_OPERANDS, Batch
from jaxops.rows.merge_all import MERGE_ALL
from jaxops.rows.stacks import count_rows, row_axes_of

_COPY = VectorProgram((Extent.FULL,), 0, (Instruction(Op.COPY, (0,)),), (), (1, jnp.dtype("f4")))
_ADD = VectorProgram((Extent.FULL,) * 2, 1, (Instruction(Op.ADD, (1, 0)),), ((0, 2),), None)


def can_sum(ids: Aval, values: Aval) -> bool:
    """Whether a kernel can sum rows of these values for these ids, and has anything to do."""
    width = math.prod(values.shape[1:])
    has_floats = values.dtype in KERNEL_FLOATS and values.size > 0
    return has_floats and 0 < ids.size <= MAX_LENGTH and width <= MAX_LENGTH


def _can_update(*avals: Aval, program: VectorProgram, **_: object) -> bool:
    is_filled = all(x.size > 0 for x in avals[NUM_MERGED + NUM_OPERANDS :])
    has_room = 2 * len(avals) < MAX_POINTERS
    return suits_a_kernel(*avals) and can_sum(*avals[:NUM_MERGED]) and is_filled and has_room


def _can_update_all(*avals: Aval, settings: Sequence[Settings]) -> bool:
    return all(_can_update(*own, program=x.program) for own, x in by_table(avals, settings))


def _can_add(table: Aval, ids: Aval, *rest: Aval, is_merged: bool) -> bool:
    return can_sum(ids, rest[-1]) and table.dtype in KERNEL_FLOATS and table.size > 0


def _can_merge(*avals: Aval, in_order: bool, **_: object) -> bool:
    return not in_order and all(can_sum(x[0], x[-1]) for x in chunks(avals, NUM_OPERANDS))


@implements(UPDATE_TABLES, _can_update_all)
def _update_tables(*args: jax.Array, settings: Sequence[Settings]) -> list[jax.Array]:
    works = list(itertools.starmap(Rowwise.of, by_table(args, settings)))
    return [x for written in update_tables(works) for x in written.results]


@implements(UPDATE_ROWS, _can_update)
def _update_rows(*args: jax.Array, **settings: Any) -> list[jax.Array]:
    return update_tables([Rowwise.of(args, Settings(**settings))])[0].results


@implements(ADD, _can_add)
def _add(table: Table, *operands: jax.Array, is_merged: bool) -> list[Table]:
    batch = Batch.of(*operands).replace(is_merged=is_merged)
    return update_tables([with_sums(_ADD, table, batch)])[0].stores


@implements(MERGE_ALL, _can_merge)
def _merge_all(*operands: jax.Array, nums_rows: Sequence[int | None], **_: object) -> list[Rows]:
    """XLA makes the ids, so that it can drop the sums if only the ids are used."""
    batches = [Batch.of(*own) for own in chunks(operands, NUM_OPERANDS)]
    all_runs = to_runs(batches, nums_rows)
    done = run_programs([Rowwise(_COPY, x, x, [], [], None) for x in batches], all_runs)
    pairs = zip(all_runs, done, strict=True)
    return [x for runs, written in pairs for x in (runs.merged_ids(), written.results[-1])]


def with_sums(program: VectorProgram, table: Table, batch: Batch) -> Rowwise:
    """The work of running a program that stores the table on the batch's rows."""
    row_axes = row_axes_of(table, batch.values)
    num_rows = count_rows(table.shape, row_axes)
    return Rowwise(program, batch, batch, [table], [], num_rows, row_axes, keeps_order=False)
