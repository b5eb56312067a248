// The runs of equal ids in a sorted list, and the sum of each run's terms.
//
// One id may fill much of a batch, and one group would take long to sum it. So earlier kernels have
// summed each aligned block of kFan equal ids into `sums1`, and each kFan of those into `sums2`.
// A task has `num_levels` of the two, and none has more than kLevels. A run takes the largest
// blocks that fit inside it.
//
// Tables that share a sort have their ids moved apart: a task's row 0 has the key `first_key`.

#pragma once

#include "terms.cuh"

// At least `num_rows` if the position names no row.
template <class Task>
DEVICE unsigned IdAt(const Task& task, int position) {
  return task.keys[position] - task.first_key;
}

template <class Task>
DEVICE bool StartsRun(const Task& task, int position) {
  const unsigned id = IdAt(task, position);
  return id < task.num_rows && (kIsMerged || position == 0 || id != IdAt(task, position - 1));
}

// Most runs are short, so the search doubles its stride before it halves it.
template <class Task>
DEVICE int EndOfRun(const Task& task, int start) {
  const auto is_in_run = [&](unsigned k) {
    return k < task.length && task.keys[k] == task.keys[start];
  };
  unsigned last = start, stride = 1;
  for (; is_in_run(last + stride); stride *= 2) last += stride;
  while (stride /= 2) last += is_in_run(last + stride) ? stride : 0;
  return last + 1;
}

// Level 0 has the terms themselves.
template <int kLevel, class Task>
DEVICE void AddItems(Tile& sum, const Task& task, int from, int to, int tile) {
  AddUp(sum, from, to, [&](int k) {
    if constexpr (kLevel == 0)
      return Term(task, k, tile);
    else if constexpr (kLevel == 1)
      return Load(task.sums1, k, tile);
    else
      return Load(task.sums2, k, tile);
  });
}

template <int kLevel, class Task>
DEVICE void AddRun(Tile& sum, const Task& task, int from, int to, int tile) {
  if constexpr (kLevel < kLevels) {
    const int first_block = (from + kFan - 1) / kFan, end_block = to / kFan;
    if (kLevel < static_cast<int>(task.num_levels) && first_block < end_block) {
      AddItems<kLevel>(sum, task, from, first_block * kFan, tile);
      AddRun<kLevel + 1>(sum, task, first_block, end_block, tile);
      from = end_block * kFan;
    }
  }
  AddItems<kLevel>(sum, task, from, to, tile);
}

template <class Task>
DEVICE Tile SumOfRun(const Task& task, int start, int tile) {
  if constexpr (kIsMerged) {
    return Term(task, start, tile);
  } else {
    Tile sum = {};
    AddRun<0>(sum, task, start, EndOfRun(task, start), tile);
    return sum;
  }
}

// The kernel that makes the level above kLevels. It skips a block with several ids, or with none.
template <class Task>
DEVICE void SumBlock(const Task& task, int block) {
  constexpr int kSize = kLevels == 0 ? kFan : kFan * kFan;
  const unsigned id = IdAt(task, block * kSize);
  if (id >= task.num_rows || id != IdAt(task, block * kSize + kSize - 1)) return;
  for (int tile = 0; tile < kWidth; tile += kTile) {
    Tile sum = {};
    AddItems<kLevels>(sum, task, block * kFan, block * kFan + kFan, tile);
    Store(task.block_sums, block, tile, sum);
  }
}
