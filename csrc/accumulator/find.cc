// (buckets, held ids, size, distinct ids) -> (their positions, the size with the new ones)

#include "accumulator/buckets.h"

namespace jaxops {

void Find(const Call& call) {
  call.Expect(4, 2, 0);
  const Buckets buckets(call.args[0]);
  const int64_t capacity = call.args[1].rows, count = call.args[3].rows;
  const int32_t *held = call.args[1].ints(capacity), *ids = call.args[3].ints(count);
  int32_t* positions = call.results[0].ints(count);
  int32_t size = *call.args[2].ints(1);
  Require(size >= 0 && size <= capacity, "the accumulator's state is corrupt: wrong size");
  Require(size + count < kPad, "too many ids");

  for (int64_t i = 0; i < count; ++i) {
    if (i + 16 < count) buckets.PrefetchFirst(ids[i + 16]);
    const int32_t id = ids[i];
    if (id == kPad) {
      positions[i] = kPad;
      continue;
    }
    const int32_t found = buckets.Search(id, [&](int32_t at) {
      Require(at >= 0 && at < capacity, "the accumulator's state is corrupt: wrong bucket");
      return held[at] == id;
    });
    positions[i] = found == Buckets::kEmpty ? size++ : found;
  }
  *call.results[1].ints(1) = size;
}

}  // namespace jaxops
