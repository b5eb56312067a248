"""The operations that find distinct ids, with the hash sets of `device/sets.cuh`."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._types import Ids, Shaped
from jaxops.backends.cuda.call import implements
from jaxops.backends.cuda.launch import Argument, Kernel, Offset, Output, Task, launch
from jaxops.rows.group import Groups, find_groups, groups_from_firsts
from jaxops.rows.indexing import PAD
from jaxops.rows.stale import Query, Stale, stale_rows

_CONSTANTS = {"kLanes": 1}
_ENTER = Kernel("enter", "sets.cuh", "EnterId(task, group);", _CONSTANTS)
_FIRST = Kernel("first", "sets.cuh", "ListIfFirst(task, group);", _CONSTANTS)
_STALE = Kernel("stale", "sets.cuh", "ListIfStale(task, group);", _CONSTANTS)


def set_size(length: int) -> int:
    return 1 << (2 * length - 1).bit_length()


def fits_a_set(items: Shaped, *_: object, **__: object) -> bool:
    """Whether there are items, and few enough that int32 can index their sets."""
    return 0 < items.shape[0] <= 2**27


class Entered(NamedTuple):
    distinct: Ids
    """Each id at its first position, and `PAD` everywhere else."""
    firsts: Ids
    """For each id, its first position."""
    set: jax.Array
    """The hash set, followed by the number of distinct ids."""


def enter(ids: Ids, num_rows: int) -> Entered:
    size = set_size(len(ids))
    zeros = Output(jnp.zeros(size + 1, jnp.int32))
    slots, firsts, distinct = (Output.new(ids.shape, jnp.int32) for _ in range(3))
    args: dict[str, Argument] = {"ids": ids, "length": len(ids), "num_rows": num_rows}
    args |= {"set": zeros, "set_size": size, "number": Offset(zeros, size), "slots": slots}
    launch([Task(_ENTER, len(ids), args)])
    launch([Task(_FIRST, len(ids), args | {"firsts": firsts, "distinct": distinct})])
    return Entered(distinct.value, firsts.value, zeros.value)


@implements(find_groups, fits_a_set)
def _group(ids: Ids, *, num_rows: int, may_have_gaps: bool) -> Groups:
    distinct, firsts, found = enter(ids, num_rows)
    if may_have_gaps:
        return Groups(distinct, firsts, found[-1])
    return groups_from_firsts(jnp.where(firsts == PAD, PAD, ids), firsts)


@implements(stale_rows, lambda queries: all(fits_a_set(x.ids) and x.stamps.size for x in queries))
def _stale(queries: list[Query]) -> list[Stale]:
    """One array of zeros holds each table's hash set, and after each set, the table's count."""
    sizes = [set_size(len(x.ids)) for x in queries]
    starts = list(itertools.accumulate((size + 1 for size in sizes), initial=0))
    zeros = Output(jnp.zeros(starts[-1], jnp.int32))
    lists = [Output.new(x.ids.shape, jnp.int32) for x in queries]

    def task(i: int) -> Task:
        stamps, now, ids = queries[i]
        args: dict[str, Argument] = {"ids": ids, "stamps": Offset(stamps, 0), "now": now}
        args |= {"set": Offset(zeros, starts[i]), "set_size": sizes[i], "stale": lists[i]}
        args |= {"number": Offset(zeros, starts[i + 1] - 1), "num_rows": stamps.size}
        return Task(_STALE, len(ids), args)

    launch(list(map(task, range(len(queries)))))
    pairs = zip(lists, starts[1:], strict=True)
    return [Stale(stale.value, zeros.value[end - 1]) for stale, end in pairs]
