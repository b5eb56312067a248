// (table, ids) -> rows. An id out of range reads the nearest row.

#include "common/pages.h"
#include "merging/groups.h"

namespace jaxops {

void Read(const Call& call) {
  call.Expect(2, 1, 0);
  const Array &table = call.args[0], &rows = call.results[0];
  const int32_t* ids = call.args[1].ints(rows.rows);
  Require(table.type != Type::kOther && rows.type == table.type && rows.width == table.width,
          "rows must be like those of the table");
  Require(table.size() > 0, "the table is empty");
  const auto row_of = [ids, last = table.rows - 1](int64_t i) {
    return std::clamp<int64_t>(ids[i], 0, last);
  };

  PreferHugePages(rows);
  const Plan plan(call, rows.rows, RowsPerTask(rows.width) * (IsNarrow(table) ? 4 : 1));
  ParallelFor(call, plan, [&](auto, int64_t, int64_t begin, int64_t end) JAXOPS_INLINE {
    if (IsNarrow(table)) {
      return GatherNarrow(rows.row(begin), table, end - begin,
                          [=](int64_t i) { return row_of(begin + i); });
    }
    ForEachRow(table, begin, end, row_of,
               [&](int64_t i) { Copy(rows.row(i), table.row(row_of(i)), rows.row_bytes()); });
  });
}

}  // namespace jaxops
