// (gradient, arrays..., scalars...; program) -> arrays, each read and written once

#include "common/parallel.h"
#include "engine/machine.h"

namespace jaxops {

void UpdateWhole(const Call& call) {
  const Program program(call, {0, 0, 0});
  Require(!program.needs_rows, "whole arrays have no rows to sum");
  const std::vector<Array>& inputs = program.inputs;
  const int64_t rows = inputs[0].rows, width = inputs[0].width, size = rows * width;
  std::vector<int64_t> streams;
  for (int64_t k = 0; k < program.num_inputs(); ++k) {
    if (program.is_scalar(k)) continue;
    inputs[k].floats(rows, width);
    streams.push_back(k);
  }
  for (const Output& output : program.outputs) output.array.floats(rows, width);

  const Plan plan(call, size, 64 * kBlockValues);
  std::vector<Machine> machines = MakeMachines(plan.num_workers, program, kBlockValues);
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) JAXOPS_INLINE {
    Machine& machine = machines[worker];
    for (int64_t i = begin; i < end; i += kBlockValues) {
      const int64_t count = std::min(kBlockValues, end - i);
      for (const int64_t k : streams) {
        const bool is_direct = inputs[k].type == Type::kFloat32 && count == kBlockValues;
        if (!is_direct) Load(isa, machine.Register(k), inputs[k].type, inputs[k].item(i), count);
        float* values =
            is_direct ? reinterpret_cast<float*>(inputs[k].item(i)) : machine.Register(k);
        for (int64_t at = 0; at < count; at += kChunk) machine.Point(k, at / kChunk, values + at);
      }
      machine.Run(isa, nullptr, 1, count, [&](int64_t chunk) {
        const int64_t ahead = i + kBlockValues + chunk * kChunk;
        if (ahead + kChunk > end) return;
        for (const int64_t k : streams)
          Prefetch(inputs[k].item(ahead), kChunk * inputs[k].item_bytes());
      });
      for (const auto& [table, source, array] : program.outputs) {
        Store(isa, array.type, array.item(i), machine.Register(source), count);
      }
    }
  });
}

}  // namespace jaxops
