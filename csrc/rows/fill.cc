// (ids, tables..., values...) -> tables
//
// In each table, the j-th of the ids that name a row gets row j % k of the table's k values. Of
// repeats, the last wins.

#include <vector>

#include "rows/owners.h"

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
  std::vector<int32_t> ranks(count);
  for (int64_t i = 0, rank = 0; i < count; ++i) {
    ranks[i] = static_cast<int32_t>(rank);
    rank += ids[i] >= 0 && ids[i] < tables[0].rows;
  }
  const int32_t* turns = ranks.data();
  ForEachPosition(call, tables[0], ids, count, [=](auto, int64_t i, int64_t later) JAXOPS_INLINE {
    for (size_t k = 0; k < size; ++k) {
      if (k > 0) tables[k].PrefetchRow(ids[later]);
      Copy(tables[k].row(ids[i]), values[k].row(turns[i] % values[k].rows), tables[k].row_bytes());
    }
  });
}

}  // namespace jaxops
