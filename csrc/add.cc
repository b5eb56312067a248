// (table, batch; is_merged) -> table. Ids may repeat, and a half-precision row is rounded once.

#include "owners.h"

namespace jaxops {

namespace {

void AddDirectly(const Call& call, const Array& table, const Batch& batch) {
  const auto add = [&](auto isa, int64_t i, int64_t later) JAXOPS_INLINE {
    batch.Prefetch(later);
    auto* row = reinterpret_cast<float*>(table.row(batch.ids[i]));
    LoadAndAdd(isa, row, batch.values.type, batch.values.row(i), table.width);
  };
  ForEachPosition(call, table, batch.ids, batch.count, add);
}

// Only distinct rows can be shared among threads.
void AddNarrow(const Call& call, const Array& table, const Batch& batch, bool is_merged) {
  const int64_t count = is_merged ? CountDistinct(batch.ids, batch.count, table.rows) : batch.count;
  const Plan plan(call, count, is_merged ? 4 * RowsPerTask(table.width) : count + 1);
  ParallelFor(call, plan, [&](auto, int64_t, int64_t begin, int64_t end) {
    const Array rows{batch.values.row(begin), end - begin, table.width, table.type};
    AddNarrowTerms(reinterpret_cast<float*>(table.data), table.rows,
                   {rows.rows, nullptr, nullptr, nullptr, rows}, batch.ids + begin);
  });
}

// Adds what `sum_for(isa, sum, i)` writes to the row `ids[i]`, for `size` distinct rows.
template <class SumFor>
void AddSums(const Call& call, const Array& table, const int32_t* ids, int64_t size,
             SumFor sum_for) {
  const auto row_of = [&](int64_t i) { return ids[i]; };
  const Plan plan(call, size, RowsPerTask(table.width));
  Scratch scratch(plan.num_workers, table.width);
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) JAXOPS_INLINE {
    float* sum = scratch[worker];
    ForEachRow(table, begin, end, row_of, [&](int64_t i) JAXOPS_INLINE {
      char* row = table.row(row_of(i));
      sum_for(isa, sum, i);
      LoadAndAdd(isa, sum, table.type, row, table.width);
      Store(isa, table.type, row, sum, table.width);
    });
  });
}

}  // namespace

void Add(const Call& call) {
  call.Expect(1 + Batch::kNumArgs, 1, 1);
  const Array& table = call.InPlace(0, 0);
  const Batch batch(call, 1);
  Require(table.is_float(), "the table must hold floats");
  Require(table.rows <= kPad, "the table has too many rows");
  Require(batch.values.width == table.width, "expected rows of the table");
  const bool is_merged = call.settings[0], is_plain = !batch.bags && !batch.weights;
  if (is_plain && table.type == Type::kFloat32 && IsNarrowFloat32(batch.values)) {
    return AddNarrow(call, table, batch, is_merged);
  }
  if (is_merged && is_plain) {
    const int64_t size = CountDistinct(batch.ids, batch.count, table.rows);
    return AddSums(call, table, batch.ids, size,
                   [&](auto isa, float* sum, int64_t i) JAXOPS_INLINE {
                     Load(isa, sum, batch.values.type, batch.values.row(i), table.width);
                   });
  }
  if (table.type == Type::kFloat32 && is_plain) return AddDirectly(call, table, batch);
  const Groups groups = Groups::Of(batch, table.rows, is_merged);
  AddSums(call, table, groups.ids.data(), groups.size,
          [&](auto isa, float* sum, int64_t i) JAXOPS_INLINE { groups.Sum(isa, sum, i, i + 1); });
}

}  // namespace jaxops
