// (table, ids, update, key) -> update
//
// Changes the update so that each 16-bit value lands on a random neighbour of the exact sum.
// jaxops/rows/round.py explains the arithmetic. Rows whose id names none are left as they are.

#include <cmath>

#include "groups.h"

namespace jaxops {

namespace {

uint32_t Mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7FEB352D;
  x = (x ^ x >> 15) * 0x846CA68B;
  return x ^ x >> 16;
}

template <int kMantissa, int kMinExponent>
JAXOPS_INLINE void RoundRow(float* __restrict update, const float* __restrict old, int32_t width,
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

}  // namespace

void Round(const Call& call) {
  call.Expect(4, 1, 0);
  const Array &table = call.args[0], &update = call.InPlace(2, 0);
  const int32_t* ids = call.args[1].ints(update.rows);
  const auto key = static_cast<uint32_t>(*call.args[3].ints(1));
  Require(table.is_float() && table.item_bytes() == 2, "the table must hold 16-bit floats");
  Require(update.type == Type::kFloat32 && update.width == table.width && table.width <= kPad,
          "expected float32 rows of the table");
  const auto is_row = [&](int64_t i) { return ids[i] >= 0 && ids[i] < table.rows; };
  const auto width = static_cast<int32_t>(table.width);

  const Plan plan(call, update.rows, RowsPerTask(width));
  Scratch scratch(plan.num_workers, width);
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) JAXOPS_INLINE {
    for (int64_t i = begin, ahead = begin; i < end; ++i) {
      for (; ahead < std::min(i + kAhead, end); ++ahead) {
        if (is_row(ahead)) table.PrefetchRow(ids[ahead]);
      }
      if (!is_row(i)) continue;
      Load(isa, scratch[worker], table.type, table.row(ids[i]), width);
      auto* row = reinterpret_cast<float*>(update.row(i));
      const uint32_t row_key = Mix(Mix(ids[i]) ^ key);
      if (table.type == Type::kBfloat16) {
        RoundRow<7, -126>(row, scratch[worker], width, row_key, 0x1.FEp127f);
      } else {
        RoundRow<10, -14>(row, scratch[worker], width, row_key, 65504);
      }
    }
  });
}

}  // namespace jaxops
