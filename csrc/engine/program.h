// A vector program: an optimizer's row-wise arithmetic, as a list of instructions.
// jaxops/backends/cpu/encode.py writes the programs, and machine.h runs them.

#pragma once

#include "common/call.h"

namespace jaxops {

// The numbers are those of encode.py. Truth values are 0 and 1.
enum class Op : int64_t {
  kCopy = 0,
  kAdd = 1,
  kSub = 2,
  kMul = 3,
  kDiv = 4,
  kMax = 5,
  kMin = 6,
  kNeg = 7,
  kAbs = 8,
  kSign = 9,
  kSqrt = 10,
  kRsqrt = 11,
  kEq = 12,
  kNe = 13,
  kLt = 14,
  kLe = 15,
  kNot = 16,
  kIsFinite = 17,
  kSelect = 18,
  kRoundBfloat16 = 19,
  kRoundFloat16 = 20,
  kRowSum = 21,
  kBroadcast = 22,
  kLookUp = 23,
  // In these, the last source has one value a row. Rows must have a multiple of kRowUnit values, so
  // that no vector spans two.
  kAddByRow = 24,
  kMulByRow = 25,
  kMulThenAddByRow = 26,
  // Its sources are an update, the 16-bit table that it is for, and a key. The two inputs after the
  // key are the row and the column at which the table begins, if it is a shard of a larger one.
  kRoundAtRandom = 27,
  kEnd,
};

// An instruction's first source may be the result of the one before, which then need not be stored.
constexpr int64_t kNoRegister = -1;

// Added to the number of an operation whose registers hold one value for each row.
constexpr int64_t kPerRow = 32;
constexpr int64_t kRowUnit = 16;

struct Instruction {
  // Such an instruction runs by itself on a whole block, and not a chunk at a time.
  bool stands_alone() const {
    return (op >= Op::kRowSum && op <= Op::kLookUp) || op == Op::kRoundAtRandom;
  }

  Op op;
  bool is_per_row;
  int64_t result;
  int64_t sources[3];
};

// These stand in for the number of a table, in an output that goes to none.
constexpr int64_t kUpdate = -1, kTotal = -2;

struct Output {
  int64_t table;
  int64_t source;
  Array array;
};

// Arguments, which are also the first registers: the gradient, the tables, then the operands.
// Results: the tables that change, then perhaps an update or a total.
// Settings: the numbers of tables, registers and instructions, the instructions, then the outputs.
struct Program {
  // How many arguments, results and settings the kernel has of its own, before the program's.
  struct Skipped {
    size_t args, results, settings;
  };
  Program(const Call& call, Skipped skipped);

  int64_t num_inputs() const { return static_cast<int64_t>(inputs.size()); }
  bool is_table(int64_t index) const { return index >= 1 && index <= num_tables; }
  bool ends_with(int64_t output) const {
    return !outputs.empty() && outputs.back().table == output;
  }
  bool is_scalar(int64_t index) const {
    return index > num_tables && index < num_inputs() && inputs[index].size() == 1;
  }

  std::vector<Array> inputs;
  std::vector<bool> is_list;  // For each input, whether it is an operand to look values up in.
  int64_t num_tables;
  int64_t num_registers;
  std::vector<Instruction> instructions;
  std::vector<Output> outputs;
  bool needs_rows = false;
};

}  // namespace jaxops
