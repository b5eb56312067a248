// (buckets, held ids, ids, positions) -> (buckets, held ids)

#include "accumulator/buckets.h"

namespace jaxops {

void Insert(const Call& call) {
  call.Expect(4, 2, 0);
  const Buckets buckets(call.InPlace(0, 0));
  const int64_t capacity = call.args[1].rows, count = call.args[2].rows;
  int32_t* held = call.InPlace(1, 1).ints(capacity);
  const int32_t *ids = call.args[2].ints(count), *positions = call.args[3].ints(count);

  for (int64_t i = 0; i < count; ++i) {
    if (positions[i] == kPad) continue;
    Require(positions[i] >= 0 && positions[i] < capacity, "a position is out of range");
    buckets.Search(ids[i], [](int32_t) { return false; }) = positions[i];
    held[positions[i]] = ids[i];
  }
}

}  // namespace jaxops
