"""A hash table of 64-bit keys, of a fixed size, that forgets those that were used longest ago.

Its rows are divided among buckets as evenly as they can be, at most 64 to each. A key can only be
in the two buckets that its hash names, so no search has a loop. This is a set-associative cache, so
the 64 positions in a bucket are its *ways*. Each way has a *tag*, which is one more byte of its
key's hash or else 0 for none, and a *stamp*, which is the time of its last use. Tags and stamps are
indexed by *entry*, `64 * bucket + way`, and keys by row:

    130 rows make 3 buckets, of rows 0 to 43, 44 to 86 and 87 to 129. Entry 65 is row 45.

A directory is saved with the state, so `hash_keys`, the buckets and `row_of` are part of the state
format. The kernels, in directory.h and directory.cuh, must agree with this module bit for bit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._types import Ids, Keys
from jaxops.rows.indexing import GOLDEN, PAD, gather, mix, scatter

NUM_WAYS = 64
EMPTY = np.uint32(2**32 - 1)
"""The age of an empty way, which is older than any other."""


def hash_keys(keys: Keys) -> tuple[jax.Array, jax.Array]:
    """Two uint32 for each key. One gives its first bucket, and the other all the rest."""
    high = mix(keys[:, 1] + GOLDEN)
    first = mix(keys[:, 0] ^ high)
    return first, mix(first + high)


def empty(num_rows: int, capacity: int) -> tuple[Keys, jax.Array, jax.Array]:
    """The keys, tags and stamps of a directory that uses the first `capacity` of its rows."""
    shape = -(-capacity // NUM_WAYS), NUM_WAYS
    keys = jnp.zeros((num_rows, 2), jnp.uint32)
    return keys, jnp.zeros(shape, jnp.uint8), jnp.zeros(shape, jnp.uint32)


class Directory(NamedTuple):
    """In a list of entries that a method takes or gives, `PAD` stands for no entry."""

    keys: Keys
    tags: jax.Array
    stamps: jax.Array
    capacity: jax.Array

    def first_bucket(self, keys: Keys) -> Ids:
        return _high_word(hash_keys(keys)[0], len(self.tags)).astype(jnp.int32)

    def second_bucket(self, keys: Keys) -> Ids:
        """It is another than the first, unless there is only one."""
        skipped = _high_word(mix(hash_keys(keys)[1] + GOLDEN), len(self.tags) - 1)
        return (self.first_bucket(keys) + 1 + skipped.astype(jnp.int32)) % len(self.tags)

    def row_of(self, entries: Ids) -> Ids:
        """The row of each entry; `PAD` for a way that its bucket is too small to have."""
        buckets, ways = entries // NUM_WAYS, entries % NUM_WAYS
        size, num_larger = divmod(self.capacity, len(self.tags))
        exists = (entries != PAD) & (ways < size + (buckets < num_larger).astype(jnp.int32))
        return jnp.where(exists, buckets * size + jnp.minimum(buckets, num_larger) + ways, PAD)

    def occupied(self) -> jax.Array:
        rows = self.row_of(lax.iota(jnp.int32, self.tags.size))
        return scatter(jnp.zeros(len(self.keys), bool), rows, "set", self.tags.ravel() != 0)

    def find(self, keys: Keys) -> Ids:
        """The entry of each key. Keys may repeat."""
        buckets = self.first_bucket(keys), self.second_bucket(keys)
        return jnp.minimum(*(self.find_in(x, keys) for x in buckets))

    def find_in(self, buckets: Ids, keys: Keys) -> Ids:
        entries = _entries_in(buckets)
        has_tag = gather(self.tags, buckets) == _tag_of(keys)[:, None]
        held = gather(self.keys, jnp.where(has_tag, self.row_of(entries), 0))
        is_same = (held[..., 0] == keys[:, :1]) & (held[..., 1] == keys[:, 1:])
        return jnp.where(has_tag & is_same, entries, PAD).min(1)

    def ages(self, buckets: Ids, now: jax.Array) -> jax.Array:
        """How long each way of the buckets has been unused; 0 for one that a bucket lacks."""
        # The difference is right even if the clock has wrapped round.
        ages = jnp.minimum(now - gather(self.stamps, buckets), EMPTY - 1)
        ages = jnp.where(gather(self.tags, buckets) == 0, EMPTY, ages)
        return jnp.where(self.row_of(_entries_in(buckets)) == PAD, 0, ages)

    def entry_in_turn(self, buckets: Ids, turns: jax.Array, now: jax.Array) -> Ids:
        """The entry that each bucket gives away in that turn, counted from 0; `PAD` if none.

        Empty ways go first, and then the longest unused. Ties go to the lowest. A way that was
        used `now` is never given.
        """
        ages, turns = self.ages(buckets, now), jnp.where(turns < NUM_WAYS, turns, -1)
        ways = lax.platform_dependent(ages, turns, cpu=_by_rounds, default=_by_sorting)
        has_room = (turns >= 0) & (turns < jnp.sum(ages > 0, 1, jnp.int32))
        return jnp.where(has_room, buckets * NUM_WAYS + ways, PAD)

    def touch(self, entries: Ids, now: jax.Array) -> "Directory":
        stamps = jnp.broadcast_to(now, entries.shape)
        return self._replace(stamps=scatter(self.stamps, entries, "set", stamps))

    def enter(self, entries: Ids, keys: Keys, now: jax.Array) -> "Directory":
        return self.touch(entries, now)._replace(
            keys=scatter(self.keys, self.row_of(entries), "set", keys),
            tags=scatter(self.tags, entries, "set", _tag_of(keys)),
        )

    def remove(self, entries: Ids) -> "Directory":
        no_tags = jnp.zeros_like(entries, jnp.uint8)
        return self._replace(tags=scatter(self.tags, entries, "set", no_tags))


def _high_word(x: jax.Array, factor: int) -> jax.Array:
    """`x * factor >> 32`, from products of halves. JAX 0.10 cannot put `lax.mulhi` on a mesh."""
    (x_high, x_low), (high, low) = divmod(x, 2**16), divmod(factor, 2**16)
    middle = x_high * low + (x_low * low >> 16)
    return x_high * high + (middle >> 16) + ((x_low * high + middle % 2**16) >> 16)


def _tag_of(keys: Keys) -> jax.Array:
    return jnp.maximum(hash_keys(keys)[1] >> 24, 1).astype(jnp.uint8)


def _entries_in(buckets: Ids) -> jax.Array:
    return buckets[:, None] * NUM_WAYS + lax.iota(jnp.int32, NUM_WAYS)[None]


def _by_sorting(ages: jax.Array, turns: jax.Array) -> jax.Array:
    """For each key, the way that is `turns`-th oldest in its bucket. Suits an accelerator."""
    ways = lax.broadcasted_iota(jnp.int32, ages.shape, 1)
    _, ordered = lax.sort_key_val(~ages, ways)
    return jnp.where(ways == turns[:, None], ordered, 0).max(1)


def _by_rounds(ages: jax.Array, turns: jax.Array) -> jax.Array:
    """The same, by taking the oldest away again and again. Suits a CPU, where sorts are slow."""
    ways = lax.broadcasted_iota(jnp.int32, ages.shape, 1)

    def take(turn: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ages, chosen = carry
        oldest = jnp.where(ages == ages.max(1, keepdims=True), ways, NUM_WAYS).min(1)
        ages = jnp.where(ways == oldest[:, None], 0, ages)
        return ages, jnp.where(turns == turn, oldest, chosen)

    return lax.fori_loop(jnp.int32(0), turns.max() + 1, take, (ages, turns))[1]
