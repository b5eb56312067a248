// A vocabulary's hash table, as jaxops/rows/vocabulary/directory.py defines it. It is saved with
// the state, so the hash and the rows of each bucket can never change.

#pragma once

#include <numeric>
#include <utility>

#include "common/floats.h"
#include "common/mix.h"
#include "common/parallel.h"

namespace jaxops {

struct Key {
  static const Key* Of(const Array& array) {
    return array.values<Key>(Type::kUint32, array.rows, 2);
  }

  uint64_t value() const { return uint64_t{high} << 32 | low; }

  uint32_t low, high;
};

struct Hash {
  uint8_t tag() const { return static_cast<uint8_t>(std::max(bits >> 24, 1u)); }

  uint32_t bucket;
  uint32_t bits;  // These give the tag, the second bucket and the shared row.
};

constexpr int kNumWays = 64, kNoWay = -1;

struct Way {
  int index;
  uint32_t age;
};

// The number of keys that are looked up at a time.
constexpr int kBlock = 256;

// A bit for each of a bucket's ways that has the tag.
JAXOPS_INLINE inline uint64_t Matches(Portable, const uint8_t* tags, uint8_t tag) {
  uint64_t matches = 0;
  for (int way = 0; way < kNumWays; ++way) matches |= uint64_t{tags[way] == tag} << way;
  return matches;
}

#if defined(__x86_64__)
JAXOPS_AVX2 inline uint64_t Matches(Avx2, const uint8_t* tags, uint8_t tag) {
  const auto* halves = reinterpret_cast<const __m256i*>(tags);
  const __m256i wanted = _mm256_set1_epi8(static_cast<char>(tag));
  const uint32_t low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(halves), wanted));
  const uint32_t high =
      _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(halves + 1), wanted));
  return uint64_t{high} << 32 | low;
}
#endif

class Directory {
 public:
  // The keys, tags and stamps are consecutive arguments.
  Directory(const Call& call, size_t first, int64_t capacity) {
    const int64_t num_rows = call.args[first].rows, num_buckets = call.args[first + 1].rows;
    Require(capacity > 0 && capacity <= num_rows && num_rows <= kPad &&
                num_buckets == (capacity + kNumWays - 1) / kNumWays,
            "the vocabulary's state is corrupt: wrong capacity");
    keys_ = call.args[first].values<Key>(Type::kUint32, num_rows, 2);
    tags_ = call.args[first + 1].values<uint8_t>(Type::kUint8, num_buckets, kNumWays);
    stamps_ = call.args[first + 2].values<uint32_t>(Type::kUint32, num_buckets, kNumWays);
    num_buckets_ = static_cast<uint32_t>(num_buckets);
    capacity_ = static_cast<uint32_t>(capacity);
    num_shared_ = static_cast<uint32_t>(num_rows - capacity);
    size_ = capacity_ / num_buckets_;
    num_larger_ = capacity_ % num_buckets_;
  }

  // The directory of the keys that own rows, whose capacity is a fourth argument.
  static Directory OfOwners(const Call& call, size_t first) {
    const Directory own(call, first, *call.args[first + 3].ints(1));
    Require(own.num_shared_ > 0, "the vocabulary's state is corrupt: no row is shared");
    return own;
  }

  uint32_t num_buckets() const { return num_buckets_; }

  Hash HashOf(Key key) const {
    const uint32_t high = Mix(key.high + kGolden), first = Mix(key.low ^ high);
    return {static_cast<uint32_t>(uint64_t{first} * num_buckets_ >> 32), Mix(first + high)};
  }

  // The hash with the key's second bucket in place of its first.
  Hash Second(Hash hash) const {
    const uint64_t skipped = uint64_t{Mix(hash.bits + kGolden)} * (num_buckets_ - 1) >> 32;
    const uint32_t bucket = hash.bucket + 1 + static_cast<uint32_t>(skipped);
    return {bucket < num_buckets_ ? bucket : bucket - num_buckets_, hash.bits};
  }

  static uint32_t Entry(uint32_t bucket, int way) { return bucket * kNumWays + way; }

  // The row of the way, or for kNoWay, the key's shared row.
  int32_t Row(Hash hash, int way) const {
    return static_cast<int32_t>(way == kNoWay ? capacity_ + hash.bits % num_shared_
                                              : Start(hash.bucket) + way);
  }

  uint8_t& tag(uint32_t bucket, int way) const { return tags_[Entry(bucket, way)]; }
  uint32_t& stamp(uint32_t entry) const { return stamps_[entry]; }

  template <class Isa>
  JAXOPS_INLINE uint64_t EmptyWays(Isa isa, uint32_t bucket) const {
    return WaysWith(isa, bucket, 0);
  }

  // The key's way in the one bucket that the hash has.
  template <class Isa>
  JAXOPS_INLINE int Find(Isa isa, Hash hash, Key key) const {
    return FindAmong(WaysWith(isa, hash.bucket, hash.tag()), hash.bucket, key);
  }

