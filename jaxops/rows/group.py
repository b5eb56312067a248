"""Finding the distinct ids of a batch.

Shapes are fixed under `jit`, so the result keeps the batch's length, and is filled up with `PAD`:

    [7, 3, 7, PAD]    gives ids [7, 3, PAD, PAD], target [0, 1, 0, PAD] and size 2
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._types import Ids
from jaxops.lowering.cumulative import running_max, running_sum
from jaxops.lowering.operation import operation
from jaxops.rows.indexing import PAD, gather, is_row, scatter
from jaxops.sharding import mesh


class Groups(NamedTuple):
    ids: Ids
    """The distinct ids that name a row, in order of first appearance, and `PAD` for the rest."""
    target: Ids
    """For each id given, its position among the distinct ids; `PAD` if it names no row."""
    size: jax.Array


def group(ids: Ids, num_rows: int | None, may_have_gaps: bool = False) -> Groups:
    """If it `may_have_gaps`, `PAD` may lie among the distinct ids, which saves a GPU launches."""
    num_rows = PAD if num_rows is None else num_rows
    return find_groups(ids, num_rows=num_rows, may_have_gaps=may_have_gaps)


def without_repeats(ids: Ids) -> Ids:
    """The ids, with `PAD` in place of each one that has come before."""
    target, positions = group(ids, None).target, lax.iota(jnp.int32, ids.shape[0])
    firsts = scatter(jnp.full_like(ids, PAD), target, "min", positions)
    return jnp.where(gather(firsts, target) == positions, ids, PAD)


def groups_of_distinct(ids: Ids) -> Groups:
    """`group`, for ids that are distinct already. Each `PAD` stays where it is."""
    target = jnp.where(ids == PAD, PAD, jnp.arange(ids.shape[0], dtype=jnp.int32))
    return Groups(ids, target, jnp.sum(ids != PAD, dtype=jnp.int32))


@operation("group", lambda ids, **_: Groups(ids, ids, ids.update(shape=())))
@jax.jit(static_argnames=("num_rows", "may_have_gaps"))
def find_groups(ids: Ids, *, num_rows: int, may_have_gaps: bool) -> Groups:
    ids = mesh.replicate(jnp.where(is_row(ids, num_rows), ids, PAD))
    length = ids.shape[0]
    if length == 0:
        return Groups(ids, ids, jnp.int32(0))
    on_cpu = first_by_sorting if jax.export.is_symbolic_dim(length) else first_by_hashing
    first = lax.platform_dependent(ids, cpu=on_cpu, default=first_by_sorting)
    return groups_from_firsts(ids, first)


def groups_from_firsts(ids: Ids, first: Ids) -> Groups:
    """The groups, given the first position of each id. Each id is a row or `PAD`."""
    is_first = (first == jnp.arange(ids.shape[0], dtype=jnp.int32)) & (ids != PAD)
    seen = running_sum(is_first)
    target = jnp.where(ids == PAD, PAD, gather(seen, first) - 1)
    distinct = scatter(jnp.full_like(ids, PAD), jnp.where(is_first, target, PAD), "set", ids)
    return Groups(distinct, target, seen[-1])


def first_by_hashing(ids: Ids) -> Ids:
    """The first position of each id, in a few linear passes. Suits a CPU, where sorts are slow.

    Each round, the open positions compete for hash buckets and the lowest wins. Equal ids share a
    bucket, so all copies of a winner's id are settled at once. The rest retry with a new hash.
    """
    length = len(ids)
    bits = min((4 * length).bit_length(), 30)
    positions = jnp.arange(length, dtype=jnp.int32)

    def settle(carry: tuple[jax.Array, Ids]) -> tuple[jax.Array, Ids]:
        multiplier, first = carry
        is_open = first == length
        bucket = ((ids.astype(jnp.uint32) * multiplier) >> (32 - bits)).astype(jnp.int32)
        empty = jnp.full(1 << bits, length, jnp.int32)
        winner = gather(scatter(empty, jnp.where(is_open, bucket, PAD), "min", positions), bucket)
        first = jnp.where(is_open & (gather(ids, winner) == ids), winner, first)
        return multiplier * np.uint32(0x2C9277B5), first

    start = jnp.uint32(0x9E3779B1), jnp.full_like(ids, length)
    return lax.while_loop(lambda carry: jnp.any(carry[1] == length), settle, start)[1]


def first_by_sorting(ids: Ids) -> Ids:
    """The first position of each id, with no loop. Suits an accelerator."""
    positions = jnp.arange(ids.shape[0], dtype=jnp.int32)
    ordered, origin = lax.sort_key_val(ids, positions)
    run_start = running_max(jnp.where(ordered != jnp.roll(ordered, 1), positions, 0))
    return scatter(jnp.zeros_like(ids), origin, "set", gather(origin, run_start))
