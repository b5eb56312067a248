// (table, ids, bags, rows; num_bags, width) -> dots
//
// For each id, the dot product of its row of the table with its bag's row of `rows`.

#include "rows/lookups.h"

namespace jaxops {

void Dots(const Call& call) {
  call.Expect(4, 1, 2);
  const Lookups lookups(call, call.args[3]);
  const Array& result = call.results[0];
  Require(result.type == Type::kFloat32 && result.size() == lookups.count, "expected a dot an id");
  const auto* rows = reinterpret_cast<const float*>(call.args[3].data);
  const int64_t width = lookups.table.width;

  const Plan plan(call, lookups.count, 4 * RowsPerTask(width));
  Scratch scratch(plan.num_workers, width);
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) JAXOPS_INLINE {
    float* products = scratch[worker];
    for (int64_t i = begin; i < end; ++i) {
      if (i + kAhead < end) lookups.Prefetch(i + kAhead);
      const int64_t bag = lookups.bags ? lookups.bags[i] : i / lookups.length;
      float dot = 0;
      if (lookups.row(i) && bag >= 0 && bag < lookups.num_bags) {
        Load(isa, products, lookups.table.type, lookups.row(i), width);
        for (int64_t j = 0; j < width; ++j) products[j] *= rows[bag * width + j];
        dot = Total(products, width);
      }
      reinterpret_cast<float*>(result.data)[i] = dot;
    }
  });
}

}  // namespace jaxops
