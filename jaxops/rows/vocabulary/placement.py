"""Choosing which of its two buckets each new key enters.

A key should enter the bucket that has more empty ways. That keeps the buckets so even that almost
none is full before the table is. If both are full, the key should evict the older of their two
oldest keys. But all the keys of a batch choose at once, and many may choose one bucket. So they
choose in rounds. In each round, every key that still has no way asks its better bucket, and each
bucket serves its queue, in the order of the list, up to a quota:

    rounds 0, 1, 2   half of its empty ways, so that even a huge batch fills the buckets evenly
    rounds 3, 4      all of its empty ways
    rounds 5, 6      every way that this call has not used, the oldest first

A bucket that refuses a key in round 3 or 5 has nothing left, so the key asks its other bucket next.
Hence a key evicts only if both of its buckets are full, and goes without only if this call has
used every way in both. The kernels, in placement.h and placement.cuh, must agree with this module
bit for bit.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids, Keys
from jaxops.lowering.cumulative import running_sum
from jaxops.rows.indexing import PAD, gather, scatter
from jaxops.rows.vocabulary.directory import EMPTY, Directory

FIRST_FILLING, FIRST_EVICTING, NUM_ROUNDS = 3, 5, 7


class _Queues(NamedTuple):
    """The keys' buckets, `[keys, 2]`, sorted once for all the rounds."""

    order: Ids
    marks: Ids
    """For each bucket of each key, where the bucket's queue starts, the key stands, and it ends."""

    @classmethod
    def of(cls, buckets: Ids) -> "_Queues":
        positions = lax.iota(jnp.int32, buckets.size)
        ordered, order = lax.sort_key_val(buckets.ravel(), positions)
        is_start = (positions == 0) | (ordered != jnp.roll(ordered, 1))
        queue = running_sum(is_start) - 1
        bounds = jnp.full_like(order, buckets.size, shape=buckets.size + 1)
        bounds = scatter(bounds, jnp.where(is_start, queue, PAD), "set", positions)
        marks = jnp.stack([gather(bounds, queue), positions, gather(bounds, queue + 1)], 1)
        return cls(order, scatter(jnp.zeros_like(marks), order, "set", marks))

    def lengths(self, asks: jax.Array) -> tuple[jax.Array, jax.Array]:
        """How many keys ask each bucket ahead of this key, and how many ask it in all."""
        before = jnp.pad(running_sum(gather(asks.ravel(), self.order)), (1, 0))
        start, own, end = gather(before, self.marks.ravel()).reshape(-1, 3).T
        return (own - start).reshape(asks.shape), (end - start).reshape(asks.shape)


def place(own: Directory, keys: Keys, is_wanted: jax.Array, now: jax.Array) -> Ids:
    """An entry for each key that `is_wanted`, or `PAD` if it finds no room. Those are distinct."""
    buckets = jnp.stack([own.first_bucket(keys), own.second_bucket(keys)], 1)
    ages = own.ages(buckets.ravel(), now).reshape(*buckets.shape, -1)
    num_empty, num_unused = (x.sum(2, jnp.int32) for x in (ages == EMPTY, ages > 0))
    oldest = jnp.where(ages == EMPTY, 0, ages).max(2)
    queues = _Queues.of(buckets)

    def serve(round: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        given, turns = carry
        empty = jnp.maximum(num_empty - given, 0)
        age = jnp.where(given < num_unused, oldest, 0)
        prefers_second = jnp.where(empty.any(1), empty[:, 1] > empty[:, 0], age[:, 1] > age[:, 0])
        is_open = is_wanted & (turns < 0).all(1)
        asks = is_open[:, None] & jnp.stack([~prefers_second, prefers_second], 1)
        quota = jnp.where(round < FIRST_FILLING, (empty + 1) // 2, empty)
        quota = jnp.where(round < FIRST_EVICTING, quota, num_unused - given)
        ahead, total = queues.lengths(asks)
        turns = jnp.where(asks & (ahead < quota), given + ahead, turns)
        return given + jnp.minimum(total, quota), turns

    start = jnp.zeros_like(num_empty), jnp.full_like(num_empty, -1)
    rounds = functools.partial(lax.fori_loop, 0, NUM_ROUNDS, serve)
    # An accelerator would wait for the host at each turn of a loop.
    unrolled = functools.partial(rounds, unroll=True)
    _, turns = lax.platform_dependent(start, cpu=rounds, default=unrolled)
    chosen = jnp.where(turns[:, 0] >= 0, buckets[:, 0], buckets[:, 1])
    return own.entry_in_turn(chosen, turns.max(1), now)
