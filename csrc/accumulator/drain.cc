// (sums, divisors, count) -> (sums with `count` rows zeroed, those rows divided and then zeros)

#include "common/floats.h"
#include "common/pages.h"
#include "common/parallel.h"

namespace jaxops {

void Drain(const Call& call) {
  call.Expect(3, 2, 0);
  const Array& sums = call.InPlace(0, 0);
  const Array& divisors = call.args[1].floats(sums.rows, 1);
  const Array& means = call.results[1].floats(sums.rows, sums.width);
  Require(sums.type == Type::kFloat32 && divisors.type == Type::kFloat32, "expected float32");
  const int64_t count = *call.args[2].ints(1), width = sums.width;

  PreferHugePages(means);
  const Plan plan(call, sums.rows, RowsPerTask(width));
  ParallelFor(call, plan, [&](auto isa, int64_t, int64_t begin, int64_t end) JAXOPS_INLINE {
    const int64_t taken = std::clamp(count, begin, end);
    for (int64_t i = begin; i < taken; ++i) {
      auto* row = reinterpret_cast<float*>(sums.row(i));
      const float divisor = reinterpret_cast<const float*>(divisors.data)[i];
      for (int64_t j = 0; j < width; ++j) row[j] /= divisor;
      Store(isa, means.type, means.row(i), row, width);
    }
    sums.Zero(begin, taken);
    means.Zero(taken, end);
  });
}

}  // namespace jaxops
