// The distinct stale rows of a batch, with no sort: they are entered in a hash set, and whichever
// thread enters an id first lists it. The set starts as zeros, and holds each id plus 1.

#pragma once

#include "groups.cuh"

// The set's size is a power of two, and it is at most half full. Each id has an odd stride of its
// own, so ids that are picked to start in the same place do not also search the same places.
DEVICE bool IsFirstToEnter(int* set, unsigned size, int id) {
  const unsigned hash = Mix(id), stride = Mix(hash) | 1;
  for (unsigned at = hash;; at += stride) {
    int* const entry = &set[at & (size - 1)];
    // A plain read first spares a frequent id most of its atomic operations.
    int found = *static_cast<volatile int*>(entry);
    if (found == 0) found = atomicCAS(entry, 0, id + 1);
    if (found == 0 || found == id + 1) return found == 0;
  }
}

template <class Task>
DEVICE void ListIfStale(const Task& task, int position) {
  const int id = task.ids[position];
  const bool is_listed = static_cast<unsigned>(id) < task.num_rows &&
                         task.stamps[id] != *task.now &&
                         IsFirstToEnter(task.set, task.set_size, id);
  task.stale[position] = is_listed ? id : kPad;
  if (is_listed) atomicAdd(task.number, 1);
}
