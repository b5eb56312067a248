"""Merging whole batches, each on one device or on all.

A CPU finds the distinct ids by hashing, and then sums their rows. Other platforms sort, as
`runs.py` says. Each step of that is a launch, which costs more than its work does. So batches of
one type are stacked, and a model's many tables share one merge.

Hashing lists the ids in order of first appearance at no cost. After a sort, that order takes a
second sort and another pass over the rows, so it is made only for a caller that asks for it.
"""

import collections
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxops import _dtypes
from jaxops._tree import chunks
from jaxops._types import Aval, Ids, Rows
from jaxops.lowering.operation import ACCELERATORS, Implementation, Operation
from jaxops.rows.batch import NUM_OPERANDS, Batch
from jaxops.rows.group import group
from jaxops.rows.indexing import PAD, gather, is_row, zero_padding
from jaxops.rows.runs import sum_by, sum_runs
from jaxops.sharding import mesh

_Counts = tuple[int | None, ...]


def merge_all(
    batches: Sequence[Batch], nums_rows: Sequence[int | None], *, in_order: bool = False
) -> list[Batch]:
    """For each batch, its distinct rows, and `PAD` with zeros in the other positions.

    With `in_order`, the rows come first, in order of first appearance.
    """
    operands = [x for batch in batches for x in batch.operands()]
    results = MERGE_ALL(*operands, nums_rows=tuple(nums_rows), in_order=in_order) if batches else []
    return [Batch(ids, sums, is_merged=True) for ids, sums in chunks(results, 2)]


def sum_groups(batch: Batch) -> Rows:
    """A segment sum: row `i` is the sum of the batch's rows with id `i`. The length is kept."""
    return SUM_GROUPS(*batch.operands())[0]


def row_types(ids: Aval, values: Aval, dtype: DTypeLike) -> Aval:
    """The type of a row for each id."""
    return values.update(shape=(*ids.shape, *values.shape[1:]), dtype=dtype, weak_type=False)


def _rows(batch: Batch) -> Rows:
    return _dtypes.widen(mesh.replicate(batch.rows()))


def _by_grouping(*operands: jax.Array, nums_rows: _Counts, in_order: bool) -> list[jax.Array]:
    results = []
    for own, num_rows in zip(chunks(operands, NUM_OPERANDS), nums_rows, strict=True):
        groups = group(own[0], num_rows)
        results += [groups.ids, sum_groups(Batch.of(groups.target, *own[1:]))]
    return results


@jax.jit(static_argnames=("nums_rows", "in_order"))
def _by_sorting(*operands: jax.Array, nums_rows: _Counts, in_order: bool) -> list[jax.Array]:
    alike = collections.defaultdict[tuple[Aval, ...], dict[int, Batch]](dict)
    for i, (ids, *rest) in enumerate(chunks(operands, NUM_OPERANDS)):
        batch = Batch.of(jnp.where(is_row(ids, nums_rows[i]), ids, PAD), *rest)
        alike[tuple(map(jax.typeof, (ids, *rest)))][i] = jax.tree.map(mesh.replicate, batch)
    results: dict[int, Sequence[jax.Array]] = {}
    merge_one = _by_first_appearance if in_order else _by_id
    for batches in alike.values():
        results |= zip(batches, _side_by_side(merge_one, list(batches.values())), strict=True)
    return [x for i in sorted(results) for x in results[i]]


def _side_by_side(
    merge_one: Callable[[Batch], tuple[Ids, Rows]], batches: list[Batch]
) -> list[tuple[Ids, Rows]]:
    if len(batches) == 1:
        return [merge_one(*batches)]
    # The barriers keep the shared work out of each table's own kernels. Those are then all alike,
    # and compile once, provided that a table's position in the stack is not a constant in them.
    stack = lax.optimization_barrier(jax.tree.map(lambda *x: jnp.stack(x), *batches))
    merged = lax.optimization_barrier(jax.vmap(merge_one)(stack))
    positions = lax.optimization_barrier(list(np.arange(len(batches), dtype=np.uint32)))
    take = functools.partial(lax.dynamic_index_in_dim, keepdims=False)
    return [(take(merged[0], i), take(merged[1], i)) for i in positions]


def _by_id(batch: Batch) -> tuple[Ids, Rows]:
    runs = sum_runs(batch.ids, _rows(batch), None)
    return runs.ids, zero_padding(runs.ids, runs.sums)


def _by_first_appearance(batch: Batch) -> tuple[Ids, Rows]:
    runs = sum_runs(batch.ids, _rows(batch), None)
    # A second sort puts the starts of the runs in order of first appearance.
    is_start, positions = runs.ids != PAD, lax.iota(jnp.int32, runs.ids.shape[0])
    firsts, starts = lax.sort_key_val(
        jnp.where(is_start, runs.origins, PAD), jnp.where(is_start, positions, 0), is_stable=False
    )
    ids = jnp.where(firsts == PAD, PAD, gather(runs.ids, starts))
    return ids, zero_padding(ids, gather(runs.sums, starts))


def _sum_type(ids: Aval, bags: Aval, weights: Aval, values: Aval) -> Aval:
    return row_types(ids, values, _dtypes.wide(values.dtype))


SUM_GROUPS = Operation(
    "merge",
    reference=lambda ids, *rest: [sum_by(ids, _rows(Batch.of(ids, *rest)), ids.shape[0])],
    result_types=lambda *operands: [_sum_type(*operands)],
)
MERGE_ALL = Operation(
    "merge_all",
    reference=_by_grouping,
    result_types=lambda *operands, **_: [
        x for own in chunks(operands, NUM_OPERANDS) for x in (own[0], _sum_type(*own))
    ],
)
MERGE_ALL.add(Implementation(ACCELERATORS, _by_sorting))
