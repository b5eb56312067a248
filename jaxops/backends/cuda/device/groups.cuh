// A group is kLanes neighbouring threads. They share a piece of work, such as a row, and take the
// same branches. A group is either part of one warp, or else a whole block. Every kernel defines
// kBlock and kLanes before it includes this.

#pragma once

#include "floats.cuh"

constexpr int kLanesInWarp = kLanes < 32 ? kLanes : 32;

// The thread's group, among those of a task that starts at this block.
DEVICE long long Group(unsigned first_block) {
  return (static_cast<long long>(blockIdx.x - first_block) * kBlock + threadIdx.x) / kLanes;
}

DEVICE int Lane() { return threadIdx.x % kLanes; }

// The group's lanes in this thread's warp.
DEVICE unsigned GroupMask() {
  return 0xFFFFFFFFu >> (32 - kLanesInWarp) << (threadIdx.x % 32 / kLanesInWarp * kLanesInWarp);
}

// Waits for the group's other lanes.
DEVICE void SyncGroup() { kLanes > 32 ? __syncthreads() : __syncwarp(GroupMask()); }

// Combines a value from each lane. Every lane gets the result, with the same bits.
template <class T, class Combine>
DEVICE T OverLanes(T x, Combine combine) {
  UNROLLED
  for (int distance = kLanesInWarp / 2; distance > 0; distance /= 2) {
    x = combine(x, __shfl_xor_sync(GroupMask(), x, distance));
  }
  if constexpr (kLanes > 32) {
    __shared__ T of_warps[kLanes / kLanesInWarp];
    __syncthreads();  // Another warp may still be reading the last call's values.
    if (Lane() % 32 == 0) of_warps[Lane() / 32] = x;
    __syncthreads();
    x = of_warps[0];
    UNROLLED
    for (int warp = 1; warp < kLanes / 32; ++warp) x = combine(x, of_warps[warp]);
  }
  return x;
}

template <class T>
DEVICE T SumOverLanes(T x) {
  return OverLanes(x, [](T a, T b) { return a + b; });
}

template <class T>
DEVICE T MaxOverLanes(T x) {
  return OverLanes(x, [](T a, T b) { return max(a, b); });
}

// The type of an optional array that a task lacks.
struct Absent {};

// Follows an optional indirection.
DEVICE int Through(const int* map, int i) { return map[i]; }
DEVICE int Through(Absent, int i) { return i; }
