// What NVRTC knows without any header, for a CPU's compiler. runtime.cc has the other half.
//
// Hundreds of kernels are compiled against this, so it includes nothing.

#pragma once

#define __global__
#define __device__
#define __shared__ static  // Blocks run one after another.
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;

// Whether every NaN shows the bits of one that a GPU has computed.
extern bool has_gpu_nans;

// Waits for the other lanes of the mask, and gives the value that the lane `from` came with.
unsigned Exchange(unsigned mask, unsigned value, unsigned from);

template <class To, class From>
To BitCast(From x) {
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}

inline unsigned __float_as_uint(float x) {
  return has_gpu_nans && x != x ? 0x7FFFFFFF : BitCast<unsigned>(x);
}
inline int __float_as_int(float x) { return __float_as_uint(x); }
inline float __uint_as_float(unsigned x) { return BitCast<float>(x); }
inline float __int_as_float(int x) { return BitCast<float>(x); }

extern "C" float fabsf(float), floorf(float), sqrtf(float);
inline int min(int x, int y) { return x < y ? x : y; }
inline int max(int x, int y) { return x > y ? x : y; }
inline unsigned min(unsigned x, unsigned y) { return x < y ? x : y; }
inline unsigned max(unsigned x, unsigned y) { return x > y ? x : y; }

inline int __ffsll(long long x) { return __builtin_ffsll(x); }

void __syncthreads();
inline void __syncwarp(unsigned mask) { Exchange(mask, 0, threadIdx.x % 32); }

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int distance) {
  return BitCast<T>(Exchange(mask, BitCast<unsigned>(x), threadIdx.x % 32 ^ distance));
}

// The other lanes get a turn first, so that they can race with this one.
template <class Change>
int Atomically(int* at, Change change) {
  __syncwarp(1u << threadIdx.x % 32);
  const int old = *at;
  *at = change(old);
  return old;
}

inline int atomicCAS(int* at, int expected, int x) {
  return Atomically(at, [=](int old) { return old == expected ? x : old; });
}
inline int atomicAdd(int* at, int x) {
  return Atomically(at, [=](int old) { return old + x; });
}
inline int atomicExch(int* at, int x) {
  return Atomically(at, [=](int) { return x; });
}
inline int atomicMin(int* at, int x) {
  return Atomically(at, [=](int old) { return min(old, x); });
}
inline int atomicMax(int* at, int x) {
  return Atomically(at, [=](int old) { return max(old, x); });
}

// Calls a kernel with the pointers, unless it takes another number of them.
template <class... Pointers>
bool Call(void (*kernel)(Pointers...), void* const* pointers, unsigned count) {
  struct InOrder {
    InOrder(void (*function)(Pointers...), Pointers... arguments) { function(arguments...); }
  };
  if (count != sizeof...(Pointers)) return false;
  const auto next = [&] { return *pointers++; };
  InOrder{kernel, static_cast<Pointers>(next())...};  // Braces evaluate from left to right.
  return true;
}
