// The kernel that takes the sums out of an accumulator. It reads only the rows that it takes.

#pragma once

#include "tiles.cuh"

template <class Task>
DEVICE void Drain(const Task& task, int row) {
  const bool is_taken = row < *task.count;
  const float divisor = is_taken ? task.divisors[row] : 1;
  for (int tile = 0; tile < kWidth; tile += kTile) {
    Tile x = Load(task.sums, row, tile, is_taken);
    FOR_OWN(i) x.values[i] /= divisor;
    Store(task.means, row, tile, x);
    if (is_taken) Store(task.sums, row, tile, 0.f);
  }
}
