"""Giving rows to new keys.

A vocabulary is one `Directory` of the keys that own a row, and with a `min_count`, a second one of
the keys that wait for a row, with their counts. Both have the same buckets, but a waiting key uses
only its first. In one call:

1. Each key that owns a row is stamped, which keeps it from being evicted.
2. Each other key adds its occurrences to what is left of its count.
3. Those that reach `min_count` take empty or old ways of their buckets, as `placement.py`
   describes, for as long as there are any. They leave the waiting list.
4. The rest stay on that list, or enter it in place of their bucket's empty or oldest ways.

Keys take turns in order of their first buckets, and then of their values, so the result does not
depend on the order of the batch. The reference sorts the batch in that order, which makes each of
the steps an operation on whole arrays.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Aval, Ids, Keys, PyTree
from jaxops.lowering.after import after
from jaxops.lowering.cumulative import rank_in_run, running_max
from jaxops.lowering.operation import operation
from jaxops.rows.indexing import PAD, gather, scatter
from jaxops.rows.vocabulary.directory import Directory
from jaxops.rows.vocabulary.look_up import look_up
from jaxops.rows.vocabulary.placement import place

HALF_LIFE = 2**15
"""A count halves each time that the clock runs this far without its key being seen."""


class Admitted(NamedTuple):
    rows: Ids
    fresh: Ids
    totals: jax.Array
    """The numbers of distinct keys that were admitted, were evicted, and are left with no row."""
    arrays: list[jax.Array]
    """The new keys, tags and stamps. Those of any waiting list follow, and then its counts."""


class _Sorted(NamedTuple):
    """A batch in order of first buckets and keys. Each run of equal keys is decided at its end."""

    keys: Keys
    buckets: Ids
    counts: jax.Array
    """The length of the run that ends here; 0 for any other position, and for a masked key."""
    firsts: Ids
    """The first position of the key in the batch as it was given."""


def _sort(own: Directory, keys: Keys, where: jax.Array) -> _Sorted:
    positions, end = lax.iota(jnp.int32, keys.shape[0]), len(own.tags)
    buckets = jnp.where(where, own.first_bucket(keys), end)
    buckets, high, low, origins = lax.sort((buckets, keys[:, 1], keys[:, 0], positions), num_keys=3)
    is_start = positions == 0
    for x in (buckets, high, low):
        is_start |= x != jnp.roll(x, 1)
    starts = running_max(jnp.where(is_start, positions, 0))
    counts = jnp.where(jnp.roll(is_start, -1) & (buckets != end), positions - starts + 1, 0)
    keys = jnp.stack([low, high], 1)
    return _Sorted(keys, jnp.minimum(buckets, end - 1), counts, gather(origins, starts))


def _result_types(keys: Aval, where: PyTree, now: Aval, own: PyTree, waiting: PyTree) -> Admitted:
    ids = where.update(dtype=jnp.dtype(jnp.int32))
    return Admitted(ids, ids, ids.update(shape=(3,)), [*own[:3], *waiting[:4]])


@operation("admit", _result_types)
def admit(
    keys: Keys, where: jax.Array, now: jax.Array, own: Directory, waiting: Sequence[jax.Array]
) -> Admitted:
    """`waiting` is empty, or is the waiting list's keys, tags, stamps, counts and `min_count`."""
    batch = _sort(own, keys, where)
    found = jnp.where(batch.counts > 0, own.find(batch.keys), PAD)
    own, is_new = own.touch(found, now), (batch.counts > 0) & (found == PAD)
    if waiting:
        entries, waiting_arrays = _after_waiting(own, batch, is_new, now, *waiting)
    else:
        entries, waiting_arrays = place(own, batch.keys, is_new, now), []
    is_admitted = entries != PAD
    is_eviction = is_admitted & (gather(own.tags, entries, 2) != 0)
    outcomes = jnp.stack([is_admitted, is_eviction, is_new & ~is_admitted])
    totals = outcomes.sum(1, jnp.int32)
    own = own.enter(after(entries, totals), batch.keys, now)
    firsts = jnp.where(is_admitted, batch.firsts, PAD)
    fresh = scatter(jnp.full_like(entries, PAD), firsts, "set", own.row_of(entries))
    return Admitted(look_up.reference(keys, own), fresh, totals, [*own[:3], *waiting_arrays])


def _after_waiting(
    own: Directory, batch: _Sorted, is_new: jax.Array, now: jax.Array, *state: jax.Array
) -> tuple[Ids, list[jax.Array]]:
    """The entries in `own` of the new keys that are admitted, and the new waiting list."""
    keys, tags, stamps, all_counts, min_count = state
    waiting = Directory(keys, tags, stamps, jnp.int32(tags.size))
    held = jnp.where(is_new, waiting.find_in(batch.buckets, batch.keys), PAD)
    halvings = jnp.minimum((now - gather(stamps, held, 2)) // HALF_LIFE, 31).astype(jnp.int32)
    counts = jnp.where(held == PAD, 0, gather(all_counts, held, 2) >> halvings)
    counts += jnp.minimum(batch.counts, min_count - counts)
    entries = place(own, batch.keys, is_new & (counts >= min_count), now)

    waits = is_new & (entries == PAD)
    held = after(held, counts)
    waiting = waiting.remove(jnp.where(waits, PAD, held)).touch(jnp.where(waits, held, PAD), now)
    enters = waits & (held == PAD)
    turns = rank_in_run(enters, batch.buckets != jnp.roll(batch.buckets, 1))
    entered = waiting.entry_in_turn(batch.buckets, jnp.where(enters, turns, -1), now)
    held = jnp.where(waits, jnp.minimum(held, entered), PAD)
    waiting = waiting.enter(held, batch.keys, now)
    return entries, [*waiting[:3], scatter(all_counts, held, "set", counts)]