  // Writes the own rows of up to kBlock keys, with kPad for none. Also writes their entries, if
  // that is not null, and prefetches their stamps.
  //
  // All keys go through each of the reads that may miss the cache before the next, so that those
  // overlap. No CPU can predict which bucket has a key, or whether it is in the first way there
  // that has its tag. So nothing branches on that: each pass lists the keys that are left.
  template <class Isa>
  JAXOPS_INLINE void FindBlock(Isa isa, const Key* keys, int count, int32_t* rows,
                               uint32_t* entries) const {
    uint32_t firsts[kBlock], seconds[kBlock], bits[kBlock];
    for (int i = 0; i < count; ++i) {
      const Hash hash = HashOf(keys[i]);
      firsts[i] = hash.bucket;
      seconds[i] = Second(hash).bucket;
      bits[i] = hash.bits;
    }
    int left[kBlock];
    std::iota(left, left + count, 0);
    std::fill_n(rows, count, kPad);
    if (entries) std::fill_n(entries, count, 0);
    for (const uint32_t* buckets : {firsts, seconds}) {
      uint64_t candidates[kBlock];
      int open[kBlock], num_open = 0;
      for (int k = 0; k < count; ++k) {
        if (k + kAhead < count) Prefetch(&tag(buckets[left[k + kAhead]], 0), kNumWays);
        const int i = left[k];
        candidates[i] = WaysWith(isa, buckets[i], Hash{0, bits[i]}.tag());
        open[num_open] = i;
        num_open += candidates[i] != 0;
      }
      while (const int length = std::exchange(num_open, 0)) {
        for (int k = 0; k < length; ++k) {
          const int i = open[k], way = __builtin_ctzll(candidates[i]);
          rows[i] = static_cast<int32_t>(Start(buckets[i]) + way);
          Prefetch(keys_ + rows[i], 1);
          if (entries) Prefetch(stamps_ + (entries[i] = Entry(buckets[i], way)), 1);
        }
        for (int k = 0; k < length; ++k) {
          const int i = open[k];
          const bool is_other = keys_[rows[i]].value() != keys[i].value();
          rows[i] |= -int32_t{is_other} & kPad;
          candidates[i] &= candidates[i] - 1;
          open[num_open] = i;
          num_open += is_other & (candidates[i] != 0);
        }
      }
      for (int k = 0, length = std::exchange(count, 0); k < length; ++k) {
        left[count] = left[k];
        count += rows[left[k]] == kPad;
      }
    }
  }

  // Writes each key's own row, or else its shared one, for up to kBlock keys.
  template <class Isa>
  JAXOPS_INLINE void LookUpBlock(Isa isa, const Key* keys, int count, int32_t* rows) const {
    FindBlock(isa, keys, count, rows, nullptr);
    for (int i = 0; i < count; ++i) {
      if (rows[i] == kPad) rows[i] = Row(HashOf(keys[i]), kNoWay);
    }
  }

  // The bucket's first empty way, or else the longest unused; kNoWay if all were used `now`.
  JAXOPS_INLINE Way Oldest(uint32_t bucket, uint32_t now) const {
    const uint8_t* tags = &tag(bucket, 0);
    const uint32_t* stamps = &stamp(Entry(bucket, 0));
    const uint32_t size = Size(bucket);
    uint32_t ages[kNumWays], most = 0, first = kNumWays;
    for (uint32_t way = 0; way < kNumWays; ++way) {
      const uint32_t age = std::min(now - stamps[way], UINT32_MAX - 1);
      ages[way] = (age | -uint32_t{tags[way] == 0}) & -uint32_t{way < size};
      most = std::max(most, ages[way]);
    }
    for (uint32_t way = 0; way < kNumWays; ++way) {
      first = std::min(first, way | -uint32_t{ages[way] != most});
    }
    return {most == 0 ? kNoWay : static_cast<int>(first), most};
  }

  void Enter(Hash hash, int way, Key key, uint32_t now) const {
    keys_[Start(hash.bucket) + way] = key;
    tag(hash.bucket, way) = hash.tag();
    stamp(Entry(hash.bucket, way)) = now;
  }

  void PrefetchBucket(uint32_t bucket) const {
    Prefetch(&tag(bucket, 0), kNumWays);
    Prefetch(&stamp(Entry(bucket, 0)), kNumWays * sizeof(uint32_t));
  }

  void PrefetchWay(uint32_t bucket, int way) const {
    Prefetch(keys_ + Start(bucket) + way, 1);
    Prefetch(&tag(bucket, way), 1);
    Prefetch(&stamp(Entry(bucket, way)), 1);
  }

 private:
  uint32_t Start(uint32_t bucket) const { return bucket * size_ + std::min(bucket, num_larger_); }
  uint32_t Size(uint32_t bucket) const { return size_ + (bucket < num_larger_); }

  template <class Isa>
  JAXOPS_INLINE uint64_t WaysWith(Isa isa, uint32_t bucket, uint8_t wanted) const {
    // A corrupt state could have a tag in a way that has no row.
    const uint64_t exist = ~uint64_t{0} >> (kNumWays - Size(bucket));
    return Matches(isa, &tag(bucket, 0), wanted) & exist;
  }

  JAXOPS_INLINE int FindAmong(uint64_t candidates, uint32_t bucket, Key key) const {
    for (; candidates; candidates &= candidates - 1) {
      const int way = __builtin_ctzll(candidates);
      if (keys_[Start(bucket) + way].value() == key.value()) return way;
    }
    return kNoWay;
  }

  Key* keys_;
  uint8_t* tags_;
  uint32_t* stamps_;
  uint32_t num_buckets_, capacity_, num_shared_, size_, num_larger_;
};

}  // namespace jaxops
