// (ids, tables..., values...) -> tables
//
// In each table, the j-th id gets row j % k of its k values, and of repeats the last wins.

#include "owners.h"

namespace jaxops {

void Fill(const Call& call) {
  const size_t size = call.results.size();
  call.Expect(1 + 2 * size, std::max<size_t>(size, 1), 0);
  const Array *tables = &call.args[1], *values = tables + size;
  for (size_t k = 0; k < size; ++k) {
    Require(call.InPlace(1 + k, k).rows == tables[0].rows, "the tables differ in their rows");
    Require(values[k].type == tables[k].type && values[k].width == tables[k].width &&
                values[k].size() > 0,
            "expected one or more rows of each table");
  }
  Require(tables[0].rows <= kPad, "the table has too many rows");
  const int64_t count = call.args[0].rows;
  const int32_t* ids = call.args[0].ints(count);
  ForEachPosition(call, tables[0], ids, count, [=](auto, int64_t i, int64_t later) JAXOPS_INLINE {
    for (size_t k = 0; k < size; ++k) {
      if (k > 0) tables[k].PrefetchRow(ids[later]);
      Copy(tables[k].row(ids[i]), values[k].row(i % values[k].rows), tables[k].row_bytes());
    }
  });
}

}  // namespace jaxops
