// (target, values) -> float32 sums of the values by target

#include "groups.h"
#include "pages.h"

namespace jaxops {

void Merge(const Call& call) {
  call.Expect(2, 1, 0);
  const int64_t count = call.args[0].rows, width = call.args[1].width;
  const Array& values = call.args[1].floats(count, width);
  const Array& sums = call.results[0].floats(count, width);
  Require(sums.type == Type::kFloat32, "sums must be float32");
  const Members members(call.args[0].ints(count), count, count);

  PreferHugePages(sums);
  const Plan plan(call, count, RowsPerTask(width));
  ParallelFor(call, plan, [&](auto isa, int64_t, int64_t begin, int64_t end) {
    sums.Zero(begin, end);
    for (int64_t i = begin; i < end; ++i) {
      members.AddTo(isa, reinterpret_cast<float*>(sums.row(i)), values, i);
    }
  });
}

}  // namespace jaxops
