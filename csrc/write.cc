// (table, ids, rows) -> table. Of equal ids, the last counts.

#include "groups.h"

namespace jaxops {

void Write(const Call& call) {
  call.Expect(3, 1, 0);
  const Array &table = call.InPlace(0, 0), &rows = call.args[2];
  Require(rows.type == table.type && rows.has_shape(call.args[1].rows, table.width),
          "expected a row of the table for each id");
  Require(table.width > 0, "the rows are empty");
  const Groups groups(call.args[1], table.rows);
  const auto row_of = [&](int64_t i) { return groups.ids[i]; };

  const Plan plan(call, groups.size, RowsPerTask(table.width));
  ParallelFor(call, plan, [&](auto, int64_t, int64_t begin, int64_t end) {
    ForEachRow(table, begin, end, row_of, [&](int64_t i) {
      Copy(table.row(row_of(i)), rows.row(groups.members.last(i)), table.row_bytes());
    });
  });
}

}  // namespace jaxops
