// A stable sort of items that fall into few groups.

#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "common/isa.h"

namespace jaxops {

// Calls `move(i, at)` with the sorted position of each item, and leaves in `starts` where each
// group starts, and then `count`. `starts` needs two more entries than there are groups.
template <class GroupOf, class Move>
JAXOPS_INLINE void CountingSort(int64_t count, int64_t num_groups, int32_t* starts,
                                GroupOf group_of, Move move) {
  // Each group is counted two entries ahead. The prefix sum then puts its start one entry ahead,
  // where it serves as the group's cursor, and ends as the next group's start.
  std::fill_n(starts, num_groups + 2, 0);
  for (int64_t i = 0; i < count; ++i) ++starts[group_of(i) + 2];
  std::partial_sum(starts, starts + num_groups + 2, starts);
  for (int64_t i = 0; i < count; ++i) move(i, starts[group_of(i) + 1]++);
}

}  // namespace jaxops
