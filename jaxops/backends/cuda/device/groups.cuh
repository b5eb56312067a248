// A group is kLanes neighbouring threads of one warp. They share a piece of work, such as a row,
// and take the same branches. Every kernel defines kBlock and kLanes before it includes this.

#pragma once

#include "floats.cuh"

// The thread's group, among those of a task that starts at this block.
DEVICE long long Group(unsigned first_block) {
  return (static_cast<long long>(blockIdx.x - first_block) * kBlock + threadIdx.x) / kLanes;
}

DEVICE int Lane() { return threadIdx.x % kLanes; }

DEVICE unsigned GroupMask() { return 0xFFFFFFFFu >> (32 - kLanes) << (threadIdx.x % 32 - Lane()); }

// Every lane gets the sum, with the same bits.
template <class T>
DEVICE T SumOverLanes(T x) {
  UNROLLED
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    x += __shfl_xor_sync(GroupMask(), x, distance);
  }
  return x;
}

// The type of an optional array that a task lacks.
struct Absent {};

// Follows an optional indirection.
DEVICE int Through(const int* map, int i) { return map[i]; }
DEVICE int Through(Absent, int i) { return i; }
