// The kernel that sets rows of a table to some values in turn. Its ids are distinct.

#pragma once

#include "tiles.cuh"

template <class T>
DEVICE void CopyRow(T* to, const T* from) {
  for (int i = Lane(); i < kWidth / kVector; i += kLanes) {
    reinterpret_cast<Vector<T>*>(to)[i] = reinterpret_cast<const Vector<T>*>(from)[i];
  }
}

// Most ids are `PAD`, so a group looks at kChunk of them.
template <class Task>
DEVICE void Fill(const Task& task, int group) {
  const int end = min((group + 1) * kChunk, static_cast<int>(task.length));
  for (int position = group * kChunk; position < end; ++position) {
    const unsigned id = task.ids[position];
    if (id >= task.num_rows) continue;
    const unsigned turn = Through(task.turns, position) % task.num_values;
    CopyRow(RowOf(task.table, id), RowOf(task.values, turn));
  }
}
