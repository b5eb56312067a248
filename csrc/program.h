// Running a vector program: an optimizer's row-wise arithmetic, as a list of instructions.
//
// A register holds a block of float32 values, small enough that all registers stay in the first
// cache. An instruction is one loop over a block. jaxops/kernels/program.py writes the programs.

#pragma once

#include <cmath>

#include "call.h"
#include "floats.h"

namespace jaxops {

// The numbers are those of `Op` in program.py. Truth values are 0 and 1.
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
  kEnd,
};

// Values in a block, unless one row has more.
constexpr int64_t kBlockValues = 512;

// Arguments, which are also the first registers: the gradient, the tables, then the operands.
// Results: the tables that change, then perhaps an update.
// Settings: the numbers of tables, registers and instructions; five numbers for each instruction;
// then a table (-1 for the update) and a register for each result.
class Program {
 public:
  struct Output {
    int64_t table;
    int64_t source;
    Array array;
  };

  // The kernel's own arguments and results come first, and are skipped.
  Program(const Call& call, size_t skipped, int64_t block_values);

  std::vector<Array> inputs;
  int64_t num_tables;
  std::vector<Output> outputs;

  int64_t num_instructions() const { return static_cast<int64_t>(instructions_.size()); }
  bool sums_rows() const;
  int64_t scratch_size() const { return num_registers_ * stride_; }
  float* Register(float* scratch, int64_t index) const { return scratch + index * stride_; }

  // A scalar operand is loaded once for each worker, and is never loaded with a block.
  bool is_scalar(int64_t index) const {
    return index > num_tables && index < static_cast<int64_t>(inputs.size()) &&
           inputs[index].size() == 1;
  }
  void LoadScalars(float* scratch) const;

  // Runs on `rows` rows of `width`. `meanwhile(i)` comes before instruction i, for prefetching.
  template <class Isa, class Meanwhile>
  void Run(Isa isa, float* scratch, int64_t rows, int64_t width, Meanwhile meanwhile) const {
    for (int64_t i = 0; i < num_instructions(); ++i) {
      meanwhile(i);
      Execute(isa, instructions_[i], scratch, rows, width);
    }
  }

 private:
  // Loops go this many values at a time. Registers are rounded up to it.
  static constexpr int64_t kLanes = 32;

  struct Instruction {
    Op op;
    int64_t result;
    int64_t sources[3];
    int64_t masks[3];  // 0 for a scalar, so that every turn of a loop reads its first lanes.
  };

  template <class F>
  static void Lanes(float* __restrict out, const float* __restrict a, const float* __restrict b,
                    const float* __restrict c, F f) {
    for (int64_t j = 0; j < kLanes; ++j) out[j] = f(a[j], b[j], c[j]);
  }

  template <class Isa>
  void Execute(Isa isa, const Instruction& step, float* scratch, int64_t rows,
               int64_t width) const {
    float* out = Register(scratch, step.result);
    const float *x = Register(scratch, step.sources[0]), *y = Register(scratch, step.sources[1]),
                *z = Register(scratch, step.sources[2]);
    const int64_t count = rows * width, mx = step.masks[0], my = step.masks[1], mz = step.masks[2];
    const auto map = [&](auto f) {
      for (int64_t i = 0; i < count; i += kLanes) {
        Lanes(out + i, x + (i & mx), y + (i & my), z + (i & mz), f);
      }
    };
#define JAXOPS_MAP(expression)                                                             \
  return map([]([[maybe_unused]] float a, [[maybe_unused]] float b, [[maybe_unused]] float c) \
                 -> float { return expression; })
    switch (step.op) {
      case Op::kCopy: JAXOPS_MAP(a);
      case Op::kAdd: JAXOPS_MAP(a + b);
      case Op::kSub: JAXOPS_MAP(a - b);
      case Op::kMul: JAXOPS_MAP(a * b);
      case Op::kDiv: JAXOPS_MAP(a / b);
      case Op::kMax: JAXOPS_MAP((a > b) | (a != a) ? a : b);
      case Op::kMin: JAXOPS_MAP((a < b) | (a != a) ? a : b);
      case Op::kNeg: JAXOPS_MAP(-a);
      case Op::kAbs: JAXOPS_MAP(std::fabs(a));
      case Op::kSign: JAXOPS_MAP(a > 0 ? 1.0f : a < 0 ? -1.0f : a);
      case Op::kSqrt: JAXOPS_MAP(std::sqrt(a));
      case Op::kRsqrt: JAXOPS_MAP(1 / std::sqrt(a));
      case Op::kEq: JAXOPS_MAP(a == b ? 1.0f : 0.0f);
      case Op::kNe: JAXOPS_MAP(a != b ? 1.0f : 0.0f);
      case Op::kLt: JAXOPS_MAP(a < b ? 1.0f : 0.0f);
      case Op::kLe: JAXOPS_MAP(a <= b ? 1.0f : 0.0f);
      case Op::kNot: JAXOPS_MAP(1 - a);
      case Op::kIsFinite: JAXOPS_MAP(std::fabs(a) < INFINITY ? 1.0f : 0.0f);
      case Op::kSelect: JAXOPS_MAP(a == 0 ? b : c);
      case Op::kRoundBfloat16: JAXOPS_MAP(FromBfloat16(ToBfloat16(a)));
      case Op::kRoundFloat16:
        for (int64_t i = 0; i < count; i += kLanes) {
          alignas(32) uint16_t halves[kLanes];
          Store(isa, Type::kFloat16, reinterpret_cast<char*>(halves), x + (i & mx), kLanes);
          Load(isa, out + i, Type::kFloat16, reinterpret_cast<char*>(halves), kLanes);
        }
        return;
      case Op::kRowSum:
        for (int64_t i = 0; i < count; i += width) std::fill_n(out + i, width, Total(x + i, width));
        return;
      case Op::kEnd: return;
    }
#undef JAXOPS_MAP
  }

  static float Total(const float* row, int64_t width) {
    float lanes[8] = {};
    int64_t i = 0;
    for (; i + 8 <= width; i += 8) {
      for (int j = 0; j < 8; ++j) lanes[j] += row[i + j];
    }
    float total = 0;
    for (const float lane : lanes) total += lane;
    for (; i < width; ++i) total += row[i];
    return total;
  }

  std::vector<Instruction> instructions_;
  int64_t num_registers_;
  int64_t stride_;
};

}  // namespace jaxops
