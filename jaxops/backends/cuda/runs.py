"""Sorting batches into runs of equal ids, in the form that `device/runs.cuh` reads.

All the batches share one sort. Each table's ids are moved to a range of keys of its own, which ends
with one more key for the ids that name no row. So every batch keeps its place in the joint list:

    rows 5, ids [4, PAD, 1]    rows 3, ids [2, 0]    give the keys [1, 4, 5 | 6, 8]
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._types import Ids, Rows
from jaxops.backends.cuda.launch import Argument, Kernel, Offset, Output, Task, launch
from jaxops.backends.cuda.tuning import TUNING, row_layout
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD

_FAN = 32
# A batch that is longer than one of these gets that level of block sums.
_LEVELS = 2**7, 2**14
# XLA gives a much shorter list a bitonic sort, which is slow. One of this length gets a radix sort.
_RADIX_LENGTH = 2**15
_BY_COUNTING = Kernel(
    "sort", "sort.cuh", "SortByCounting(task, group);", {"kLanes": 32, "kRanked": 4}
)


class Runs(NamedTuple):
    """A batch that a kernel can sum, as the arguments and constants that the kernel needs."""

    keys: Offset
    first_key: int
    num_rows: int
    length: int
    terms: Mapping[str, Argument]
    """The arguments of `device/terms.cuh`, and the block sums."""
    is_merged: bool
    most_levels: int = 0
    """How many levels of block sums the kernel can read. Tables of one width agree on it, so that
    they share kernels."""
    rows: Ids | None = None
    """If the ids are not rows themselves, the row of each, or `PAD`."""

    @property
    def num_levels(self) -> int:
        return 0 if self.is_merged else sum(self.length > x for x in _LEVELS)

    @property
    def id_args(self) -> dict[str, Argument]:
        return {x: getattr(self, x) for x in ("keys", "first_key", "num_rows", "length")}

    @property
    def constants(self) -> dict[str, int]:
        return {"kIsMerged": self.is_merged, "kLevels": self.most_levels, "kFan": _FAN}

    def merged_ids(self) -> Ids:
        """Each id at the start of its run, and `PAD` everywhere else."""
        keys, start = self.keys
        assert not isinstance(keys, Output)
        ids = keys[start : start + self.length] - np.uint32(self.first_key)
        is_start = ids != jnp.pad(ids[:-1], (1, 0), constant_values=self.num_rows)
        return jnp.where(is_start & (ids < self.num_rows), ids.astype(jnp.int32), PAD)


def terms_of(values: Rows, sources: Ids | None, weights: jax.Array | None) -> dict[str, Argument]:
    """The arguments of `device/terms.cuh`, for terms that are in their own order."""
    lists: dict[str, Argument] = {"origins": None, "sources": sources, "weights": weights}
    return lists | {"values": Offset(values, 0), "num_values": len(values)}


def to_runs(batches: Sequence[Batch], nums_rows: Sequence[int | None]) -> list[Runs]:
    """A batch that is merged already stays in its order."""
    sizes = [PAD if x is None else x for x in nums_rows]
    lists = [
        # Without weights, the sort can move the bags themselves, and so spare each term a load.
        _List(x.ids, x.bags if x.weights is None else None, size)
        for x, size in zip(batches, sizes, strict=True)
        if not x.is_merged
    ]
    is_short = sum(len(x.ids) ** 2 for x in lists) <= TUNING.most_comparisons
    ordered = _sort_by_counting(lists) if is_short else _sort_by_xla(lists)

    def runs(batch: Batch, num_rows: int) -> Runs:
        keys, first_key = Offset(batch.ids, 0), 0
        terms = terms_of(batch.values, batch.bags, batch.weights)
        if not batch.is_merged:
            keys, first_key, moved = next(ordered)
            terms["sources" if batch.weights is None else "origins"] = moved
        return Runs(keys, first_key, num_rows, len(batch.ids), terms, batch.is_merged)

    result = list(map(runs, batches, sizes))
    widths = [math.prod(x.values.shape[1:]) for x in batches]
    for level in range(1, len(_LEVELS) + 1):
        result = _with_block_sums(result, widths, level)
    return result


class _List(NamedTuple):
    ids: Ids
    payload: Ids | None
    """What moves with each id. None stands for the ids' positions."""
    num_rows: int


