"""The operations that sum rows: updating, adding, merging and pooling."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._tree import chunks
from jaxops._types import Aval, Ids, Rows, Table
from jaxops.backends.cuda.call import MAX_LENGTH, implements
from jaxops.backends.cuda.launch import MAX_POINTERS, Argument, Kernel, Output, Task, launch
from jaxops.backends.cuda.runs import terms_of, to_runs
from jaxops.backends.cuda.tuning import TUNING, row_layout
from jaxops.backends.cuda.update import run_programs, update_tables
from jaxops.engine.run_rows import NUM_MERGED, UPDATE_ROWS, Rowwise, Settings, suits_a_kernel
from jaxops.engine.run_tables import UPDATE_TABLES, by_table
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram
from jaxops.rows.add import ADD
from jaxops.rows.batch import NUM_OPERANDS, Batch, from_operand
from jaxops.rows.merge_all import MERGE_ALL
from jaxops.rows.pool import DOTS, POOL, bags_shape
from jaxops.rows.stacks import count_rows, row_axes_of

# One group sums a bag of up to this many ids. A longer one is shared out, as a frequent id is.
_LONGEST_BAG = 256

_COPY = VectorProgram((Extent.FULL,), 0, (Instruction(Op.COPY, (0,)),), (), (1, jnp.dtype("f4")))
_SET = VectorProgram((Extent.FULL,) * 2, 1, _COPY.instructions, ((0, 2),), None)
_ADD = _SET._replace(instructions=(Instruction(Op.ADD, (1, 0)),))


def _can_sum(ids: Aval, values: Aval) -> bool:
    """Whether a kernel can sum rows of these values for these ids, and has anything to do."""
    width = math.prod(values.shape[1:])
    has_floats = values.dtype in KERNEL_FLOATS and values.size > 0
    return has_floats and 0 < ids.size <= MAX_LENGTH and width <= MAX_LENGTH


def _can_update(*avals: Aval, program: VectorProgram, **_: object) -> bool:
    is_filled = all(x.size > 0 for x in avals[NUM_MERGED + NUM_OPERANDS :])
    has_room = 2 * len(avals) < MAX_POINTERS
    return suits_a_kernel(*avals) and _can_sum(*avals[:NUM_MERGED]) and is_filled and has_room


def _can_update_all(*avals: Aval, settings: Sequence[Settings]) -> bool:
    return all(_can_update(*own, program=x.program) for own, x in by_table(avals, settings))


def _can_add(table: Aval, ids: Aval, *rest: Aval, is_merged: bool) -> bool:
    return _can_sum(ids, rest[-1]) and table.dtype in KERNEL_FLOATS and table.size > 0


def _can_merge(*avals: Aval, in_order: bool, **_: object) -> bool:
    return not in_order and all(_can_sum(x[0], x[-1]) for x in chunks(avals, NUM_OPERANDS))


def _can_pool(table: Aval, ids: Aval, *_: Aval, num_bags: int | None) -> bool:
    is_small = num_bags is None and ids.size * math.prod(table.shape[1:]) <= TUNING.small_lookup
    return _can_sum(ids, table) and num_bags != 0 and not is_small


@implements(UPDATE_TABLES, _can_update_all)
def _update_tables(*args: jax.Array, settings: Sequence[Settings]) -> list[jax.Array]:
    works = list(itertools.starmap(Rowwise.of, by_table(args, settings)))
    return [x for written in update_tables(works) for x in written.results]


@implements(UPDATE_ROWS, _can_update)
def _update_rows(*args: jax.Array, **settings: Any) -> list[jax.Array]:
    return update_tables([Rowwise.of(args, Settings(**settings))])[0].results


@implements(ADD, _can_add)
def _add(table: Table, *operands: jax.Array, is_merged: bool) -> list[Table]:
    return [_with_sums(_ADD, table, Batch.of(*operands).replace(is_merged=is_merged))]


@implements(MERGE_ALL, _can_merge)
def _merge_all(*operands: jax.Array, nums_rows: Sequence[int | None], **_: object) -> list[Rows]:
    """XLA makes the ids, so that it can drop the sums if only the ids are used."""
    batches = [Batch.of(*own) for own in chunks(operands, NUM_OPERANDS)]
    all_runs = to_runs(batches, nums_rows)
    done = run_programs([Rowwise(_COPY, x, x, [], [], None) for x in batches], all_runs)
    pairs = zip(all_runs, done, strict=True)
    return [x for runs, written in pairs for x in (runs.merged_ids(), written.results[-1])]


@implements(POOL, _can_pool)
def _pool(
    table: Table, ids: Ids, bags: Ids, weights: jax.Array, *, num_bags: int | None
) -> list[Rows]:
    leading = bags_shape(jax.typeof(ids), num_bags)
    shape, count = (*leading, *table.shape[1:]), math.prod(leading)
    length, ids, own = ids.shape[-1], ids.ravel(), jax.tree.map(jnp.ravel, from_operand(weights))
    if num_bags is None and length <= _LONGEST_BAG:
        pooled, layout = Output.new(shape, jnp.float32), row_layout(math.prod(table.shape[1:]))
        kernel = Kernel("pool", "bags.cuh", "PoolBag(task, group);", layout)
        launch(
            [Task(kernel, count, {**terms_of(table, ids, own), "length": length, "pooled": pooled})]
        )
        return [pooled.value]
    # Pooling is then a merge, in which the bags play the ids, and the table's rows the gradient.
    bags = lax.iota(jnp.int32, len(ids)) // length if num_bags is None else bags
    zeros = jnp.zeros((count, *table.shape[1:]), jnp.float32)
    return [_with_sums(_SET, zeros, Batch(bags, table, ids, own)).reshape(shape)]


@implements(DOTS, _can_pool)
def _dots(table: Table, ids: Ids, bags: Ids, rows: Rows, *, num_bags: int | None) -> list[Rows]:
    dots, width = Output.new(ids.shape, jnp.float32), math.prod(table.shape[1:])
    args: dict[str, Argument] = {"table": table, "num_rows": len(table), "ids": ids, "dots": dots}
    args |= {"rows": rows, "num_bags": rows.size // width, "bags": from_operand(bags)}
    args["length"] = ids.shape[-1] if num_bags is None else 1
    kernel = Kernel("dots", "bags.cuh", "DotWithBag(task, group);", row_layout(width))
    launch([Task(kernel, ids.size, args)])
    return [dots.value]


def _with_sums(program: VectorProgram, table: Table, batch: Batch) -> Table:
    """The table, after a program that stores it has run on the batch's rows."""
    row_axes = row_axes_of(table, batch.values)
    num_rows = count_rows(table.shape, row_axes)
    work = Rowwise(program, batch, batch, [table], [], num_rows, row_axes, keeps_order=False)
    return update_tables([work])[0].stores[0]
