// (table, ids, rows) -> table. The ids are distinct.

#include "merging/groups.h"

namespace jaxops {

void Write(const Call& call) {
  call.Expect(3, 1, 0);
  const Array &table = call.InPlace(0, 0), &rows = call.args[2];
  Require(rows.type == table.type && rows.has_shape(call.args[1].rows, table.width),
          "expected a row of the table for each id");
  Require(table.width > 0, "the rows are empty");
  const int32_t* ids = call.args[1].ints(rows.rows);
  const auto is_row = [&](int64_t i) { return ids[i] >= 0 && ids[i] < table.rows; };
  const auto row_of = [&](int64_t i) { return is_row(i) ? ids[i] : 0; };

  const Plan plan(call, rows.rows, RowsPerTask(table.width));
  ParallelFor(call, plan, [&](auto, int64_t, int64_t begin, int64_t end) JAXOPS_INLINE {
    ForEachRow(table, begin, end, row_of, [&](int64_t i) {
      if (is_row(i)) Copy(table.row(ids[i]), rows.row(i), table.row_bytes());
    });
  });
}

}  // namespace jaxops
