#include "engine/program.h"

namespace jaxops {

Program::Program(const Call& call, Skipped skipped) {
  Require(call.args.size() > skipped.args && call.results.size() >= skipped.results,
          "too few arrays");
  inputs.assign(call.args.begin() + skipped.args, call.args.end());
  for (const Array& input : inputs) {
    Require(input.type <= Type::kInt32, "a program takes only floats and int32");
  }
  is_list.resize(inputs.size());

  size_t at = skipped.settings;
  const auto next = [&](int64_t low, int64_t end) {
    Require(at < call.settings.size(), "the program is cut short");
    const int64_t value = call.settings[at++];
    Require(value >= low && value < end, "the program holds a number out of range");
    return value;
  };
  const auto length = static_cast<int64_t>(call.settings.size());
  num_tables = next(0, num_inputs());
  num_registers = next(num_inputs(), num_inputs() + length);
  instructions.resize(next(0, length));
  const auto is_temporary = [&](int64_t index) { return index >= num_inputs(); };

  for (Instruction& step : instructions) {
    const int64_t number = next(0, 2 * kPerRow);
    step.op = static_cast<Op>(number % kPerRow);
    step.is_per_row = number >= kPerRow;
    Require(step.op < Op::kEnd, "the program holds a number out of range");
    step.result = next(kNoRegister, num_registers);
    for (int k = 0; k < 3; ++k) step.sources[k] = next(k == 0 ? kNoRegister : 0, num_registers);
    Require(step.result == kNoRegister || is_temporary(step.result),
            "a program cannot set an input");
    if (step.stands_alone()) {
      const bool has_source =
          step.op == Op::kRowSum ? is_temporary(step.sources[0]) : step.sources[0] != kNoRegister;
      Require(is_temporary(step.result) && has_source, "this instruction needs registers");
    }
    if (step.op == Op::kLookUp) {
      const int64_t list = step.sources[1];
      Require(list > num_tables && list < num_inputs() && inputs[list].size() > 0 &&
                  inputs[list].type == Type::kFloat32,
              "a list must be a float32 operand");
      is_list[list] = true;
    }
    if (step.op == Op::kRoundAtRandom) {
      const auto [update, table, key] = step.sources;
      const auto is_integer = [&](int64_t i) {
        return i < num_inputs() && is_scalar(i) && inputs[i].type == Type::kInt32;
      };
      Require(is_temporary(update) && update != step.result && is_table(table) &&
                  inputs[table].item_bytes() == 2 && inputs[table].width <= kPad &&
                  is_integer(key) && is_integer(key + 1) && is_integer(key + 2),
              "rounding needs an update, a 16-bit table, a key and an origin");
    }
    needs_rows |= step.op >= Op::kRowSum || step.is_per_row;
  }
  for (size_t result = skipped.results; result < call.results.size(); ++result) {
    const int64_t table = next(kTotal, num_tables), source = next(num_inputs(), num_registers);
    Require(table >= 0 || result + 1 == call.results.size(),
            "only the last output may lack a table");
    needs_rows |= table == kTotal;
    const Array& array =
        table < 0 ? call.results[result] : call.InPlace(skipped.args + 1 + table, result);
    outputs.push_back({table, source, array});
  }
  Require(at == call.settings.size(), "the program is too long");
}

}  // namespace jaxops
