// (table, ids, update, key) -> update
//
// Rows whose id names none are left as they are.

#include "rows/round.h"

#include "merging/groups.h"

namespace jaxops {

void Round(const Call& call) {
  call.Expect(4, 1, 0);
  const Array &table = call.args[0], &update = call.InPlace(2, 0);
  const int32_t* ids = call.args[1].ints(update.rows);
  const auto key = static_cast<uint32_t>(*call.args[3].ints(1));
  Require(table.is_float() && table.item_bytes() == 2, "the table must hold 16-bit floats");
  Require(update.type == Type::kFloat32 && update.width == table.width && table.width <= kPad,
          "expected float32 rows of the table");
  const auto is_row = [&](int64_t i) { return ids[i] >= 0 && ids[i] < table.rows; };
  const auto width = static_cast<int32_t>(table.width);

  const Plan plan(call, update.rows, RowsPerTask(width));
  Scratch scratch(plan.num_workers, width);
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) JAXOPS_INLINE {
    for (int64_t i = begin, ahead = begin; i < end; ++i) {
      for (; ahead < std::min(i + kAhead, end); ++ahead) {
        if (is_row(ahead)) table.PrefetchRow(ids[ahead]);
      }
      if (!is_row(i)) continue;
      Load(isa, scratch[worker], table.type, table.row(ids[i]), width);
      auto* row = reinterpret_cast<float*>(update.row(i));
      RoundRow(row, scratch[worker], width, table.type, ids[i], 0, key);
    }
  });
}

}  // namespace jaxops
