// Changing an update so that each 16-bit value lands on a random neighbour of the exact sum.
// jaxops/rows/round.py explains the arithmetic.

#pragma once

#include <cmath>

#include "floats.h"
#include "mix.h"

namespace jaxops {

template <int kMantissa, int kMinExponent>
JAXOPS_INLINE void RoundTo(float* __restrict update, const float* __restrict old, int32_t width,
                           uint32_t key, float largest) {
  for (int32_t j = 0; j < width; ++j) {
    const float total = old[j] + update[j], lost = update[j] - (total - old[j]);
    const int32_t is_less = (lost != 0) & ((lost < 0) != (total < 0));
    const int32_t field =
        std::clamp((BitCast<int32_t>(std::fabs(total)) - is_less) >> 23, kMinExponent + 127, 254);
    const auto down = BitCast<float>((255 - field) << 23), up = BitCast<float>(field << 23);
    const float steps = total * down * (1 << (kMantissa - 1)), low = std::floor(steps);
    const float fraction = (steps - low) + lost * down * (1 << (kMantissa - 1));
    const auto bits = static_cast<int32_t>(Mix(key + j * 0x9E3779B9u) >> 8 | 1);
    const float chosen = low + std::floor(fraction + static_cast<float>(bits) * 0x1p-24f);
    const float target = chosen * (1.0f / (1 << kMantissa)) * up;
    const float step = std::min(std::max(target, -largest), largest) - old[j];
    update[j] = std::fabs(total) <= largest ? step : update[j];
  }
}

// `old` is the row `id` of a table of this 16-bit type.
JAXOPS_INLINE inline void RoundRow(float* update, const float* old, int32_t width, Type type,
                                   int32_t id, uint32_t key) {
  const uint32_t row_key = Mix(Mix(id) ^ key);
  if (type == Type::kBfloat16) {
    RoundTo<7, -126>(update, old, width, row_key, 0x1.FEp127f);
  } else {
    RoundTo<10, -14>(update, old, width, row_key, 65504);
  }
}

}  // namespace jaxops
