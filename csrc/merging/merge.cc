// (batch, whose ids are the targets of a `group`) -> float32 sums of the rows by target

#include "common/pages.h"
#include "merging/groups.h"

namespace jaxops {

void Merge(const Call& call) {
  call.Expect(Batch::kNumArgs, 1, 0);
  const Batch batch(call, 0);
  const int64_t count = batch.count, width = batch.values.width;
  const Array& sums = call.results[0].floats(count, width);
  Require(sums.type == Type::kFloat32, "sums must be float32");
  if (IsNarrowFloat32(batch.values)) {
    sums.Zero(0, count);
    return AddNarrowTerms(reinterpret_cast<float*>(sums.data), count, batch, batch.ids);
  }
  const Members members(batch.ids, count, count);

  PreferHugePages(sums);
  const Plan plan(call, count, RowsPerTask(width));
  ParallelFor(call, plan, [&](auto isa, int64_t, int64_t begin, int64_t end) JAXOPS_INLINE {
    for (int64_t i = begin; i < end; ++i) {
      members.Sum(isa, reinterpret_cast<float*>(sums.row(i)), batch, i);
    }
  });
}

}  // namespace jaxops
