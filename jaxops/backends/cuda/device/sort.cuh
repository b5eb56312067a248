// A stable sort of a short list in one launch: each id counts the ids that belong before it.

#pragma once

#include "groups.cuh"

// A group ranks kRanked neighbouring ids. One that names no row gets the key `num_rows`.
template <class Task>
DEVICE void SortByCounting(const Task& task, int group) {
  const int first = group * kRanked, length = task.length;
  const auto key_at = [&](int i) { return min(static_cast<unsigned>(task.ids[i]), task.num_rows); };
  unsigned own[kRanked];
  int ranks[kRanked] = {};
  UNROLLED
  for (int k = 0; k < kRanked; ++k) own[k] = key_at(min(first + k, length - 1));
  _Pragma("unroll 8") for (int i = Lane(); i < length; i += kLanes) {
    const unsigned other = key_at(i);
    // An equal key counts too, if it comes earlier.
    UNROLLED
    for (int k = 0; k < kRanked; ++k) ranks[k] += other < own[k] + (i < first + k);
  }
  UNROLLED
  for (int k = 0; k < kRanked; ++k) {
    const int rank = SumOverLanes(ranks[k]);
    if (Lane() == k && first + k < length) {
      task.keys[rank] = own[k];
      task.moved[rank] = Through(task.payload, first + k);
    }
  }
}
