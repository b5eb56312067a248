// (batch, tables..., operands...; num_rows, is_merged, program)
// -> (distinct ids, tables..., update)
//
// For a block of distinct rows at a time: sums their values, reads them, runs the program and
// writes them. A table or an operand may have one value a row, and an operand one row for all.
// The update's rows past the distinct ids are not written.

#include "groups.h"
#include "machine.h"
#include "pages.h"

namespace jaxops {

namespace {

void CheckShapes(const Program& program, int64_t count, int64_t num_rows, int64_t width) {
  Require(width > 0, "the rows are empty");
  for (int64_t k = 1; k < program.num_inputs(); ++k) {
    const Array& input = program.inputs[k];
    if (program.is_list[k]) continue;
    Require(input.width == width || input.width == 1, "an array has rows of another width");
    Require(program.is_table(k) ? input.rows == num_rows : input.rows == count || input.rows == 1,
            "an array has another number of rows");
  }
  for (const Output& output : program.outputs) {
    if (output.table < 0) output.array.floats(count, width);
  }
}

// Puts the inputs for the distinct rows in [begin, end) into the machine.
template <class Isa>
JAXOPS_INLINE void LoadBlock(Isa isa, Machine& machine, const Program& program, const Batch& batch,
                             const Groups& groups, int64_t begin, int64_t end) {
  const int64_t width = program.inputs[0].width;
  float* sums = machine.Register(0);
  for (int64_t i = begin; i < end; ++i) {
    groups.members.Sum(isa, sums + (i - begin) * width, batch, i);
  }
  for (int64_t k = 1; k < program.num_inputs(); ++k) {
    if (program.is_scalar(k) || program.is_list[k]) continue;
    const Array input = program.inputs[k];
    const bool is_table = program.is_table(k);
    if (!is_table && input.rows > 1 && input.width == 1) {
      Load(isa, machine.Register(k), input.type, input.row(begin), end - begin);
      continue;
    }
    const bool is_direct = input.type == Type::kFloat32 && input.width % kChunk == 0;
    for (int64_t i = begin, at = 0; i < end; ++i, at += input.width) {
      char* row = input.row(is_table ? groups.ids[i] : input.rows > 1 ? i : 0);
      if (is_direct) {
        for (int64_t j = 0; j < width; j += kChunk)
          machine.Point(k, (at + j) / kChunk, row + 4 * j);
      } else {
        Load(isa, machine.Register(k) + at, input.type, row, input.width);
      }
    }
  }
}

}  // namespace

void UpdateRows(const Call& call) {
  const Program program(call, {Batch::kNumArgs - 1, 1, 2});
  const Batch batch(call, 0);
  const int64_t count = batch.count, num_rows = call.settings[0];
  const int64_t width = program.inputs[0].width;
  CheckShapes(program, count, num_rows, width);
  const Groups groups(batch, num_rows, call.settings[1]);
  std::copy(groups.ids.begin(), groups.ids.end(), call.results[0].ints(count));
  const auto prefetch = [&](int64_t i) {
    for (int64_t k = 1; k <= program.num_tables; ++k) program.inputs[k].PrefetchRow(groups.ids[i]);
  };

  const int64_t block = std::max<int64_t>(kBlockValues / width, 1);
  const int64_t rows_per_chunk = (kChunk + width - 1) / width;
  const bool has_update = !program.outputs.empty() && program.outputs.back().table < 0;
  if (has_update) PreferHugePages(program.outputs.back().array);
  const Plan plan(call, groups.size, RowsPerTask(width));
  std::vector<Machine> machines = MakeMachines(plan.num_workers, program, block * width);
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) JAXOPS_INLINE {
    Machine& machine = machines[worker];
    for (int64_t i = begin; i < end; ++i) {
      for (int64_t k = 1; k <= program.num_tables; ++k)
        program.inputs[k].PrefetchPage(groups.ids[i]);
    }
    int64_t ahead = begin;
    const auto prefetch_up_to = [&](int64_t stop) {
      for (; ahead < std::min(stop, end); ++ahead) prefetch(ahead);
    };
    for (int64_t first = begin; first < end; first += block) {
      const int64_t last = std::min(first + block, end);
      prefetch_up_to(last);
      LoadBlock(isa, machine, program, batch, groups, first, last);
      machine.Run(isa, last - first, width,
                  [&](int64_t) { prefetch_up_to(std::min(ahead + rows_per_chunk, last + block)); });
      for (const auto [table, source, array] : program.outputs) {
        for (int64_t i = first; i < last; ++i) {
          const float* row = machine.Register(source) + (i - first) * array.width;
          Store(isa, array.type, array.row(table < 0 ? i : groups.ids[i]), row, array.width);
        }
      }
    }
  });
}

}  // namespace jaxops
