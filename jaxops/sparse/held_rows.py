"""Running sums for a bounded number of rows, found by id through a hash table.

Adding costs in proportion to the ids added, whatever is already held.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._static import exportable
from jaxops._types import Flag, Ids, Leaf, PartialShape, Rows, Shape
from jaxops.lowering.cumulative import running_sum
from jaxops.lowering.loops import run_if
from jaxops.rows.accumulator.buckets import EMPTY
from jaxops.rows.accumulator.drain import drain
from jaxops.rows.accumulator.find import find, with_new
from jaxops.rows.accumulator.hold import hold
from jaxops.rows.accumulator.insert import insert
from jaxops.rows.batch import Batch
from jaxops.rows.group import Groups, group, groups_of_distinct
from jaxops.rows.indexing import PAD
from jaxops.rows.merge import merge_with_zeros
from jaxops.rows.stacks import count_rows
from jaxops.rows.write import write_rows
from jaxops.sharding import mesh
from jaxops.sharding.split import split_of

MAX_CAPACITY = 2**28


@exportable
class HeldRows(NamedTuple):
    """The rows of one table that an accumulator holds, in order of arrival."""

    indices: Ids
    """`size` distinct ids, then `PAD`."""
    values: Rows
    weights: jax.Array
    """For each row, the total weight of the gradients that listed it."""
    size: jax.Array
    buckets: jax.Array
    """Positions in `indices`, by hash of the id. At most a quarter are in use."""


class Location(NamedTuple):
    """Where the rows of a gradient would go."""

    groups: Groups
    positions: Ids
    size: jax.Array
    """The number of rows that would then be held, which may exceed the capacity."""


def empty(
    capacity: int, row_shape: Shape, dtype: DTypeLike, weight_dtype: DTypeLike, beside: Leaf = None
) -> HeldRows:
    """No rows. With a table as `beside`, they are split over devices as it is, if sizes allow."""
    num_buckets = 1 << (4 * capacity - 1).bit_length()
    split = None if beside is None else split_of(beside, beside.ndim - len(row_shape))
    if split and (capacity % split.size or num_buckets % split.size):
        split = None

    def full(shape: Shape, fill: int, dtype: DTypeLike) -> jax.Array:
        return mesh.full_beside(
            beside if split else None, shape, fill, dtype, split and split.spec()
        )

    return HeldRows(
        indices=full((capacity,), PAD, jnp.int32),
        values=full((capacity, *row_shape), 0, dtype),
        weights=full((capacity,), 0, weight_dtype),
        size=jnp.zeros((), jnp.int32),
        buckets=full((num_buckets,), EMPTY, jnp.int32),
    )


def arranged(held: HeldRows, batch: Batch, num_rows: int | None) -> Batch:
    """The same sum, merged and split if the held rows are split, and else on every device."""
    if (split := split_of(held.indices)) and batch.ids.size:
        return merge_with_zeros(batch, num_rows, split)
    return jax.tree.map(mesh.replicate, batch)


def row_axes(held: HeldRows, shape: PartialShape) -> int:
    """How many axes make up a row's id, in the table of this shape whose rows are held."""
    return len(shape) - held.values.ndim + 1


def num_rows(held: HeldRows, shape: PartialShape) -> int | None:
    return count_rows(shape, row_axes(held, shape))


def locate(held: HeldRows, batch: Batch, num_rows: int | None) -> Location:
    if batch.is_merged:
        groups = groups_of_distinct(batch.ids)
    else:
        groups = group(batch.ids, num_rows, may_have_gaps=True)
    return Location(groups, *find(held.buckets, held.indices, held.size, groups.ids))


def relocate(location: Location) -> Location:
    """Where the same rows would go if nothing were held."""
    return Location(location.groups, *with_new(None, jnp.int32(0), location.groups.ids))


