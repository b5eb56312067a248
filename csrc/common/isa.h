// Compiling a loop for several instruction sets, and choosing one at run time.
//
// Every set gives the same bits: the build forbids fused multiply-adds and reordered sums.

#pragma once

#include <atomic>

namespace jaxops {

// Code gets an instruction set by being inlined into `WithAvx2` or `WithAvx512`. GCC's `flatten`
// reaches every call beneath those, but Clang's only the first, so each function with a loop is
// marked `JAXOPS_INLINE`.
#if defined(__clang__)
#define JAXOPS_INLINE __attribute__((always_inline))
#else
#define JAXOPS_INLINE
#endif

// `Lanes` fills one register. It moves to and from memory only by memcpy, because an array's rows
// have no more alignment than their values, and compilers differ in how a type can say so.
struct Portable {
  typedef float Lanes __attribute__((vector_size(16)));
};
struct Avx2 {
  typedef float Lanes __attribute__((vector_size(32)));
};

struct Avx512 : Avx2 {
  typedef float Lanes __attribute__((vector_size(64)));
};

// Tests lower this to run the code for older CPUs.
inline std::atomic<int> max_vector_bytes{64};

#if defined(__x86_64__)
#define JAXOPS_AVX2 __attribute__((target("avx2,f16c,prfchw")))

template <class Body>
JAXOPS_AVX2 __attribute__((flatten)) void WithAvx2(Body&& body) {
  body(Avx2{});
}

#define JAXOPS_AVX512 __attribute__((target("avx2,f16c,prfchw,avx512f,avx512bw,avx512vl")))

template <class Body>
JAXOPS_AVX512 __attribute__((flatten)) void WithAvx512(Body&& body) {
  body(Avx512{});
}
#endif

// Calls `body(isa)`, compiled for the best instruction set that this CPU has.
template <class Body>
void WithBestIsa(Body&& body) {
#if defined(__x86_64__)
  const int bytes = max_vector_bytes.load(std::memory_order_relaxed);
  // The first CPUs with AVX-512 slow their clocks for it. They lack VBMI, which is not used here.
  if (bytes >= 64 && __builtin_cpu_supports("avx512vbmi")) return WithAvx512(body);
  // Every CPU with AVX2 has F16C too.
  if (bytes >= 32 && __builtin_cpu_supports("avx2")) return WithAvx2(body);
#endif
  body(Portable{});
}

}  // namespace jaxops
