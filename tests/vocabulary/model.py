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

    def buckets_of(self, key):
        count, (bits, other_bits) = len(self.buckets), hashes(key)
        first = bits * count >> 32
        second = (first + 1 + (mix(other_bits + 0x9E3779B9) * (count - 1) >> 32)) % count
        return self.buckets[first], self.buckets[second]

    def num_empty(self, bucket):
        return sum(slot not in self.used for slot in bucket)

    def oldest(self, bucket):
        return min(bucket, key=lambda slot: self.used.get(slot, -1))

    def merit(self, bucket):
        """Its number of empty slots, and if it has none, how early its oldest was used."""
        return self.num_empty(bucket), -self.used.get(self.oldest(bucket), 0)

    def use(self, key, bucket, now):
        """Uses the key's slot, or gives it one if there is room. Returns any key that it evicts."""
        slot = self.row_of.get(key, self.oldest(bucket))
        evicted = None
        if key not in self.row_of:
            if self.used.get(slot) == now:
                return None
            self.remove(evicted := self.key_in.get(slot))
        self.row_of[key], self.key_in[slot], self.used[slot] = slot, key, now
        return evicted

    def place(self, keys, now):
        """Gives keys slots in the better of their buckets. Returns the number of evictions."""
        keys, num_evicted = sorted(keys, key=lambda x: (self.buckets_of(x)[0].start, x)), 0
        for phase in ["halve"] * 3 + ["fill"] * 2 + ["evict"] * 2:
            merits = {x: self.merit(x) for x in self.buckets}
            for key in [x for x in keys if x not in self.row_of]:
                bucket = max(self.buckets_of(key), key=merits.get)
                kept = {"halve": merits[bucket][0] // 2, "fill": 0, "evict": -1}[phase]
                if self.num_empty(bucket) > kept:
                    num_evicted += self.use(key, bucket, now) is not None
        return num_evicted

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
            self.own.used[self.own.row_of[key]] = self.now
        new = sorted(seen.keys() - self.own.row_of.keys())
        for key in new:
            self.counts[key] = min(self.count(key) + seen[key], self.min_count)
        earned = [key for key in new if self.counts[key] == self.min_count]
        self.num_evicted += self.own.place(earned, self.now)
        admitted = self.own.row_of.keys() & new
        for key in admitted:
            self.waiting.remove(key)
        if self.min_count > 1:
            for key in sorted(set(new) - admitted, key=lambda x: (x not in self.waiting.row_of, x)):
                self.waiting.use(key, self.waiting.buckets_of(key)[0], self.now)
        self.num_admitted += len(admitted)
        self.num_on_shared += len(new) - len(admitted)
        fresh = [PAD] * len(keys)
        for i, key in enumerate(keys):
            if where[i] and key in admitted:
                admitted.remove(key)
                fresh[i] = self.find(key)
        return list(map(self.find, keys)), fresh

    def remove(self, keys):
        freed = []
        for key in keys:
            freed.append(self.own.row_of.get(key, PAD))
            self.own.remove(key)
            self.waiting.remove(key)
        return freed

    def count(self, key):
        if key not in self.waiting.row_of:
            return 0
        idle = self.now - self.waiting.used[self.waiting.row_of[key]]
        return self.counts[key] >> idle // HALF_LIFE
