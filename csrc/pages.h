// Making a large result cheaper to write.

#pragma once

#include "call.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif
#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jaxops {

// XLA allocates results and temporaries for each call, and large ones come fresh from the system.
// Faulting them in 4 KiB at a time costs more than the kernel's work. NumPy gives the same advice.
inline void PreferHugePages([[maybe_unused]] const Array& result) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(result.data);
  const uintptr_t begin = (start + kPage - 1) / kPage * kPage;
  const uintptr_t end = (start + result.rows * result.row_bytes()) / kPage * kPage;
  if (begin + kPage < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Zeroes rows that are only padding. In a large array, they would push real rows out of the cache.
inline void ZeroPadding(const Array& result, int64_t begin, int64_t end) {
#if defined(__x86_64__)
  const bool is_aligned = (reinterpret_cast<uintptr_t>(result.data) | result.row_bytes()) % 16 == 0;
  if (is_aligned && result.rows * result.row_bytes() >= 8 << 20) {
    auto* last = reinterpret_cast<__m128i*>(result.row(end));
    for (auto* at = reinterpret_cast<__m128i*>(result.row(begin)); at < last; ++at) {
      _mm_stream_si128(at, _mm_setzero_si128());
    }
    return _mm_sfence();
  }
#endif
  result.Zero(begin, end);
}

}  // namespace jaxops
