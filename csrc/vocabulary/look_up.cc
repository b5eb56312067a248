// (keys, the directory's keys, tags, stamps and capacity) -> rows

#include "vocabulary/directory.h"

namespace jaxops {

void LookUp(const Call& call) {
  call.Expect(5, 1, 0);
  const int64_t count = call.args[0].rows;
  const Key* keys = Key::Of(call.args[0]);
  const Directory own = Directory::OfOwners(call, 1);
  int32_t* rows = call.results[0].ints(count);
  ParallelFor(call, Plan(call, count, kBlock),
              [=](auto isa, int64_t, int64_t begin, int64_t end) JAXOPS_INLINE {
                own.LookUpBlock(isa, keys + begin, static_cast<int>(end - begin), rows + begin);
              });
}

}  // namespace jaxops
