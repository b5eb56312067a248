// (ids; num_rows) -> (distinct ids, target, size)

#include "merging/groups.h"

namespace jaxops {

void Group(const Call& call) {
  call.Expect(1, 3, 1);
  const int64_t count = call.args[0].rows;
  Require(call.settings[0] >= 0, "the number of rows is negative");
  DenseIndex index(count, call.settings[0]);
  *call.results[2].ints(1) = FindDistinct(call.args[0].ints(count), count, call.settings[0], index,
                                          call.results[0].ints(count), call.results[1].ints(count));
}

}  // namespace jaxops
