#include "merging/groups.h"

#include <numeric>
#include <random>

#include "common/counting_sort.h"

namespace jaxops {

namespace {

// Under a fixed hash, ids could be picked to collide, and would then take quadratic time. No result
// depends on the hash, so each process has its own.
uint64_t Salt() {
  static const uint64_t salt = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>()(source);
  }();
  return salt;
}

// Numbers the distinct ids in order of first appearance. `number_of(i)` is a reference to the
// number of `ids[i]`, which is -1 until that id is seen.
template <class NumberOf>
int32_t Number(const int32_t* ids, int64_t count, int64_t num_rows, int32_t* distinct,
               int32_t* target, NumberOf number_of) {
  const auto end = static_cast<uint32_t>(std::min<int64_t>(num_rows, kPad));
  int32_t size = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t id = ids[i];
    if (static_cast<uint32_t>(id) >= end) {
      target[i] = kPad;
      continue;
    }
    // No CPU can predict whether an id is new, so nothing branches on that.
    int32_t& number = number_of(i);
    const int32_t old = number, is_new = old >> 31;
    target[i] = number = (old & ~is_new) | (size & is_new);
    distinct[size] = id;
    size -= is_new;
  }
  std::fill(distinct + size, distinct + count, kPad);
  return size;
}

}  // namespace

int32_t FindDistinct(const int32_t* ids, int64_t count, int64_t num_rows, DenseIndex& index,
                     int32_t* distinct, int32_t* target) {
  if (int32_t* const by_id = index.data()) {
    return Number(ids, count, num_rows, distinct, target,
                  [=](int64_t i) -> int32_t& { return by_id[ids[i]]; });
  }
  int bits = 4;
  while ((int64_t{1} << bits) < (count <= 8192 ? 4 : 2) * count) ++bits;
  std::vector<int32_t> storage(size_t{1} << bits, -1);
  const auto home_of = [bits, salt = Salt()](int32_t id) {
    // With one round of mixing, ids of certain strides would all fall into a few buckets.
    const uint64_t hash = (static_cast<uint64_t>(id) ^ salt) * 0x9E3779B97F4A7C15;
    return (hash ^ hash >> 32) * 0xD6E8FEB86659FD93 >> (64 - bits);
  };
  const auto bucket_of = [=, buckets = storage.data(),
                          mask = storage.size() - 1](int64_t i) -> int32_t& {
    if (bits > 16 && i + kAhead < count) __builtin_prefetch(&buckets[home_of(ids[i + kAhead])]);
    for (uint64_t at = home_of(ids[i]);; at = (at + 1) & mask) {
      const int32_t is_used = ~(buckets[at] >> 31);
      if (((distinct[buckets[at] & is_used] ^ ids[i]) & is_used) == 0) return buckets[at];
    }
  };
  return Number(ids, count, num_rows, distinct, target, bucket_of);
}

Members::Members(const int32_t* target, int64_t count, int64_t size)
    : starts_(size + 3), positions_(count + kAhead) {
  // Positions that belong to no group go into an extra group at the end.
  const auto group_of = [=](int64_t i) {
    return target[i] >= 0 && target[i] < size ? target[i] : size;
  };
  CountingSort(
      count, size + 1, starts_.data(), group_of,
      [to = positions_.data()](int64_t i, int32_t at) { to[at] = static_cast<int32_t>(i); });
}

void AddNarrowTerms(float* sums, int64_t size, const Batch& given, const int32_t* target) {
  WithConstant<kMaxNarrowBytes / 4>(given.values.width, [=, batch = given](auto width) {
    const auto* values = reinterpret_cast<const float*>(batch.values.data);
    for (int64_t i = 0; i < batch.count; ++i) {
      const int64_t row = batch.bags ? batch.bags[i] : i, group = target[i];
      if (row < 0 || row >= batch.values.rows || group < 0 || group >= size) continue;
      AddMultiple<width>(sums + group * width, batch.weights ? batch.weights[i] : 1,
                         values + row * width);
    }
  });
}

Groups::Groups(const Batch& batch, int64_t num_rows)
    : ids(batch.count, kPad), size(CountDistinct(batch.ids, batch.count, num_rows)), batch_(batch) {
  std::copy_n(batch.ids, size, ids.begin());
  std::vector<int32_t> target(batch_.count = size);
  std::iota(target.begin(), target.end(), 0);
  Collect(target);
}

Groups::Groups(const Batch& batch, int64_t num_rows, DenseIndex& index)
    : ids(batch.count), batch_(batch) {
  std::vector<int32_t> target(batch.count);
  size = FindDistinct(batch.ids, batch.count, num_rows, index, ids.data(), target.data());
  Collect(target);
}

void Groups::Collect(const std::vector<int32_t>& target) {
  if (IsNarrowFloat32(batch_.values)) {
    sums_.resize(size * batch_.values.width);
    AddNarrowTerms(sums_.data(), size, batch_, target.data());
  } else {
    members_.emplace(target.data(), batch_.count, size);
  }
}

}  // namespace jaxops
