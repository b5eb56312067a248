// Rows of a few values, for which a loop along the row would cost more than the row's own work.
//
// The row's size becomes a constant, so that each row is one move. The CPU then overlaps the cache
// misses of many rows by itself, with no prefetching.

#pragma once

#include <type_traits>

#include "common/floats.h"

namespace jaxops {

constexpr int64_t kMaxNarrowBytes = 32;

inline bool IsNarrow(const Array& array) {
  const int64_t bytes = array.row_bytes();
  return bytes >= 2 && bytes <= kMaxNarrowBytes && (bytes & (bytes - 1)) == 0;
}

inline bool IsNarrowFloat32(const Array& array) {
  return array.type == Type::kFloat32 && IsNarrow(array);
}

// Calls `body(size)` with `size`, a power of two up to kMost, as a constant.
template <int64_t kMost, class Body>
JAXOPS_INLINE void WithConstant(int64_t size, Body body) {
  if (size == kMost) return body(std::integral_constant<int64_t, kMost>{});
  if constexpr (kMost > 1) WithConstant<kMost / 2>(size, body);
}

// Copies the narrow rows `row_of(i)`, for i below `count`, to lie end to end.
template <class RowOf>
JAXOPS_INLINE void GatherNarrow(void* to, const Array& table, int64_t count, RowOf row_of) {
  WithConstant<kMaxNarrowBytes>(
      table.row_bytes(), [=, from = table.data](auto bytes) JAXOPS_INLINE {
        for (int64_t i = 0; i < count; ++i) {
          std::memcpy(static_cast<char*>(to) + i * bytes, from + row_of(i) * bytes, bytes);
        }
      });
}

// The inverse of GatherNarrow.
template <class RowOf>
JAXOPS_INLINE void ScatterNarrow(const Array& table, const void* from, int64_t count,
                                 RowOf row_of) {
  WithConstant<kMaxNarrowBytes>(table.row_bytes(), [=, to = table.data](auto bytes) JAXOPS_INLINE {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + row_of(i) * bytes, static_cast<const char*>(from) + i * bytes, bytes);
    }
  });
}

// sum += weight * row, for float32 rows.
template <int64_t kWidth>
JAXOPS_INLINE void AddMultiple(float* sum, float weight, const void* row) {
  float terms[kWidth], sums[kWidth];
  std::memcpy(terms, row, sizeof(terms));
  std::memcpy(sums, sum, sizeof(sums));
  for (int64_t j = 0; j < kWidth; ++j) sums[j] += weight * terms[j];
  std::memcpy(sum, sums, sizeof(sums));
}

}  // namespace jaxops
