// An accumulator's hash table, as jaxops/rows/accumulator/buckets.py defines it. It is saved with
// the state, so an id's sequence of buckets can never change.

#pragma once

#include "groups.cuh"

// The buckets that an id tries, in order. A corrupt table takes no kernel round them twice.
struct Sequence {
  DEVICE Sequence(int id, unsigned num_buckets) : mask(num_buckets - 1) {
    const unsigned once = id * 0x9E3779B1u, bits = (once ^ once >> 15) * 0x2C9277B5u;
    bucket = 1ull * bits * num_buckets >> 32;
    stride = bits | 1;
  }

  DEVICE void Advance() { bucket = (bucket + stride) & mask; }

  unsigned bucket, stride, mask;
};

// The kernel that gives each id's position among the held ones, or kPad.
template <class Task>
DEVICE void FindHeld(const Task& task, int i) {
  const int id = task.ids[i];
  task.found[i] = kPad;
  Sequence at(id, task.num_buckets);
  for (unsigned tries = 0; id != kPad && tries < task.num_buckets; ++tries, at.Advance()) {
    const unsigned position = task.buckets[at.bucket];
    if (position >= task.capacity) return;
    if (task.held[position] == id) {
      task.found[i] = position;
      return;
    }
  }
}

DEVICE int Found(const int* found, int i) { return found[i]; }
DEVICE int Found(Absent, int) { return kPad; }

// The kernel that gives new ids the next positions, in a short list. A group has kLanes
// neighbouring ids, and counts the new ones before those itself, which saves a launch.
template <class Task>
DEVICE void NumberNew(const Task& task, int group) {
  const int first = group * kLanes, own = first + Lane(), length = task.length;
  const auto is_new = [&](int i) { return (task.ids[i] != kPad) & (Found(task.found, i) == kPad); };
  int count = 0;
  _Pragma("unroll 8") for (int i = Lane(); i < first; i += kLanes) count += is_new(i);
  count = *task.size + SumOverLanes(count);
  if (own >= length) return;
  for (int i = first; i < own; ++i) count += is_new(i);
  task.positions[own] = is_new(own) ? count : Found(task.found, own);
  if (own == length - 1) *task.new_size = count + is_new(own);
}

// The kernel that enters positions, whose ids are held already. A lower position takes a bucket
// from a higher one, and the thread goes on with whichever lost. So in the end each has the bucket
// that it would get if they were entered one at a time, from the lowest.
template <class Task>
DEVICE void InsertHeld(const Task& task, int i) {
  unsigned position = task.positions[i];
  if (position >= task.capacity) return;
  Sequence at(task.held[position], task.num_buckets);
  for (unsigned tries = 0; tries < task.num_buckets; ++tries, at.Advance()) {
    const unsigned other = atomicMin(task.buckets + at.bucket, position);
    if (other >= task.capacity) return;
    if (other > position) {
      at.stride = Sequence(task.held[other], task.num_buckets).stride;
      position = other;
      tries = 0;
    }
  }
}
