// Compiling a loop for several instruction sets, and choosing one at run time.
//
// Every set gives the same bits: the build forbids fused multiply-adds and reordered sums.

#pragma once

#include <atomic>

namespace jaxops {

// A `Vector` may point at any floats. `Lanes` is the same as a value.
struct Portable {
  typedef float Vector __attribute__((vector_size(16), aligned(1), may_alias));
  typedef float Lanes __attribute__((vector_size(16)));
};
struct Avx2 {
  typedef float Vector __attribute__((vector_size(32), aligned(1), may_alias));
  typedef float Lanes __attribute__((vector_size(32)));
};

// Tests clear this to run the portable code on a CPU that has AVX2.
inline std::atomic<bool> allow_avx2{true};

#if defined(__x86_64__)
#define JAXOPS_AVX2 __attribute__((target("avx2,f16c")))

template <class Body>
JAXOPS_AVX2 __attribute__((flatten)) void WithAvx2(Body&& body) {
  body(Avx2{});
}
#endif

// Calls `body(isa)`, compiled for the best instruction set that this CPU has.
template <class Body>
void WithBestIsa(Body&& body) {
#if defined(__x86_64__)
  // Every CPU with AVX2 has F16C too.
  if (__builtin_cpu_supports("avx2") && allow_avx2.load(std::memory_order_relaxed)) {
    return WithAvx2(body);
  }
#endif
  body(Portable{});
}

}  // namespace jaxops
