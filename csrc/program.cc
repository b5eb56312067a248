#include "program.h"

namespace jaxops {

Program::Program(const Call& call, size_t skipped, int64_t block_values)
    : stride_((block_values + kLanes - 1) / kLanes * kLanes) {
  Require(call.args.size() > skipped && call.results.size() >= skipped, "too few arrays");
  inputs.assign(call.args.begin() + skipped, call.args.end());
  for (const Array& input : inputs) Require(input.is_float(), "a program takes only floats");
  const auto num_inputs = static_cast<int64_t>(inputs.size());

  size_t at = 0;
  const auto next = [&](int64_t low, int64_t end) {
    Require(at < call.settings.size(), "the program is cut short");
    const int64_t value = call.settings[at++];
    Require(value >= low && value < end, "the program holds a number out of range");
    return value;
  };
  num_tables = next(0, num_inputs);
  num_registers_ = next(num_inputs, num_inputs + static_cast<int64_t>(call.settings.size()));
  instructions_.resize(next(0, static_cast<int64_t>(call.settings.size())));
  for (Instruction& step : instructions_) {
    step.op = static_cast<Op>(next(0, static_cast<int64_t>(Op::kEnd)));
    step.result = next(num_inputs, num_registers_);
    for (int k = 0; k < 3; ++k) {
      step.sources[k] = next(0, num_registers_);
      step.masks[k] = is_scalar(step.sources[k]) ? 0 : -1;
      Require(step.sources[k] != step.result, "an instruction overwrites its source");
    }
    Require(step.op != Op::kRowSum || step.masks[0] != 0, "a scalar has no row to sum");
  }
  for (size_t result = skipped; result < call.results.size(); ++result) {
    const int64_t table = next(-1, num_tables), source = next(0, num_registers_);
    Require(!is_scalar(source), "a scalar must be copied before it is stored");
    const Array& array =
        table < 0 ? call.results[result] : call.InPlace(skipped + 1 + table, result);
    outputs.push_back({table, source, array});
  }
  Require(at == call.settings.size(), "the program is too long");
}

bool Program::sums_rows() const {
  return std::any_of(instructions_.begin(), instructions_.end(),
                     [](const Instruction& step) { return step.op == Op::kRowSum; });
}

void Program::LoadScalars(float* scratch) const {
  for (int64_t i = 0; i < static_cast<int64_t>(inputs.size()); ++i) {
    if (!is_scalar(i)) continue;
    float value;
    Load(Portable{}, &value, inputs[i].type, inputs[i].data, 1);
    std::fill_n(Register(scratch, i), kLanes, value);
  }
}

}  // namespace jaxops
