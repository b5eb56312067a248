// (table, batch; is_merged) -> table. Ids may repeat, and a half-precision row is rounded once.

#include "merging/merged.h"
#include "rows/owners.h"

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

void AddNarrowDirectly(const Call& call, const Array& table, const Batch& batch) {
  WithConstant<kMaxNarrowBytes / 4>(table.width, [&](auto width) {
    constexpr int64_t kWidth = decltype(width)::value;
    const auto add = [=](auto, int64_t i, int64_t) JAXOPS_INLINE {
      AddMultiple<kWidth>(reinterpret_cast<float*>(table.data) + batch.ids[i] * kWidth, 1,
                          batch.values.data + 4 * i * kWidth);
    };
    ForEachPosition(call, table, batch.ids, batch.count, add);
  });
}

// Adds in the batch's order. Threads share the work only if the ids are distinct.
void AddNarrow(const Call& call, const Array& table, const Batch& batch, bool is_merged) {
  const int64_t count = is_merged ? CountDistinct(batch.ids, batch.count, table.rows) : batch.count;
  const Plan plan(call, count, is_merged ? 4 * RowsPerTask(table.width) : count + 1);
  ParallelFor(call, plan, [&](auto, int64_t, int64_t begin, int64_t end) {
    const Array rows{batch.values.row(begin), end - begin, table.width, table.type};
    AddNarrowTerms(reinterpret_cast<float*>(table.data), table.rows,
                   {rows.rows, nullptr, nullptr, nullptr, rows}, batch.ids + begin);
  });
}

// Adds what `sum_for(i)` writes to `sum` to the row `ids[i]`, for the distinct ids in [begin, end).
template <class Isa, class SumFor>
JAXOPS_INLINE void AddSums(Isa isa, const Array& table, const int32_t* ids, int64_t begin,
                           int64_t end, float* sum, SumFor sum_for) {
  const auto row_of = [&](int64_t i) { return ids[i]; };
  ForEachRow(table, begin, end, row_of, [&](int64_t i) JAXOPS_INLINE {
    char* row = table.row(ids[i]);
    sum_for(i);
    LoadAndAdd(isa, sum, table.type, row, table.width);
    Store(isa, table.type, row, sum, table.width);
  });
}

void AddDistinct(const Call& call, const Array& table, const Batch& batch) {
  const Plan plan(call, CountDistinct(batch.ids, batch.count, table.rows),
                  RowsPerTask(table.width));
  Scratch scratch(plan.num_workers, table.width);
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) JAXOPS_INLINE {
    float* const sum = scratch[worker];
    AddSums(isa, table, batch.ids, begin, end, sum, [&](int64_t i) JAXOPS_INLINE {
      Load(isa, sum, batch.values.type, batch.values.row(i), table.width);
    });
  });
}

void MergeAndAdd(const Call& call, const Array& table, const Batch& batch, bool is_merged) {
  Merged merged(call, batch, table.rows, is_merged, /*needs_order=*/false);
  Scratch scratch(merged.num_workers(), table.width);
  merged.ForEachRange(call, [&](auto isa, int64_t worker, const Groups& groups, int64_t begin,
                                int64_t end) JAXOPS_INLINE {
    float* const sum = scratch[worker];
    AddSums(isa, table, groups.ids.data(), begin, end, sum,
            [&](int64_t i) JAXOPS_INLINE { groups.Sum(isa, sum, i, i + 1); });
  });
}

}  // namespace

void Add(const Call& call) {
  call.Expect(1 + Batch::kNumArgs, 1, 1);
  const Array& table = call.InPlace(0, 0);
  const Batch batch(call, 1);
  Require(table.is_float() && table.size() > 0, "the table must hold floats");
  Require(table.rows <= kPad, "the table has too many rows");
  Require(batch.values.width == table.width, "expected rows of the table");
  const bool is_merged = call.settings[0], is_plain = !batch.bags && !batch.weights;
  if (is_plain && table.type == Type::kFloat32 && IsNarrowFloat32(batch.values)) {
    if (!is_merged && HasManyOwners(table)) return AddNarrowDirectly(call, table, batch);
    return AddNarrow(call, table, batch, is_merged);
  }
  if (is_merged && is_plain) return AddDistinct(call, table, batch);
  if (table.type == Type::kFloat32 && is_plain) return AddDirectly(call, table, batch);
  MergeAndAdd(call, table, batch, is_merged);
}

}  // namespace jaxops
