// A vocabulary's hash table, as jaxops/rows/vocabulary/directory.py defines it. It is saved with
// the state, so the hash and the rows of each bucket can never change.

#pragma once

#include "groups.cuh"

constexpr unsigned kNumWays = 64, kGolden = 0x9E3779B9;

struct alignas(8) Key {
  DEVICE unsigned long long value() const { return 1ull * high << 32 | low; }

  unsigned low, high;
};

DEVICE Key KeyAt(const unsigned* keys, int i) { return reinterpret_cast<const Key*>(keys)[i]; }

struct Hash {
  DEVICE explicit Hash(Key key) {
    const unsigned high = Mix(key.high + kGolden);
    first = Mix(key.low ^ high);
    rest = Mix(first + high);
  }

  DEVICE unsigned tag() const { return max(rest >> 24, 1u); }

  unsigned first, rest;
};

DEVICE unsigned HighWord(unsigned x, unsigned y) { return 1ull * x * y >> 32; }

// A bit for each of the word's four bytes that is 0.
DEVICE unsigned ZeroBytes(unsigned word) {
  const unsigned top_bits = ~(((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word | 0x7F7F7F7F);
  return (top_bits >> 7) * 0x01020408 >> 24;
}

// Word and Tag are const for a kernel that only reads. In a method, kPad stands for no entry.
template <class Word, class Tag>
struct Directory {
  DEVICE Directory(Word* keys, Tag* tags, Word* stamps, unsigned num_buckets, unsigned capacity)
      : keys(keys), tags(tags), stamps(stamps), num_buckets(num_buckets), capacity(capacity) {}

  DEVICE int FirstBucket(Hash hash) const { return HighWord(hash.first, num_buckets); }

  DEVICE int SecondBucket(Hash hash) const {
    const unsigned skipped = HighWord(Mix(hash.rest + kGolden), num_buckets - 1);
    return (FirstBucket(hash) + 1 + skipped) % num_buckets;
  }

  // The number of ways that the bucket has.
  DEVICE unsigned Size(unsigned bucket) const {
    return capacity / num_buckets + (bucket < capacity % num_buckets);
  }

  DEVICE int RowOf(unsigned entry) const {
    const unsigned bucket = entry / kNumWays;
    const unsigned start = capacity / num_buckets * bucket + min(bucket, capacity % num_buckets);
    return start + entry % kNumWays;
  }

  DEVICE int FindIn(int bucket, Key key) const {
    struct alignas(16) Tags {
      unsigned words[kNumWays / 4];
    };
    const Tags own = reinterpret_cast<const Tags*>(tags)[bucket];
    unsigned long long has_tag = 0;
    UNROLLED
    for (unsigned i = 0; i < kNumWays / 4; ++i) {
      has_tag |= 1ull * ZeroBytes(own.words[i] ^ Hash(key).tag() * 0x01010101) << 4 * i;
    }
    for (; has_tag; has_tag &= has_tag - 1) {
      const unsigned way = __ffsll(has_tag) - 1, entry = bucket * kNumWays + way;
      if (way < Size(bucket) && KeyAt(keys, RowOf(entry)).value() == key.value()) return entry;
    }
    return kPad;
  }

  DEVICE int Find(Key key) const {
    const int entry = FindIn(FirstBucket(Hash(key)), key);
    return entry != kPad ? entry : FindIn(SecondBucket(Hash(key)), key);
  }

  // The key's own row, or else one of the shared rows that follow the first `capacity`.
  DEVICE int LookUp(Key key, unsigned num_rows) const {
    const int entry = Find(key);
    return entry != kPad ? RowOf(entry) : capacity + Hash(key).rest % (num_rows - capacity);
  }

  DEVICE void Enter(int entry, Key key, unsigned now) const {
    reinterpret_cast<Key*>(keys)[RowOf(entry)] = key;
    tags[entry] = Hash(key).tag();
    stamps[entry] = now;
  }

  Word* keys;
  Tag* tags;
  Word* stamps;
  unsigned num_buckets, capacity;
};

// The directory of the keys that own rows. A corrupt capacity takes no kernel out of bounds.
template <class Task>
DEVICE auto Owners(const Task& task) {
  const unsigned most = min(task.num_rows - 1, task.num_buckets * kNumWays);
  const unsigned capacity = min(static_cast<unsigned>(*task.capacity), most);
  return Directory(task.own_keys, task.own_tags, task.own_stamps, task.num_buckets, capacity);
}

// The kernel that finds each key's row.
template <class Task>
DEVICE void LookUpKey(const Task& task, int position) {
  task.rows[position] = Owners(task).LookUp(KeyAt(task.keys, position), task.num_rows);
}