def add(
    held: HeldRows, location: Location, batch: Batch, weight: jax.Array, accept: Flag
) -> tuple[HeldRows, Ids]:
    """Adds the rows if `accept` holds, which it must not if they overflow; else changes nothing.

    The ids are not entered yet. Also returns, for `enter`, the position of each id that is new.
    """
    ids, target, _ = location.groups
    positions = jnp.where(accept, location.positions, PAD)
    if ids.size == 0:
        return held, positions
    values, weights = hold(held.values, held.weights, positions, weight, batch.replace(ids=target))
    size = jnp.where(accept, location.size, held.size)
    added = held._replace(values=values, weights=weights, size=size)
    return added, jnp.where(positions >= held.size, positions, PAD)


def enter(held: HeldRows, ids: Ids, positions: Ids, hashed: bool) -> HeldRows:
    """Records the ids of new rows. Until they are `hashed` too, they can only be released."""
    if ids.size == 0:
        return held
    if not hashed:
        return held._replace(indices=write_rows(held.indices, positions, ids))
    buckets, indices = insert(held.buckets, held.indices, ids, positions)
    return held._replace(indices=indices, buckets=buckets)


def with_room(held: HeldRows, location: Location) -> HeldRows:
    """The same rows, with room for a gradient that fits alone. Its rows cannot be found later."""
    count = jax.core.min_dim(location.groups.ids.shape[0], len(held.indices))

    def longer(x: jax.Array, fill: int) -> jax.Array:
        return jnp.concatenate([x, jnp.full_like(x[:count], fill)])

    values, weights = longer(held.values, 0), longer(held.weights, 0)
    return held._replace(indices=longer(held.indices, PAD), values=values, weights=weights)


@jax.jit
def drop(held: HeldRows, ids: Ids) -> HeldRows:
    """The held rows, as if no gradient had listed these ids."""
    distinct = group(ids, None, may_have_gaps=True).ids
    positions, _ = find(held.buckets, held.indices, held.size, distinct)
    positions = mesh.replicate(jnp.where(positions < held.size, positions, PAD))

    # An entry cannot be taken out of the buckets, so the rest are entered anew. That costs the
    # capacity, but is rare: a vocabulary recycles the rows that have been idle for longest.
    def rebuild(held: HeldRows) -> HeldRows:
        left = write_rows(mesh.replicate(held.indices), positions, jnp.full_like(positions, PAD))
        return renamed(held, left)

    return run_if(jnp.any(positions != PAD), rebuild, held)


def renamed(held: HeldRows, ids: Ids) -> HeldRows:
    """The held rows, with these distinct ids in place of `indices`. A row with `PAD` is dropped."""
    ranks = running_sum(ids != PAD)
    moved = jnp.where(ids != PAD, ranks - 1, PAD)
    blank = jnp.full_like(held.buckets, EMPTY), jnp.full_like(held.indices, PAD)
    buckets, indices = insert(*blank, ids, moved)
    values, weights = (write_rows(jnp.zeros_like(x), moved, x) for x in (held.values, held.weights))
    return HeldRows(indices, values, weights, ranks[-1], buckets)


def release(
    held: HeldRows, divisor: jax.Array, dtype: np.dtype, ready: Flag
) -> tuple[Ids, Rows, HeldRows]:
    """If `ready`, the ids, their sums over `divisor` and an empty record; else no rows and `held`.

    `divisor` is a scalar, or has an entry for each row.
    """
    divisors = jnp.broadcast_to(divisor, held.weights.shape)
    count = jnp.where(ready, held.size, 0)
    values, taken = drain(held.values, divisors.astype(held.values.dtype), count, dtype=dtype)
    left = HeldRows(
        indices=jnp.where(ready, PAD, held.indices),
        values=values,
        weights=drain(held.weights, divisors, count, dtype=held.weights.dtype)[0],
        size=jnp.where(ready, 0, held.size),
        # EMPTY is larger than any position, so this empties every bucket or none.
        buckets=jnp.maximum(held.buckets, jnp.where(ready, EMPTY, 0)),
    )
    return jnp.where(ready, held.indices, PAD), taken, left
