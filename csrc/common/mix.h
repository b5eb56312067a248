// The hash of jaxops/rows/indexing.py. Results depend on it, so it can never change.

#pragma once

#include <cstdint>

namespace jaxops {

constexpr uint32_t kGolden = 0x9E3779B9;

inline uint32_t Mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7FEB352D;
  x = (x ^ x >> 15) * 0x846CA68B;
  return x ^ x >> 16;
}

}  // namespace jaxops
