// A sum of floats that does not depend on their order, so threads can share it out in any way.

#pragma once

#include "common/floats.h"

namespace jaxops {

// Each exponent has a running sum of its own. A double has 29 more bits than a float, so it holds
// the sum of 2^29 floats of one exponent without rounding.
class alignas(64) ExactSum {
 public:
  void Add(float x) { sums_[BitCast<uint32_t>(x) >> 23 & 0xFF] += x; }

  void Add(const ExactSum& other) {
    for (int i = 0; i < 256; ++i) sums_[i] += other.sums_[i];
  }

  float Rounded() const {
    double total = 0;
    for (const double sum : sums_) total += sum;
    return static_cast<float>(total);
  }

 private:
  double sums_[256] = {};
};

}  // namespace jaxops
