// A vocabulary's hash table, as jaxops/rows/vocabulary/directory.py defines it. It is saved with
// the state, so the hash and the rows of each bucket can never change.

#pragma once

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
  uint32_t bits;  // These give the tag and the shared row.
};

constexpr int kNumSlots = 64, kNoSlot = -1;
// So many keys are looked up at a time.
constexpr int kBlock = 256;

// A bit for each of a bucket's slots that has the tag.
JAXOPS_INLINE inline uint64_t Matches(Portable, const uint8_t* tags, uint8_t tag) {
  uint64_t matches = 0;
  for (int slot = 0; slot < kNumSlots; ++slot) matches |= uint64_t{tags[slot] == tag} << slot;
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
  Directory(const Call& call, size_t first, int64_t num_slots) {
    const int64_t num_rows = call.args[first].rows, num_buckets = call.args[first + 1].rows;
    Require(num_slots > 0 && num_slots <= num_rows && num_rows <= kPad &&
                num_buckets == (num_slots + kNumSlots - 1) / kNumSlots,
            "the vocabulary's state is corrupt: wrong number of slots");
    keys_ = call.args[first].values<Key>(Type::kUint32, num_rows, 2);
    tags_ = call.args[first + 1].values<uint8_t>(Type::kUint8, num_buckets, kNumSlots);
    stamps_ = call.args[first + 2].values<uint32_t>(Type::kUint32, num_buckets, kNumSlots);
    num_buckets_ = static_cast<uint32_t>(num_buckets);
    num_slots_ = static_cast<uint32_t>(num_slots);
    num_shared_ = static_cast<uint32_t>(num_rows - num_slots);
    size_ = num_slots_ / num_buckets_;
    num_larger_ = num_slots_ % num_buckets_;
  }

  // The directory of the keys that own rows, whose number of slots is a fourth argument.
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

  static uint32_t Place(uint32_t bucket, int slot) { return bucket * kNumSlots + slot; }

  // The row of the slot, or for kNoSlot, the key's shared row.
  int32_t Row(Hash hash, int slot) const {
    return static_cast<int32_t>(slot == kNoSlot ? num_slots_ + hash.bits % num_shared_
                                                : Start(hash.bucket) + slot);
  }

  uint8_t& tag(uint32_t bucket, int slot) const { return tags_[Place(bucket, slot)]; }
  uint32_t& stamp(uint32_t place) const { return stamps_[place]; }

  template <class Isa>
  JAXOPS_INLINE int Find(Isa isa, Hash hash, Key key) const {
    return FindAmong(Candidates(isa, hash), hash.bucket, key);
  }

  // Writes the own rows of up to kBlock keys, with kPad for none. Also writes their places, if that
  // is not null, and prefetches their stamps.
  //
  // All keys go through each of the reads that may miss the cache before the next, so that those
  // overlap. No CPU can predict which are in the first slot with their tag, so nothing branches on
  // it.
  template <class Isa>
  JAXOPS_INLINE void FindBlock(Isa isa, const Key* keys, int count, int32_t* rows,
                               uint32_t* places) const {
    uint32_t buckets[kBlock], bits[kBlock], starts[kBlock];
    for (int i = 0; i < count; ++i) {
      const Hash hash = HashOf(keys[i]);
      buckets[i] = hash.bucket;
      bits[i] = hash.bits;
      starts[i] = Start(hash.bucket);
    }
    uint64_t candidates[kBlock];
    for (int i = 0; i < count; ++i) {
      if (i + kAhead < count) Prefetch(&tag(buckets[i + kAhead], 0), 1);
      candidates[i] = Candidates(isa, {buckets[i], bits[i]});
      const int slot = __builtin_ctzll(candidates[i] | (candidates[i] == 0));
      rows[i] = static_cast<int32_t>(starts[i] + slot);
      Prefetch(keys_ + rows[i], 1);
      if (places) Prefetch(stamps_ + (places[i] = Place(buckets[i], slot)), 1);
    }
    int others[kBlock], num_others = 0;
    for (int i = 0; i < count; ++i) {
      others[num_others] = i;
      num_others += (candidates[i] == 0) | (keys_[rows[i]].value() != keys[i].value());
    }
    for (int k = 0; k < num_others; ++k) {
      const int i = others[k];
      const int slot = FindAmong(candidates[i] & (candidates[i] - 1), buckets[i], keys[i]);
      rows[i] = slot == kNoSlot ? kPad : static_cast<int32_t>(starts[i] + slot);
      if (places) places[i] = Place(buckets[i], std::max(slot, 0));
    }
  }

  // Writes each key's own row, or else its shared one, for up to kBlock keys.
  template <class Isa>
  JAXOPS_INLINE void LookUpBlock(Isa isa, const Key* keys, int count, int32_t* rows) const {
    FindBlock(isa, keys, count, rows, nullptr);
    for (int i = 0; i < count; ++i) {
      if (rows[i] == kPad) rows[i] = Row(HashOf(keys[i]), kNoSlot);
    }
  }

  // The bucket's first empty slot, or else the longest unused; kNoSlot if all were used `now`.
  JAXOPS_INLINE int Oldest(uint32_t bucket, uint32_t now) const {
    const uint8_t* tags = &tag(bucket, 0);
    const uint32_t* stamps = &stamp(Place(bucket, 0));
    const uint32_t size = Size(bucket);
    uint32_t ages[kNumSlots], most = 0, first = kNumSlots;
    for (uint32_t slot = 0; slot < kNumSlots; ++slot) {
      ages[slot] = ((now - stamps[slot]) | -uint32_t{tags[slot] == 0}) & -uint32_t{slot < size};
      most = std::max(most, ages[slot]);
    }
    for (uint32_t slot = 0; slot < kNumSlots; ++slot) {
      first = std::min(first, slot | -uint32_t{ages[slot] != most});
    }
    return most == 0 ? kNoSlot : static_cast<int>(first);
  }

  void Enter(Hash hash, int slot, Key key, uint32_t now) const {
    keys_[Start(hash.bucket) + slot] = key;
    tag(hash.bucket, slot) = hash.tag();
    stamp(Place(hash.bucket, slot)) = now;
  }

  void PrefetchBucket(uint32_t bucket) const {
    Prefetch(&tag(bucket, 0), kNumSlots);
    Prefetch(&stamp(Place(bucket, 0)), kNumSlots * sizeof(uint32_t));
  }

 private:
  uint32_t Start(uint32_t bucket) const { return bucket * size_ + std::min(bucket, num_larger_); }
  uint32_t Size(uint32_t bucket) const { return size_ + (bucket < num_larger_); }

  template <class Isa>
  JAXOPS_INLINE uint64_t Candidates(Isa isa, Hash hash) const {
    // A corrupt state could have a tag in a slot that has no row.
    const uint64_t exist = ~uint64_t{0} >> (kNumSlots - Size(hash.bucket));
    return Matches(isa, &tag(hash.bucket, 0), hash.tag()) & exist;
  }

  JAXOPS_INLINE int FindAmong(uint64_t candidates, uint32_t bucket, Key key) const {
    for (; candidates; candidates &= candidates - 1) {
      const int slot = __builtin_ctzll(candidates);
      if (keys_[Start(bucket) + slot].value() == key.value()) return slot;
    }
    return kNoSlot;
  }

  Key* keys_;
  uint8_t* tags_;
  uint32_t* stamps_;
  uint32_t num_buckets_, num_slots_, num_shared_, size_, num_larger_;
};

}  // namespace jaxops
