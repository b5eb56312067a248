"""The operations that sum rows by id: updating, adding and merging."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._types import Shaped, Table
from jaxops.backends.cuda.call import MAX_LENGTH, implements
from jaxops.backends.cuda.launch import MAX_POINTERS
from jaxops.backends.cuda.runs import to_runs
from jaxops.backends.cuda.update import run_programs, update_tables
from jaxops.engine.fused_apply import Part, in_one_visit, run_and_apply
from jaxops.engine.run_rows import Rowwise, Written, run_on_rows
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram
from jaxops.rows.add import add
from jaxops.rows.batch import Batch
from jaxops.rows.merge_all import merge_all
from jaxops.rows.stacks import count_rows, row_axes_of

_COPY = VectorProgram((Extent.FULL,), 0, (Instruction(Op.COPY, (0,)),), (), (1, jnp.dtype("f4")))
_ADD = VectorProgram((Extent.FULL,) * 2, 1, (Instruction(Op.ADD, (1, 0)),), ((0, 2),), None)


def can_sum(ids: Shaped, values: Shaped) -> bool:
    """Whether a kernel can sum rows of these values for these ids, and has anything to do."""
    width = math.prod(values.shape[1:])
    has_floats = values.dtype in KERNEL_FLOATS and values.size > 0
    return has_floats and 0 < ids.size <= MAX_LENGTH and width <= MAX_LENGTH


def _can_update(work: Rowwise) -> bool:
    is_filled = all(x.size > 0 for x in (*work.tables, *work.operands))
    has_room = 2 * (len(jax.tree.leaves(work)) + 4) < MAX_POINTERS
    can_merge = can_sum(work.merged.ids, work.merged.values)
    return work.suits_a_kernel and can_merge and is_filled and has_room


def _can_add(table: Shaped, batch: Batch) -> bool:
    return can_sum(batch.ids, batch.values) and table.dtype in KERNEL_FLOATS and table.size > 0


@implements(run_and_apply, lambda parts: all(_can_update(work) for work, _ in parts))
def _update_all(parts: Sequence[Part]) -> list[Written]:
    return in_one_visit(update_tables, parts)


@implements(run_on_rows, _can_update)
def _update(work: Rowwise) -> Written:
    return update_tables([work])[0]


@implements(add, _can_add)
def _add(table: Table, batch: Batch) -> Table:
    return _update(with_sums(_ADD, table, batch)).stores[0]


@implements(merge_all, lambda batches, **_: all(can_sum(x.ids, x.values) for x in batches))
def _merge_all(batches: Sequence[Batch], *, nums_rows: Sequence[int | None]) -> list[Batch]:
    """XLA makes the ids, so that it can drop the sums if only the ids are used."""
    batches = [x.replace(is_merged=False) for x in batches]
    all_runs = to_runs(batches, nums_rows)
    done = run_programs([Rowwise(_COPY, x, x, [], [], None) for x in batches], all_runs)
    pairs = zip(all_runs, done, strict=True)
    return [Batch(x.merged_ids(), jnp.asarray(y.update), is_merged=True) for x, y in pairs]


def with_sums(program: VectorProgram, table: Table, batch: Batch) -> Rowwise:
    """The work of running a program that stores the table on the batch's rows."""
    row_axes = row_axes_of(table, batch.values)
    num_rows = count_rows(table.shape, row_axes)
    return Rowwise(program, batch, batch, [table], [], num_rows, row_axes, shows_ids=False)
