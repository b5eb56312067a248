"""Pooled lookups, and the gradient of their weights. Tables of one width share a launch."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Rows
from jaxops.backends.cuda.call import implements
from jaxops.backends.cuda.kernels import can_sum, with_sums
from jaxops.backends.cuda.launch import Argument, Kernel, Output, Task, launch
from jaxops.backends.cuda.offloaded import is_offloaded
from jaxops.backends.cuda.runs import terms_of
from jaxops.backends.cuda.tuning import TUNING, row_layout
from jaxops.backends.cuda.update import update_tables
from jaxops.engine.run_rows import Rowwise
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram
from jaxops.rows.batch import Batch
from jaxops.rows.pool import Pool, dots, pool_one, pool_several

# One group sums a bag of up to this many ids. A longer one is shared out, as a frequent id is.
_LONGEST_BAG = 256
_SET = VectorProgram((Extent.FULL,) * 2, 1, (Instruction(Op.COPY, (0,)),), ((0, 2),), None)


def _is_small(x: Pool) -> bool:
    size = math.prod((*x.ids.shape, *x.table.shape[1:]))
    return x.num_bags is None and size <= TUNING.small_lookup and not is_offloaded(x.table)


def _can_pool(pools: Sequence[Pool]) -> bool:
    """XLA can fuse small bags of several tables only if they are all of one shape."""
    is_fused = all(_is_small(x) and x.ids.shape == pools[0].ids.shape for x in pools)
    return all(can_sum(x.ids, x.table) and x.num_bags != 0 for x in pools) and not is_fused


@implements(pool_one, lambda x: _can_pool([x]))
def _pool(x: Pool) -> Rows:
    return _pool_all([x])[0]


@implements(pool_several, _can_pool)
def _pool_all(pools: Sequence[Pool]) -> list[Rows]:
    outputs, tasks, merges = list[Output](), list[Task](), dict[Output, Rowwise]()
    for x in pools:
        table, row = x.table, x.table.shape[1:]
        outputs.append(pooled := Output.new((*x.bags_shape, *row), jnp.float32))
        length, count = x.ids.shape[-1], math.prod(x.bags_shape)
        ids, own = x.ids.ravel(), jax.tree.map(jnp.ravel, x.weights)
        if x.bags is None and length <= _LONGEST_BAG:
            kernel = Kernel("pool", "bags.cuh", "PoolBag(task, group);", row_layout(math.prod(row)))
            args = {**terms_of(table, ids, own), "length": length, "pooled": pooled}
            tasks.append(Task(kernel, count, args))
            continue
        # Pooling is then a merge, in which the bags play the ids, and the table the gradient.
        bags = lax.iota(jnp.int32, len(ids)) // length if x.bags is None else x.bags
        zeros = jnp.zeros((count, *row), jnp.float32)
        merges[pooled] = with_sums(_SET, zeros, Batch(bags, table, ids, own))
    launch(tasks)
    for pooled, written in zip(merges, update_tables(list(merges.values())), strict=True):
        pooled.value = written.stores[0].reshape(pooled.value.shape)
    return [x.value for x in outputs]


@implements(dots, lambda x, rows: _can_pool([x]))
def _dots(x: Pool, rows: Rows) -> jax.Array:
    result, width = Output.new(x.ids.shape, jnp.float32), math.prod(x.table.shape[1:])
    args: dict[str, Argument] = {"table": x.table, "num_rows": len(x.table), "ids": x.ids}
    args |= {"dots": result, "rows": rows, "num_bags": rows.size // width, "bags": x.bags}
    args["length"] = x.ids.shape[-1] if x.bags is None else 1
    kernel = Kernel("dots", "bags.cuh", "DotWithBag(task, group);", row_layout(width))
    launch([Task(kernel, x.ids.size, args)])
    return result.value
