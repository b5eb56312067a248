// Summing weighted rows in a fixed order. Both a bag and a row's gradient are such a sum.
//
// The term at a position of the task's list is
//
//     i = origins[position]
//     weights[i] * values[sources[i]]
//
// Any of the three lists may be absent. A source that is no row of `values` gives zeros.

#pragma once

#include "tiles.cuh"

DEVICE float Weight(const float* weights, int i) { return weights[i]; }
DEVICE float Weight(Absent, int) { return 1; }

template <class Task>
DEVICE Tile Term(const Task& task, int position, int tile) {
  const int i = Through(task.origins, position), source = Through(task.sources, i);
  const bool is_real = static_cast<unsigned>(source) < task.num_values;
  const float weight = Weight(task.weights, i);
  Tile x = Load(task.values, source, tile, is_real);
  FOR_OWN(k) x.values[k] *= is_real ? weight : 1;
  return x;
}

// Adds `item(from)` up to `item(to - 1)`, in that order, with kFlight loads under way at a time.
template <class Item>
DEVICE void AddUp(Tile& sum, int from, int to, Item item) {
  ROLLED
  for (; from + kFlight <= to; from += kFlight) {
    Tile items[kFlight];
    UNROLLED
    for (int k = 0; k < kFlight; ++k) items[k] = item(from + k);
    UNROLLED
    for (int k = 0; k < kFlight; ++k) FOR_OWN(i) sum.values[i] += items[k].values[i];
  }
  ROLLED
  for (; from < to; ++from) {
    const Tile x = item(from);
    FOR_OWN(i) sum.values[i] += x.values[i];
  }
}
