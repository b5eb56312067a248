// (ids, values, tables..., operands...; num_rows, program) -> (distinct ids, tables..., update)
//
// For a block of distinct rows at a time: sums their values, reads them, runs the program and writes
// them. A table or an operand may have one value a row, and an operand one row for all.

#include "groups.h"
#include "program.h"

namespace jaxops {

namespace {

template <class Isa>
void LoadRow(Isa isa, float* to, const Array& from, int64_t row, int64_t width) {
  Load(isa, to, from.type, from.row(row), from.width);
  if (from.width < width) std::fill_n(to + 1, width - 1, to[0]);
}

void CheckShapes(const Program& program, int64_t count, int64_t num_rows, int64_t width) {
  program.inputs[0].floats(count, width);
  for (int64_t i = 1; i < static_cast<int64_t>(program.inputs.size()); ++i) {
    const Array& input = program.inputs[i];
    Require(input.width == width || input.width == 1, "an array has rows of another width");
    Require(i <= program.num_tables ? input.rows == num_rows : input.rows == count || input.rows == 1,
            "an array has another number of rows");
  }
  for (const Program::Output& output : program.outputs) {
    if (output.table < 0) output.array.floats(count, width);
  }
}

}  // namespace

void UpdateRows(const Call& whole_call) {
  Require(whole_call.args.size() >= 2 && !whole_call.settings.empty(), "too few arrays or settings");
  Call call = whole_call;
  const int64_t num_rows = call.settings.back();
  call.settings.pop_back();
  const int64_t count = call.args[0].rows, width = call.args[1].width;
  Require(width > 0, "the rows are empty");
  const int64_t block = std::max<int64_t>(kBlockValues / width, 1);
  const Program program(call, 1, block * width);
  CheckShapes(program, count, num_rows, width);
  const std::vector<Array>& inputs = program.inputs;
  const Groups groups(call.args[0], num_rows);
  std::copy(groups.ids.begin(), groups.ids.end(), call.results[0].ints(count));

  const auto prefetch = [&](int64_t i) {
    for (int64_t t = 1; t <= program.num_tables; ++t) inputs[t].Prefetch(groups.ids[i]);
  };

  // Updates the rows in [begin, end), and prefetches those in [end, next_end) meanwhile.
  const auto update = [&](auto isa, float* scratch, int64_t begin, int64_t end, int64_t next_end) {
    std::fill_n(scratch, (end - begin) * width, 0.0f);
    for (int64_t i = begin; i < end; ++i) {
      groups.members.AddTo(isa, scratch + (i - begin) * width, inputs[0], i);
    }
    for (int64_t k = 1; k < static_cast<int64_t>(inputs.size()); ++k) {
      if (program.is_scalar(k)) continue;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = k <= program.num_tables ? groups.ids[i] : inputs[k].rows > 1 ? i : 0;
        LoadRow(isa, program.Register(scratch, k) + (i - begin) * width, inputs[k], row, width);
      }
    }
    int64_t ahead = end;
    const int64_t share = block / std::max<int64_t>(program.num_instructions(), 1) + 1;
    program.Run(isa, scratch, end - begin, width, [&](int64_t) {
      for (const int64_t stop = std::min(ahead + share, next_end); ahead < stop;) prefetch(ahead++);
    });
    for (const auto& [table, source, array] : program.outputs) {
      for (int64_t i = begin; i < end; ++i) {
        const float* row = program.Register(scratch, source) + (i - begin) * width;
        Store(isa, array.type, array.row(table < 0 ? i : groups.ids[i]), row, array.width);
      }
    }
  };

  const bool has_update = !program.outputs.empty() && program.outputs.back().table < 0;
  const Plan plan(call, has_update ? count : groups.size, RowsPerTask(width));
  Scratch scratch(plan, program.scratch_size());
  for (int64_t worker = 0; worker < plan.num_workers; ++worker) program.LoadScalars(scratch[worker]);
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) {
    const int64_t real_end = std::clamp(groups.size, begin, end);
    const auto stop = [&](int64_t i) { return std::min(i, real_end); };
    for (int64_t i = begin; i < stop(begin + block); ++i) prefetch(i);
    for (int64_t i = begin; i < real_end; i += block) {
      update(isa, scratch[worker], i, stop(i + block), stop(i + 2 * block));
    }
    if (has_update) program.outputs.back().array.Zero(real_end, end);
  });
}

}  // namespace jaxops
