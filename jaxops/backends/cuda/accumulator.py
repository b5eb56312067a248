"""Finding, adding to, entering and taking the rows that an accumulator holds."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._types import Aval, Ids, Rows
from jaxops.backends.cuda.call import MAX_LENGTH, implements
from jaxops.backends.cuda.kernels import can_sum
from jaxops.backends.cuda.launch import Argument, Kernel, Output, Task, launch
from jaxops.backends.cuda.runs import to_runs
from jaxops.backends.cuda.tuning import TUNING, WARP, row_layout
from jaxops.backends.cuda.update import run_programs
from jaxops.engine.run_rows import Rowwise
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram, extent_of
from jaxops.rows.accumulator.drain import drain
from jaxops.rows.accumulator.find import find, with_new
from jaxops.rows.accumulator.hold import hold
from jaxops.rows.accumulator.insert import insert
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD, is_row
from jaxops.rows.write import write_rows

_CONSTANTS = {"kLanes": 1}
_FIND = Kernel("find", "buckets.cuh", "FindHeld(task, group);", _CONSTANTS)
_NUMBER = Kernel("number", "buckets.cuh", "NumberNew(task, group);", _CONSTANTS | {"kLanes": WARP})
_INSERT = Kernel("insert", "buckets.cuh", "InsertHeld(task, group);", _CONSTANTS)
# The gradient is value 0, the sums 1, their weights 2, and the gradient's weight 3.
_ADDITIONS = Instruction(Op.ADD, (1, 0)), Instruction(Op.ADD, (2, 3))


def _has_ids(*avals: Aval) -> bool:
    return 0 < avals[-1].size <= MAX_LENGTH


def _can_hold(sums: Aval, weights: Aval, positions: Aval, weight: Aval, batch: Batch) -> bool:
    return can_sum(positions, batch.values) and sums.dtype == weights.dtype == jnp.float32


def _can_drain(sums: Aval, divisors: Aval, count: Aval, *, dtype: np.dtype) -> bool:
    return can_sum(divisors, sums) and sums.dtype == jnp.float32 and dtype in KERNEL_FLOATS


def _table(buckets: jax.Array, held: Ids) -> dict[str, Argument]:
    return {"buckets": buckets, "num_buckets": len(buckets), "held": held, "capacity": len(held)}


@implements(find, _has_ids)
def _find(buckets: jax.Array, held: Ids, size: jax.Array, ids: Ids) -> tuple[Ids, jax.Array]:
    found = Output.new(ids.shape, jnp.int32)
    launch([Task(_FIND, len(ids), _table(buckets, held) | {"ids": ids, "found": found})])
    return with_new(found.value, size, ids)


@implements(with_new, lambda found, size, ids: 0 < ids.size**2 <= TUNING.most_comparisons)
def _number(found: Ids | None, size: jax.Array, ids: Ids) -> tuple[Ids, jax.Array]:
    positions, new_size = Output.new(ids.shape, jnp.int32), Output.new((), jnp.int32)
    args: dict[str, Argument] = {"found": found, "ids": ids, "length": len(ids)}
    args |= {"size": size, "positions": positions, "new_size": new_size}
    launch([Task(_NUMBER, math.ceil(len(ids) / WARP), args)])
    return positions.value, new_size.value


@implements(insert, _has_ids)
def _insert(buckets: jax.Array, held: Ids, ids: Ids, positions: Ids) -> tuple[jax.Array, Ids]:
    held, new = write_rows(held, positions, ids), Output(buckets)
    args = _table(buckets, held)
    args |= {"buckets": new, "positions": positions}
    launch([Task(_INSERT, len(ids), args)])
    return new.value, held


@implements(hold, _can_hold)
def _hold(
    sums: Rows, weights: jax.Array, positions: Ids, weight: jax.Array, batch: Batch
) -> list[jax.Array]:
    """The sort and the block sums ignore the positions, so XLA shares them among calls."""
    # The weights have one number for each row, which is all of a row if the sums have one too.
    per_row = extent_of((2,), (2, *sums.shape[1:]))
    inputs = Extent.FULL, Extent.FULL, per_row, Extent.SCALAR
    program = VectorProgram(inputs, 2, _ADDITIONS, ((0, 4), (1, 5)), None)
    work = Rowwise(program, batch, batch, [sums, weights], [weight], len(sums))
    (runs,) = to_runs([batch], [len(positions)])
    rows = jnp.where(is_row(positions, len(sums)), positions, PAD)
    return run_programs([work], [runs._replace(rows=rows)])[0].stores


@implements(drain, _can_drain)
def _drain(
    sums: Rows, divisors: jax.Array, count: jax.Array, *, dtype: np.dtype
) -> tuple[Rows, ...]:
    left, means = Output(sums), Output.new(sums.shape, dtype)
    layout = row_layout(math.prod(sums.shape[1:]))
    kernel = Kernel("drain", "drain.cuh", "Drain(task, group);", layout)
    args: dict[str, Argument] = {"sums": left, "divisors": divisors, "count": count, "means": means}
    launch([Task(kernel, len(sums), args)])
    return left.value, means.value
