"""Merging whole batches, each on one device or on all.

A CPU finds the distinct ids by hashing, and then sums their rows. Other platforms sort, as
`runs.py` says. Each step of that is a launch, which costs more than its work does. So batches of
one type are stacked, and a model's many tables share one merge.
"""

import collections
import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxops import _dtypes
from jaxops._types import Aval, PyTree, Rows
from jaxops.lowering.operation import ACCELERATORS, Implementation, operation, types_of
from jaxops.rows.batch import Batch
from jaxops.rows.group import group
from jaxops.rows.indexing import PAD, is_row, zero_padding
from jaxops.rows.runs import sum_by, sum_runs
from jaxops.sharding import mesh

_Counts = tuple[int | None, ...]


def row_types(batch: PyTree, dtype: DTypeLike | None = None) -> Aval:
    """Given a batch's types, that of a row for each id. By default it is float32 or wider."""
    shape, wide = (*batch.ids.shape, *batch.values.shape[1:]), _dtypes.wide(batch.dtype)
    return batch.values.update(shape=shape, dtype=dtype or wide, weak_type=False)


def _merged_types(batches: PyTree, nums_rows: _Counts) -> PyTree:
    return [Batch(x.ids, cast(Rows, row_types(x)), is_merged=True) for x in batches]


@operation("merge_all", _merged_types)
def merge_all(batches: Sequence[Batch], *, nums_rows: _Counts) -> list[Batch]:
    """For each batch, its distinct rows, and `PAD` with zeros in the other positions."""
    return list(map(merge_in_order, batches, nums_rows))


def merge_in_order(batch: Batch, num_rows: int | None) -> Batch:
    """The rows come first, in order of first appearance. After a sort, that takes a second one."""
    groups = group(batch.ids, num_rows)
    return Batch(groups.ids, sum_groups(batch.replace(ids=groups.target)), is_merged=True)


@operation("merge", row_types)
def sum_groups(batch: Batch) -> Rows:
    """A segment sum: row `i` is the sum of the batch's rows with id `i`. The length is kept."""
    return sum_by(batch.ids, _rows(batch), batch.ids.shape[0])


def _rows(batch: Batch) -> Rows:
    return _dtypes.widen(mesh.replicate(batch.rows()))


@jax.jit(static_argnames="nums_rows")
def _by_sorting(batches: Sequence[Batch], *, nums_rows: _Counts) -> list[Batch]:
    alike = collections.defaultdict[Batch, dict[int, Batch]](dict)
    for i, x in enumerate(batches):
        x = Batch(jnp.where(is_row(x.ids, nums_rows[i]), x.ids, PAD), x.values, x.bags, x.weights)
        alike[types_of(x)][i] = jax.tree.map(mesh.replicate, x)
    results = dict[int, Batch]()
    for same in alike.values():
        results |= zip(same, _side_by_side(list(same.values())), strict=True)
    return [results[i] for i in range(len(batches))]


def _side_by_side(batches: list[Batch]) -> list[Batch]:
    if len(batches) == 1:
        return [_by_id(*batches)]
    # The barriers keep the shared work out of each table's own kernels. Those are then all alike,
    # and compile once, provided that a table's position in the stack is not a constant in them.
    stack = lax.optimization_barrier(jax.tree.map(lambda *x: jnp.stack(x), *batches))
    merged = lax.optimization_barrier(jax.vmap(_by_id)(stack))
    positions = lax.optimization_barrier(list(np.arange(len(batches), dtype=np.uint32)))
    take = functools.partial(lax.dynamic_index_in_dim, keepdims=False)
    return [jax.tree.map(functools.partial(take, index=i), merged) for i in positions]


def _by_id(batch: Batch) -> Batch:
    ids, sums = sum_runs(batch.ids, _rows(batch), None)
    return Batch(ids, zero_padding(ids, sums), is_merged=True)


merge_all.add(Implementation(ACCELERATORS, _by_sorting))
