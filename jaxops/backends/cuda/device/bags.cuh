// The kernels of a pooled lookup, and of the gradient of its weights.

#pragma once

#include "terms.cuh"

// For bags of one length, which lie end to end in the task's list.
template <class Task>
DEVICE void PoolBag(const Task& task, int bag) {
  const int start = bag * task.length;
  for (int tile = 0; tile < kWidth; tile += kTile) {
    Tile sum = {};
    AddUp(sum, start, start + task.length, [&](int k) { return Term(task, k, tile); });
    Store(task.pooled, bag, tile, sum);
  }
}

// The product of an id's row with the row of its bag. With a list of bags, `length` is 1.
template <class Task>
DEVICE void DotWithBag(const Task& task, int position) {
  const unsigned id = task.ids[position];
  const unsigned bag = static_cast<unsigned>(Through(task.bags, position)) / task.length;
  const bool is_real = id < task.num_rows && bag < task.num_bags;
  float sum = 0;
  for (int tile = 0; tile < kWidth; tile += kTile) {
    const Tile x = Load(task.table, id, tile, is_real), y = Load(task.rows, bag, tile, is_real);
    FOR_OWN(i) sum += x.values[i] * y.values[i];
  }
  StoreNumber(task.dots, position, SumOverLanes(sum));
}
