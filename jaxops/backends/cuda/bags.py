"""Pooled lookups, and the gradient of their weights. Tables of one width share a launch."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Aval, Ids, Rows, Shaped, Table
from jaxops.backends.cuda.call import implements
from jaxops.backends.cuda.kernels import can_sum, with_sums
from jaxops.backends.cuda.launch import Argument, Kernel, Output, Task, launch
from jaxops.backends.cuda.runs import terms_of
from jaxops.backends.cuda.tuning import TUNING, row_layout
from jaxops.backends.cuda.update import update_tables
from jaxops.engine.run_rows import Rowwise
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram
from jaxops.rows.batch import Batch, from_operand
from jaxops.rows.pool import DOTS, POOL, POOL_ALL, bags_shape, by_pool

# One group sums a bag of up to this many ids. A longer one is shared out, as a frequent id is.
_LONGEST_BAG = 256
_SET = VectorProgram((Extent.FULL,) * 2, 1, (Instruction(Op.COPY, (0,)),), ((0, 2),), None)


def _has_bags(table: Aval, ids: Aval, num_bags: int | None) -> bool:
    return can_sum(ids, table) and num_bags != 0


def _is_small(table: Shaped, ids: Shaped, num_bags: int | None) -> bool:
    size = math.prod((*ids.shape, *table.shape[1:]))
    return num_bags is None and size <= TUNING.small_lookup


def _can_pool(table: Aval, ids: Aval, *_: Aval, num_bags: int | None) -> bool:
    return _has_bags(table, ids, num_bags) and not _is_small(table, ids, num_bags)


def _can_pool_all(*avals: Aval, nums_bags: Sequence[int | None]) -> bool:
    """XLA can fuse small bags of several tables only if they are all of one shape."""
    pools = [(table, ids, x) for (table, ids, *_), x in by_pool(avals, nums_bags)]
    is_fused = all(_is_small(*x) and x[1].shape == pools[0][1].shape for x in pools)
    return all(_has_bags(*x) for x in pools) and not is_fused


@implements(POOL, _can_pool)
def _pool(*operands: jax.Array, num_bags: int | None) -> Sequence[Rows]:
    return _pool_all(*operands, nums_bags=[num_bags])


@implements(POOL_ALL, _can_pool_all)
def _pool_all(*operands: jax.Array, nums_bags: Sequence[int | None]) -> list[Rows]:
    outputs, tasks, merges = list[Output](), list[Task](), dict[Output, Rowwise]()
    for (table, ids, bags, weights), num_bags in by_pool(operands, nums_bags):
        leading, row = bags_shape(jax.typeof(ids), num_bags), table.shape[1:]
        outputs.append(pooled := Output.new((*leading, *row), jnp.float32))
        length, count = ids.shape[-1], math.prod(leading)
        ids, own = ids.ravel(), jax.tree.map(jnp.ravel, from_operand(weights))
        if num_bags is None and length <= _LONGEST_BAG:
            kernel = Kernel("pool", "bags.cuh", "PoolBag(task, group);", row_layout(math.prod(row)))
            args = {**terms_of(table, ids, own), "length": length, "pooled": pooled}
            tasks.append(Task(kernel, count, args))
            continue
        # Pooling is then a merge, in which the bags play the ids, and the table the gradient.
        bags = lax.iota(jnp.int32, len(ids)) // length if num_bags is None else bags
        zeros = jnp.zeros((count, *row), jnp.float32)
        merges[pooled] = with_sums(_SET, zeros, Batch(bags, table, ids, own))
    launch(tasks)
    for pooled, written in zip(merges, update_tables(list(merges.values())), strict=True):
        pooled.value = written.stores[0].reshape(pooled.value.shape)
    return [x.value for x in outputs]


@implements(DOTS, _can_pool)
def _dots(table: Table, ids: Ids, bags: Ids, rows: Rows, *, num_bags: int | None) -> list[Rows]:
    dots, width = Output.new(ids.shape, jnp.float32), math.prod(table.shape[1:])
    args: dict[str, Argument] = {"table": table, "num_rows": len(table), "ids": ids, "dots": dots}
    args |= {"rows": rows, "num_bags": rows.size // width, "bags": from_operand(bags)}
    args["length"] = ids.shape[-1] if num_bags is None else 1
    kernel = Kernel("dots", "bags.cuh", "DotWithBag(task, group);", row_layout(width))
    launch([Task(kernel, ids.size, args)])
    return [dots.value]
