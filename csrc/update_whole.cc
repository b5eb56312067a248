// (gradient, arrays..., scalars...; program) -> arrays, each read and written once

#include "parallel.h"
#include "program.h"

namespace jaxops {

void UpdateWhole(const Call& call) {
  const Program program(call, 0, kBlockValues);
  Require(!program.sums_rows(), "whole arrays have no rows to sum");
  const Array& grad = program.inputs[0];
  std::vector<int64_t> streams;
  for (int64_t k = 0; k < static_cast<int64_t>(program.inputs.size()); ++k) {
    if (program.is_scalar(k)) continue;
    program.inputs[k].floats(grad.rows, grad.width);
    streams.push_back(k);
  }
  for (const Program::Output& output : program.outputs) output.array.floats(grad.rows, grad.width);
  // Each instruction prefetches this many values of the next block, in whole cache lines.
  const int64_t share = (kBlockValues / 16 / std::max<int64_t>(program.num_instructions(), 1) + 1) * 16;

  const Plan plan(call, grad.size(), 32 * kBlockValues);
  Scratch scratch(plan, program.scratch_size());
  for (int64_t worker = 0; worker < plan.num_workers; ++worker) program.LoadScalars(scratch[worker]);
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) {
    float* registers = scratch[worker];
    for (int64_t i = begin; i < end; i += kBlockValues) {
      const int64_t count = std::min(kBlockValues, end - i);
      for (const int64_t k : streams) {
        const Array& input = program.inputs[k];
        Load(isa, program.Register(registers, k), input.type, input.item(i), count);
      }
      program.Run(isa, registers, 1, count, [&](int64_t step) {
        const int64_t first = i + count + step * share;
        const int64_t last = std::min({first + share, i + 2 * count, end});
        for (int64_t at = first; at < last; at += 16) {
          for (const int64_t k : streams) __builtin_prefetch(program.inputs[k].item(at));
        }
      });
      for (const auto& [table, source, array] : program.outputs) {
        Store(isa, array.type, array.item(i), program.Register(registers, source), count);
      }
    }
  });
}

}  // namespace jaxops