class _Sorted(NamedTuple):
    keys: Offset
    first_key: int
    payload: Offset


def _sort_by_counting(lists: Sequence[_List]) -> Iterator[_Sorted]:
    tasks, results = [], []
    for ids, payload, num_rows in lists:
        keys, moved = Output.new(ids.shape, jnp.uint32), Output.new(ids.shape, jnp.int32)
        args: dict[str, Argument] = {"ids": ids, "payload": payload, "keys": keys, "moved": moved}
        num_groups = math.ceil(len(ids) / _BY_COUNTING.constants["kRanked"])
        tasks.append(
            Task(_BY_COUNTING, num_groups, args | {"length": len(ids), "num_rows": num_rows})
        )
        results.append((keys, moved))
    launch(tasks)
    return (_Sorted(Offset(keys.value, 0), 0, Offset(x.value, 0)) for keys, x in results)


def _sort_by_xla(lists: Sequence[_List]) -> Iterator[_Sorted]:
    """It takes more than one sort only if the tables have over 2^32 rows between them."""
    while lists:
        ends = itertools.accumulate(x.num_rows + 1 for x in lists)
        *first_keys, _ = 0, *itertools.takewhile(lambda end: end <= 2**32, ends)
        some, lists = lists[: len(first_keys)], lists[len(first_keys) :]
        keys = [
            jnp.minimum(x.ids.astype(jnp.uint32), np.uint32(x.num_rows)) + np.uint32(first)
            for x, first in zip(some, first_keys, strict=True)
        ]
        payloads = [lax.iota(jnp.int32, len(ids)) if x is None else x for ids, x, _ in some]
        spare = max(_RADIX_LENGTH - sum(map(len, keys)), 0)
        joint, moved = lax.sort_key_val(
            jnp.concatenate([*keys, jnp.full(spare, 2**32 - 1, jnp.uint32)]),
            jnp.concatenate([*payloads, jnp.zeros(spare, jnp.int32)]),
        )
        starts = itertools.accumulate(map(len, keys), initial=0)
        for first_key, start in zip(first_keys, starts, strict=False):
            yield _Sorted(Offset(joint, start), first_key, Offset(moved, start))


def _with_block_sums(all_runs: Sequence[Runs], widths: Sequence[int], level: int) -> list[Runs]:
    """One more level of sums, for each batch that is long enough."""
    tasks, sums = [], dict[int, Output]()
    for i, (runs, width) in enumerate(zip(all_runs, widths, strict=True)):
        if runs.num_levels >= level:
            sums[i] = Output.new((runs.length // _FAN**level, width), jnp.float32)
            constants = row_layout(width) | runs.constants
            kernel = Kernel("block_sums", "runs.cuh", "SumBlock(task, group);", constants)
            args = {**runs.id_args, **runs.terms, "block_sums": sums[i]}
            tasks.append(Task(kernel, len(sums[i].value), args))
    launch(tasks)
    of_width = {widths[i]: x for i, x in sums.items()}

    def with_level(i: int, runs: Runs) -> Runs:
        if runs.is_merged or widths[i] not in of_width:
            return runs
        # A shorter batch gets another's sums, only so that the two have arguments of one type.
        own = Offset(sums.get(i, of_width[widths[i]]).value, 0)
        terms = {**runs.terms, f"sums{level}": own, "num_levels": runs.num_levels}
        return runs._replace(terms=terms, most_levels=level)

    return list(itertools.starmap(with_level, enumerate(all_runs)))
