// The hash table of an accumulator's held rows. It is saved with the state, so the sequence of
// buckets must equal that of jaxops/rows/accumulator/buckets.py bit for bit, and can never change.

#pragma once

#include "common/call.h"

namespace jaxops {

class Buckets {
 public:
  static constexpr int32_t kEmpty = kPad;

  explicit Buckets(const Array& array) : buckets_(array.ints(array.rows)), count_(array.rows) {
    Require(count_ >= 2 && (count_ & (count_ - 1)) == 0, "buckets must be a power of two");
    shift_ = 32 - __builtin_ctzll(count_);
  }

  void PrefetchFirst(int32_t id) const { Prefetch(buckets_ + (Hash(id) >> shift_), 1); }

  // The first bucket in the id's sequence that is empty or whose position satisfies `matches`.
  template <class Matches>
  int32_t& Search(int32_t id, Matches matches) const {
    const uint32_t bits = Hash(id), mask = static_cast<uint32_t>(count_ - 1);
    uint32_t at = bits >> shift_;
    for (int64_t tries = 1; buckets_[at] != kEmpty && !matches(buckets_[at]); ++tries) {
      Require(tries < count_, "the accumulator's state is corrupt: no bucket is empty");
      at = (at + (bits | 1)) & mask;
    }
    return buckets_[at];
  }

 private:
  static uint32_t Hash(int32_t id) {
    const uint32_t bits = static_cast<uint32_t>(id) * 0x9E3779B1u;
    return (bits ^ bits >> 15) * 0x2C9277B5u;
  }

  int32_t* buckets_;
  int64_t count_;
  int shift_;
};

}  // namespace jaxops
