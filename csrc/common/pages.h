// Making a large result cheaper to write.

#pragma once

#include "common/call.h"

#if defined(__linux__)
#include <sys/mman.h>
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

}  // namespace jaxops
