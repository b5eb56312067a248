// (table, ids, values) -> table. The j-th id gets row j % k of the k values, and the last one wins.

#include "owners.h"

namespace jaxops {

void Fill(const Call& call) {
  call.Expect(3, 1, 0);
  const Array &table = call.InPlace(0, 0), &values = call.args[2];
  Require(values.type == table.type && values.width == table.width && values.size() > 0,
          "expected one or more rows of the table");
  Require(table.rows <= kPad, "the table has too many rows");
  const int64_t count = call.args[1].rows;
  const int32_t* ids = call.args[1].ints(count);
  ForEachPosition(call, table, ids, count, [&](auto, int64_t i, int64_t) JAXOPS_INLINE {
    Copy(table.row(ids[i]), values.row(i % values.rows), table.row_bytes());
  });
}

}  // namespace jaxops
