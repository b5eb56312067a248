"""A vocabulary in plain Python, one key at a time. Nothing here comes from jaxops.

Its clock never wraps, and its keys are integers.
"""

import collections

from tests.reference import PAD

HALF_LIFE = 2**15


def mix(x):
    x %= 2**32
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    return x ^ x >> 16


def hashes(key):
    high = mix((key >> 32) + 0x9E3779B9)
    first = mix(key % 2**32 ^ high)
    return first, mix(first + high)


class Slots:
    """Numbered slots in buckets, each of which may hold a key and the time of its last use."""

    def __init__(self, size, num_buckets):
        sizes = [len(range(i, size, num_buckets)) for i in range(num_buckets)]
        self.buckets = [range(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(num_buckets)]
        self.row_of, self.key_in, self.used = {}, {}, {}

    def place(self, key, now):
        """Uses the key's slot, or gives it one if there is room. Returns any key that it evicts."""
        bucket = self.buckets[hashes(key)[0] * len(self.buckets) >> 32]
        slot = self.row_of.get(key, min(bucket, key=lambda x: self.used.get(x, -1)))
        evicted = None
        if key not in self.row_of:
            if self.used.get(slot) == now:
                return None
            self.remove(evicted := self.key_in.get(slot))
        self.row_of[key], self.key_in[slot], self.used[slot] = slot, key, now
        return evicted

    def remove(self, key):
        if (slot := self.row_of.pop(key, None)) is not None:
            del self.key_in[slot], self.used[slot]


class Vocabulary:
    def __init__(self, num_rows, min_count, num_shared):
        self.size, self.min_count, self.num_shared = num_rows - num_shared, min_count, num_shared
        num_buckets = -(-self.size // 64)
        self.own, self.waiting = Slots(self.size, num_buckets), Slots(64 * num_buckets, num_buckets)
        self.counts, self.now = {}, 0
        self.num_admitted = self.num_evicted = self.num_on_shared = 0

    def find(self, key):
        return self.own.row_of.get(key, self.size + hashes(key)[1] % self.num_shared)

    def admit(self, keys, where):
        seen = collections.Counter(key for key, is_used in zip(keys, where, strict=True) if is_used)
        self.now += min(-(-64 * seen.total() // len(self.own.buckets)), HALF_LIFE // 16)
        for key in seen.keys() & self.own.row_of.keys():
            self.own.place(key, self.now)
        new = sorted(seen.keys() - self.own.row_of.keys())
        for key in new:
            self.counts[key] = min(self.count(key) + seen[key], self.min_count)
            if self.counts[key] == self.min_count:
                self.num_evicted += self.own.place(key, self.now) is not None
        admitted = self.own.row_of.keys() & new
        for key in admitted:
            self.waiting.remove(key)
        if self.min_count > 1:
            for key in sorted(set(new) - admitted, key=lambda x: (x not in self.waiting.row_of, x)):
                self.waiting.place(key, self.now)
        self.num_admitted += len(admitted)
        self.num_on_shared += len(new) - len(admitted)
        fresh = [PAD] * len(keys)
        for i, key in enumerate(keys):
            if where[i] and key in admitted:
                admitted.remove(key)
                fresh[i] = self.find(key)
        return list(map(self.find, keys)), fresh

    def count(self, key):
        if key not in self.waiting.row_of:
            return 0
        idle = self.now - self.waiting.used[self.waiting.row_of[key]]
        return self.counts[key] >> idle // HALF_LIFE
