// (batch, tables..., operands...; num_rows, is_merged, keeps_order, program)
// -> (distinct ids, tables..., update or total)
//
// For a block of distinct rows at a time: sums their values, reads them, runs the program and
// writes them. A table or an operand may have one value a row, and an operand one row for all.
// The update's rows past the distinct ids are not written. Without `keeps_order`, no ids are.

#include "common/exact_sum.h"
#include "common/pages.h"
#include "engine/machine.h"
#include "merging/merged.h"

namespace jaxops {

namespace {

void CheckShapes(const Program& program, int64_t count, int64_t num_rows, int64_t width) {
  Require(width > 0, "the rows are empty");
  Require(num_rows >= 0, "the number of rows is negative");
  for (int64_t k = 1; k < program.num_inputs(); ++k) {
    const Array& input = program.inputs[k];
    if (program.is_list[k]) continue;
    Require(input.width == width || input.width == 1, "an array has rows of another width");
    Require(program.is_table(k) ? input.rows == num_rows : input.rows == count || input.rows == 1,
            "an array has another number of rows");
  }
  for (const Output& output : program.outputs) {
    if (output.table == kUpdate) output.array.floats(count, width);
    if (output.table == kTotal) output.array.values<float>(Type::kFloat32, 1, 1);
  }
}

// Whether an operand or a result has its rows in the order of the distinct ids.
bool NeedsOrder(const Program& program) {
  for (int64_t k = 1 + program.num_tables; k < program.num_inputs(); ++k) {
    if (!program.is_list[k] && program.inputs[k].rows > 1) return true;
  }
  return program.ends_with(kUpdate);
}

// Puts the inputs for the distinct rows in [begin, end) into the machine.
template <class Isa>
JAXOPS_INLINE void LoadBlock(Isa isa, Machine& machine, const Program& program,
                             const Groups& groups, int64_t begin, int64_t end) {
  const int64_t width = program.inputs[0].width, count = end - begin;
  const int32_t* const ids = &groups.ids[begin];
  groups.Sum(isa, machine.Register(0), begin, end);
  for (int64_t k = 1; k < program.num_inputs(); ++k) {
    if (program.is_scalar(k) || program.is_list[k]) continue;
    const Array input = program.inputs[k];
    float* const to = machine.Register(k);
    const bool is_table = program.is_table(k);
    const bool is_direct = input.type == Type::kFloat32 && input.width % kChunk == 0;
    if (is_table && IsNarrow(input)) {
      char halves[2 * kBlockValues];
      const bool is_half = input.item_bytes() == 2;
      GatherNarrow(is_half ? static_cast<void*>(halves) : to, input, count,
                   [=](int64_t i) { return ids[i]; });
      if (is_half) Load(isa, to, input.type, halves, count * input.width);
    } else if (!is_table && input.rows > 1 && !is_direct) {
      Load(isa, to, input.type, input.row(begin), count * input.width);
    } else {
      for (int64_t i = 0, at = 0; i < count; ++i, at += input.width) {
        char* row = input.row(is_table ? ids[i] : input.rows > 1 ? begin + i : 0);
        if (!is_direct) Load(isa, to + at, input.type, row, input.width);
        for (int64_t j = 0; is_direct && j < width; j += kChunk) {
          machine.Point(k, (at + j) / kChunk, row + 4 * j);
        }
      }
    }
  }
}

template <class Isa>
JAXOPS_INLINE void StoreBlock(Isa isa, Machine& machine, const Program& program,
                              const Groups& groups, int64_t begin, int64_t end, ExactSum& total) {
  const int64_t count = end - begin;
  const int32_t* const ids = &groups.ids[begin];
  for (const auto [table, source, array] : program.outputs) {
    const float* const from = machine.Register(source);
    if (table == kTotal) {
      for (int64_t i = 0; i < count; ++i) total.Add(from[i]);
    } else if (table == kUpdate) {
      Store(isa, array.type, array.row(begin), from, count * array.width);
    } else if (IsNarrow(array)) {
      char halves[2 * kBlockValues];
      const bool is_half = array.item_bytes() == 2;
      if (is_half) Store(isa, array.type, halves, from, count * array.width);
      ScatterNarrow(array, is_half ? static_cast<const void*>(halves) : from, count,
                    [=](int64_t i) { return ids[i]; });
    } else {
      for (int64_t i = 0; i < count; ++i) {
        Store(isa, array.type, array.row(ids[i]), from + i * array.width, array.width);
      }
    }
  }
}

int64_t RowsPerBlock(int64_t width) { return std::max<int64_t>(kBlockValues / width, 1); }

// Updates the distinct rows in [begin, end).
template <class Isa>
JAXOPS_INLINE void UpdateRange(Isa isa, Machine& machine, const Program& program,
                               const Groups& groups, int64_t begin, int64_t end, ExactSum& total) {
  const int64_t width = program.inputs[0].width, block = RowsPerBlock(width);
  const int64_t rows_per_chunk = (kChunk + width - 1) / width, pages = RowsPerTask(width);
  int64_t paged = begin, ahead = IsNarrow(program.inputs[0]) ? end : begin;
  const auto prefetch_up_to = [&](int64_t stop) JAXOPS_INLINE {
    for (; ahead < std::min(stop, end); ++ahead) {
      for (int64_t k = 1; k <= program.num_tables; ++k) {
        const Array& table = program.inputs[k];
        for (int64_t i = ahead; ahead == paged && i < std::min(ahead + pages, end); ++i) {
          table.PrefetchPage(groups.ids[i]);
        }
        table.PrefetchRow(groups.ids[ahead]);
      }
      if (ahead == paged) paged += pages;
    }
  };
  for (int64_t first = begin; first < end; first += block) {
    const int64_t last = std::min(first + block, end);
    prefetch_up_to(last);
    // A line that another core holds takes two trips, unless it is asked for in order to write it.
    for (const Output& output : program.outputs) {
      if (output.table < 0 || !IsNarrow(program.inputs[0])) continue;
      const Array table = output.array;
      for (int64_t i = first; i < last; ++i) __builtin_prefetch(table.row(groups.ids[i]), 1);
    }
    LoadBlock(isa, machine, program, groups, first, last);
    machine.Run(isa, &groups.ids[first], last - first, width,
                [&](int64_t) { prefetch_up_to(std::min(ahead + rows_per_chunk, last + block)); });
    StoreBlock(isa, machine, program, groups, first, last, total);
  }
}

}  // namespace

void UpdateRows(const Call& call) {
  const Program program(call, {Batch::kNumArgs - 1, 1, 3});
  const Batch batch(call, 0);
  const int64_t count = batch.count, num_rows = call.settings[0], width = program.inputs[0].width;
  const bool is_merged = call.settings[1], keeps_order = call.settings[2];
  CheckShapes(program, count, num_rows, width);
  Require(keeps_order || !NeedsOrder(program), "rows that are listed by position need their order");
  int32_t* const ids = call.results[0].ints(count);

  Merged merged(call, batch, num_rows, is_merged, keeps_order);
  if (keeps_order) std::copy(merged.ids().begin(), merged.ids().end(), ids);
  if (program.ends_with(kUpdate)) PreferHugePages(program.outputs.back().array);
  std::vector<Machine> machines =
      MakeMachines(merged.num_workers(), program, RowsPerBlock(width) * width);
  std::vector<ExactSum> totals(merged.num_workers());
  merged.ForEachRange(call, [&](auto isa, int64_t worker, const Groups& groups, int64_t begin,
                                int64_t end) JAXOPS_INLINE {
    UpdateRange(isa, machines[worker], program, groups, begin, end, totals[worker]);
  });
  if (program.ends_with(kTotal)) {
    ExactSum total;
    for (const ExactSum& own : totals) total.Add(own);
    *program.outputs.back().array.values<float>(Type::kFloat32, 1, 1) = total.Rounded();
  }
}

}  // namespace jaxops
