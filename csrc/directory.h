// A vocabulary's hash table, as jaxops/rows/keys/directory.py defines it. It is saved with the
// state, so the hash and the rows of each bucket can never change.

#pragma once

#include "floats.h"
#include "mix.h"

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
    return {first % num_buckets_, Mix(first + high)};
  }

  static int64_t Place(uint32_t bucket, int slot) { return int64_t{bucket} * kNumSlots + slot; }

  // The row of the slot, or for kNoSlot, the key's shared row.
  int32_t Row(Hash hash, int slot) const {
    return static_cast<int32_t>(slot == kNoSlot ? num_slots_ + hash.bits % num_shared_
                                                : Start(hash.bucket) + slot);
  }

  uint8_t& tag(uint32_t bucket, int slot) const { return tags_[Place(bucket, slot)]; }
  uint32_t& stamp(uint32_t bucket, int slot) const { return stamps_[Place(bucket, slot)]; }

  template <class Isa>
  JAXOPS_INLINE int Find(Isa isa, Hash hash, Key key) const {
    return FindAmong(Candidates(isa, hash), hash, key);
  }

  // Calls `visit(i, hash, slot)` for each key in [begin, end). Keys go a block at a time through
  // each of the reads that may miss the cache, so that those overlap.
  template <class Isa, class Visit>
  JAXOPS_INLINE void FindEach(Isa isa, const Key* keys, int64_t begin, int64_t end,
                              bool needs_stamps, Visit visit) const {
    constexpr int64_t kLength = 128;
    Hash hashes[kLength];
    uint64_t candidates[kLength];
    for (int64_t first = begin; first < end; first += kLength) {
      const int64_t count = std::min(kLength, end - first);
      for (int64_t i = 0; i < count; ++i) {
        hashes[i] = HashOf(keys[first + i]);
        Prefetch(&tag(hashes[i].bucket, 0), 1);
      }
      for (int64_t i = 0; i < count; ++i) {
        candidates[i] = Candidates(isa, hashes[i]);
        const int slot = candidates[i] ? __builtin_ctzll(candidates[i]) : 0;
        Prefetch(keys_ + Start(hashes[i].bucket) + slot, 1);
        if (needs_stamps) Prefetch(&stamp(hashes[i].bucket, slot), 1);
      }
      for (int64_t i = 0; i < count; ++i) {
        visit(first + i, hashes[i], FindAmong(candidates[i], hashes[i], keys[first + i]));
      }
    }
  }

  // The bucket's first empty slot, or else the longest unused; kNoSlot if all were used `now`.
  JAXOPS_INLINE int Oldest(uint32_t bucket, uint32_t now) const {
    const uint8_t* tags = &tag(bucket, 0);
    const uint32_t* stamps = &stamp(bucket, 0);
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
    stamp(hash.bucket, slot) = now;
  }

  void PrefetchBucket(uint32_t bucket) const {
    Prefetch(&tag(bucket, 0), kNumSlots);
    Prefetch(&stamp(bucket, 0), kNumSlots * sizeof(uint32_t));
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

  JAXOPS_INLINE int FindAmong(uint64_t candidates, Hash hash, Key key) const {
    for (; candidates; candidates &= candidates - 1) {
      const int slot = __builtin_ctzll(candidates);
      if (keys_[Start(hash.bucket) + slot].value() == key.value()) return slot;
    }
    return kNoSlot;
  }

  Key* keys_;
  uint8_t* tags_;
  uint32_t* stamps_;
  uint32_t num_buckets_, num_slots_, num_shared_, size_, num_larger_;
};

}  // namespace jaxops
