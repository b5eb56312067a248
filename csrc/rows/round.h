// Changing an update so that each 16-bit value lands on a random neighbour of the exact sum.
// jaxops/rows/round.py explains the arithmetic.

#pragma once

#include <cmath>

#include "common/floats.h"
#include "common/mix.h"

namespace jaxops {

constexpr float kLargestBfloat16 = 0x1.FEp127f;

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
    const auto bits = static_cast<int32_t>(Mix(key + j * kGolden) >> 8 | 1);
    const float chosen = low + std::floor(fraction + static_cast<float>(bits) * 0x1p-24f);
    const float target = chosen * (1.0f / (1 << kMantissa)) * up;
    const float step = std::min(std::max(target, -largest), largest) - old[j];
    update[j] = std::fabs(total) <= largest ? step : update[j];
  }
}

// A bfloat16 is the high half of a float32, so adding 16 random bits to the low half and cutting
// that off rounds it. That is RoundTo's result, unless the sum overflows, or is so near a carry
// that what float32 lost might decide. Returns false then, about once in 8,000 values.
JAXOPS_INLINE inline bool RoundByCarry(float* __restrict to, const float* update, const float* old,
                                       int32_t width, uint32_t key) {
  int32_t is_in_doubt = 0;
  for (int32_t j = 0; j < width; ++j, key += kGolden) {
    const float total = old[j] + update[j];
    const uint32_t sign = BitCast<int32_t>(total) >> 31;
    const uint32_t bits = BitCast<uint32_t>(total) + ((Mix(key) ^ sign) >> 16);
    is_in_doubt |= (((bits + 4) & 0xFFF8) == 0) | !(std::fabs(total) <= kLargestBfloat16);
    to[j] = BitCast<float>(bits & 0xFFFF0000) - old[j];
  }
  return !is_in_doubt;
}

// `old` is the row `id` of a table of this 16-bit type, from the column `first` on.
JAXOPS_INLINE inline void RoundRow(float* update, const float* old, int32_t width, Type type,
                                   uint32_t id, uint32_t first, uint32_t key) {
  const uint32_t row_key = Mix(Mix(id) ^ key) + first * kGolden;
  if (type == Type::kFloat16) return RoundTo<10, -14>(update, old, width, row_key, 65504);
  constexpr int32_t kLength = 64;
  for (int64_t at = 0; at < width; at += kLength) {
    const auto length = static_cast<int32_t>(std::min<int64_t>(kLength, width - at));
    const uint32_t first_key = row_key + static_cast<uint32_t>(at) * kGolden;
    alignas(64) float rounded[kLength];
    if (RoundByCarry(rounded, update + at, old + at, length, first_key)) {
      Copy(update + at, rounded, 4 * length);
    } else {
      RoundTo<7, -126>(update + at, old + at, length, first_key, kLargestBfloat16);
    }
  }
}

}  // namespace jaxops
