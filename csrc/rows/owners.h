// Writing to rows whose ids may repeat, with no merge: each thread owns some of the table's rows,
// and visits their positions in batch order.

#pragma once

#include "merging/groups.h"

namespace jaxops {

// Several threads gain only by overlapping their cache misses, so one thread owns all of a table
// that fits the cache.
inline bool HasManyOwners(const Array& table) { return table.rows * table.row_bytes() > 4 << 20; }

// Calls `body(isa, i, later)` for each position i whose id names a row. `later` is a position that
// the same thread will soon visit, for prefetching.
template <class Body>
void ForEachPosition(const Call& call, const Array& table, const int32_t* ids, int64_t count,
                     Body body) {
  const int64_t num_owners =
      HasManyOwners(table) ? Plan(call, count * table.width, 8192).num_workers : 1;
  // Threads would fight over the cache lines at the ends of rows, so neighbours go to one.
  constexpr int kShift = 4;
  constexpr int64_t kLength = 1024;
  const auto end = static_cast<uint32_t>(table.rows);

  ParallelFor(call, Plan::OfLarge(num_owners, num_owners),
              [=](auto isa, int64_t, int64_t owner, int64_t) JAXOPS_INLINE {
                for (int64_t first = 0; first < count; first += kLength) {
                  // No CPU can predict which ids a thread owns, so nothing branches on that.
                  int32_t own[kLength], size = 0;
                  for (int64_t i = first; i < std::min(first + kLength, count); ++i) {
                    const auto id = static_cast<uint32_t>(ids[i]);
                    const uint32_t hash = (id >> kShift) * 0x9E3779B1u;
                    own[size] = static_cast<int32_t>(i);
                    size += (id < end) & (hash * num_owners >> 32 == owner);
                  }
                  const auto row_of = [&](int64_t k) { return ids[own[k]]; };
                  ForEachRow(table, 0, size, row_of, [&](int64_t k) JAXOPS_INLINE {
                    body(isa, own[k], own[std::min<int64_t>(k + kAhead, size - 1)]);
                  });
                }
              });
}

}  // namespace jaxops
