// (table, ids, rows) -> table. Ids may repeat, and a half-precision row is rounded once.

#include "groups.h"

namespace jaxops {

void Add(const Call& call) {
  call.Expect(3, 1, 0);
  const Array& table = call.InPlace(0, 0);
  Require(table.is_float(), "the table must hold floats");
  const int64_t width = table.width;
  const Array& rows = call.args[2].floats(call.args[1].rows, width);
  const Groups groups(call.args[1], table.rows);
  const auto row_of = [&](int64_t i) { return groups.ids[i]; };

  const Plan plan(call, groups.size, RowsPerTask(width));
  Scratch scratch(plan, width);
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) {
    float* sum = scratch[worker];
    ForEachRow(table, begin, end, row_of, [&](int64_t i) {
      char* row = table.row(row_of(i));
      if (table.type == Type::kFloat32) {
        return groups.members.AddTo(isa, reinterpret_cast<float*>(row), rows, i);
      }
      std::fill_n(sum, width, 0.0f);
      groups.members.AddTo(isa, sum, rows, i);
      LoadAndAdd(isa, sum, table.type, row, width);
      Store(isa, table.type, row, sum, width);
    });
  });
}

}  // namespace jaxops
