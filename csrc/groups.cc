#include "groups.h"

#include <numeric>
#include <random>

namespace jaxops {

namespace {

// FindDistinct, for ids that it has already been through.
int32_t KeepDistinct(const int32_t* ids, int64_t count, int64_t num_rows, int32_t* distinct,
                     int32_t* target) {
  const int32_t size = CountDistinct(ids, count, num_rows);
  std::copy_n(ids, size, distinct);
  std::iota(target, target + size, 0);
  std::fill(distinct + size, distinct + count, kPad);
  std::fill(target + size, target + count, kPad);
  return size;
}

// Under a fixed hash, ids could be picked to collide, and would then take quadratic time. No result
// depends on the hash, so each process has its own.
uint64_t Salt() {
  static const uint64_t salt = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>()(source);
  }();
  return salt;
}

}  // namespace

int32_t FindDistinct(const int32_t* ids, int64_t count, int64_t num_rows, int32_t* distinct,
                     int32_t* target) {
  int bits = 4;
  while ((int64_t{1} << bits) < 2 * count) ++bits;
  std::vector<int32_t> buckets(size_t{1} << bits, -1);
  const uint64_t mask = buckets.size() - 1;
  num_rows = std::min<int64_t>(num_rows, kPad);

  const auto home_of = [bits, salt = Salt()](int32_t id) {
    // With one round of mixing, ids of certain strides would all fall into a few buckets.
    const uint64_t hash = (static_cast<uint64_t>(id) ^ salt) * 0x9E3779B97F4A7C15;
    return (hash ^ hash >> 32) * 0xD6E8FEB86659FD93 >> (64 - bits);
  };

  int32_t size = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) __builtin_prefetch(&buckets[home_of(ids[i + kAhead])]);
    const int32_t id = ids[i];
    if (id < 0 || id >= num_rows) {
      target[i] = kPad;
      continue;
    }
    uint64_t at = home_of(id);
    while (buckets[at] >= 0 && distinct[buckets[at]] != id) at = (at + 1) & mask;
    if (buckets[at] < 0) {
      buckets[at] = size;
      distinct[size++] = id;
    }
    target[i] = buckets[at];
  }
  std::fill(distinct + size, distinct + count, kPad);
  return size;
}

Members::Members(const int32_t* target, int64_t count, int64_t size)
    : starts_(size + 2), positions_(count + kAhead) {
  // A counting sort. Counts begin two places up, so that filling leaves each start in its place.
  const auto is_member = [&](int64_t i) { return target[i] >= 0 && target[i] < size; };
  for (int64_t i = 0; i < count; ++i) {
    if (is_member(i)) ++starts_[int64_t{target[i]} + 2];
  }
  for (int64_t group = 2; group < size + 2; ++group) starts_[group] += starts_[group - 1];
  for (int64_t i = 0; i < count; ++i) {
    if (is_member(i)) positions_[starts_[target[i] + 1]++] = static_cast<int32_t>(i);
  }
}

Groups::Groups(const Batch& batch, int64_t num_rows, bool is_merged)
    : ids(batch.count),
      target(batch.count),
      size((is_merged ? KeepDistinct : FindDistinct)(batch.ids, batch.count, num_rows, ids.data(),
                                                     target.data())),
      members(target.data(), batch.count, size) {}

}  // namespace jaxops
