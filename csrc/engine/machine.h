// Running a vector program on a block of values, in float32.
//
// The whole program runs on one chunk of the block before the next. A chunk fills half of the CPU's
// vector registers, where each result stays for the next instruction, and is short enough for the
// CPU to overlap its arithmetic with the memory traffic of later ones.

#pragma once

#include <cmath>

#include "common/floats.h"
#include "common/parallel.h"
#include "engine/program.h"
#include "rows/round.h"

namespace jaxops {

constexpr int64_t kChunk = 64;
// Values in a block, unless one row has more.
constexpr int64_t kBlockValues = 512;

// One worker's registers.
class Machine {
 public:
  Machine(const Program& program, int64_t block_values)
      : program_(program),
        num_chunks_((block_values + kChunk - 1) / kChunk),
        stride_((num_chunks_ | 1) * kChunk),
        storage_(1, program.num_registers * stride_),
        addresses_(program.num_registers * num_chunks_),
        rows_(num_chunks_ * kChunk / kRowUnit) {
    for (size_t i = 0; i < rows_.size(); ++i)
      rows_[i] = i * kRowUnit / std::max<int64_t>(program.inputs[0].width, 1);
    for (int64_t index = 0; index < program.num_registers; ++index) {
      const bool is_scalar = program.is_scalar(index);
      for (int64_t chunk = 0; chunk < num_chunks_; ++chunk) {
        Point(index, chunk, Register(index) + (is_scalar ? 0 : chunk * kChunk));
      }
      if (is_scalar) {
        float value;
        Load(Portable{}, &value, program.inputs[index].type, program.inputs[index].data, 1);
        std::fill_n(Register(index), stride_, value);
      }
    }
  }

  // It cannot be copied, since the copy would point into the original's storage.
  Machine(Machine&&) = default;

  float* Register(int64_t index) { return storage_[0] + index * stride_; }

  // Makes the program read a chunk of an input where it lies, which saves copying it to a register.
  void Point(int64_t index, int64_t chunk, void* values) {
    addresses_[chunk * program_.num_registers + index] = static_cast<float*>(values);
  }

  // Runs on `rows` rows of `width`, which have these `ids` unless the program needs no rows. Calls
  // `meanwhile(chunk)` once for each chunk, for prefetching.
  template <class Isa, class Meanwhile>
  JAXOPS_INLINE void Run(Isa isa, const int32_t* ids, int64_t rows, int64_t width,
                         Meanwhile meanwhile) {
    const Instruction* const start = program_.instructions.data();
    const Instruction* const end = start + program_.instructions.size();
    bool is_first_pass = true;
    for (const Instruction *first = start, *last; first != end; first = last) {
      last = first + 1;
      if (first->stands_alone()) {
        const float* from = Register(first->sources[0]);
        float* to = Register(first->result);
        if (first->op == Op::kLookUp) {
          LookUp(to, from, program_.inputs[first->sources[1]],
                 first->is_per_row ? rows : rows * width);
          continue;
        }
        if (first->op == Op::kRoundAtRandom) {
          RoundAtRandom(*first, ids, rows, width);
          continue;
        }
        for (int64_t i = 0; i < rows; ++i) {
          if (first->op == Op::kRowSum) {
            to[i] = Total(from + i * width, width);
          } else {
            std::fill_n(to + i * width, width, float{from[i]});
          }
        }
        continue;
      }
      while (last != end && !last->stands_alone() && last->is_per_row == first->is_per_row) ++last;
      const int64_t count = first->is_per_row ? rows : rows * width;
      for (int64_t chunk = 0; chunk * kChunk < count; ++chunk) {
        if (is_first_pass && !first->is_per_row) meanwhile(chunk);
        RunChunk(isa, first, last, chunk);
      }
      is_first_pass &= first->is_per_row;
    }
  }

 private:
  template <class Isa>
  JAXOPS_INLINE void RunChunk(Isa isa, const Instruction* step, const Instruction* end,
                              int64_t chunk) {
    using Lanes = typename Isa::Lanes;
    constexpr int kLanes = sizeof(Lanes) / sizeof(float);
    Lanes held[kChunk / kLanes] = {};
    float* const* addresses = &addresses_[chunk * program_.num_registers];
    const float* const registers = Register(0);
    const int64_t stride = stride_;
    int64_t rows[kChunk / kRowUnit];
    std::memcpy(rows, &rows_[chunk * kChunk / kRowUnit], sizeof(rows));

// These are macros, as `held` stays in the CPU's registers only if the compiler sees every use.
#define EACH _Pragma("GCC unroll 16") for (int k = 0; k < kChunk / kLanes; ++k)
#define COMBINE(assignment, values)                    \
  EACH {                                               \
    Lanes x;                                           \
    std::memcpy(&x, (values) + k * kLanes, sizeof(x)); \
    held[k] assignment x;                              \
  }
#define BY_ROW(assignment, index)                                \
  {                                                              \
    const float* values = registers + (index) * stride;          \
    EACH held[k] assignment values[rows[k * kLanes / kRowUnit]]; \
  }
#define SAVE(values)                                   \
  EACH {                                               \
    const Lanes x = held[k];                           \
    std::memcpy((values) + k * kLanes, &x, sizeof(x)); \
  }
#define WITH_VALUES(statement)   \
  {                              \
    alignas(64) float a[kChunk]; \
    SAVE(a);                     \
    statement;                   \
    COMBINE(=, a);               \
  }
#define MAP(expression) WITH_VALUES(for (int i = 0; i < kChunk; ++i) a[i] = (expression))

    for (; step != end; ++step) {
      if (step->sources[0] != kNoRegister) {
        float* first = addresses[step->sources[0]];
        COMBINE(=, first);
      }
      float* b = addresses[step->sources[1]];
      switch (step->op) {
        case Op::kAdd: COMBINE(+=, b); break;
        case Op::kSub: COMBINE(-=, b); break;
        case Op::kMul: COMBINE(*=, b); break;
        case Op::kDiv: COMBINE(/=, b); break;
        case Op::kAddByRow: BY_ROW(+=, step->sources[1]); break;
        case Op::kMulByRow: BY_ROW(*=, step->sources[1]); break;
        case Op::kMulThenAddByRow:
          COMBINE(*=, b);
          BY_ROW(+=, step->sources[2]);
          break;
        case Op::kNeg: EACH held[k] = -held[k]; break;
        case Op::kNot: EACH held[k] = 1 - held[k]; break;
        case Op::kMax: MAP(Max(a[i], b[i])); break;
        case Op::kMin: MAP(Min(a[i], b[i])); break;
        case Op::kAbs: MAP(std::fabs(a[i])); break;
        case Op::kSign: MAP(a[i] > 0 ? 1.0f : a[i] < 0 ? -1.0f : a[i]); break;
        case Op::kSqrt: MAP(std::sqrt(a[i])); break;
        case Op::kRsqrt: MAP(1 / std::sqrt(a[i])); break;
        case Op::kEq: MAP(a[i] == b[i] ? 1.0f : 0.0f); break;
        case Op::kNe: MAP(a[i] != b[i] ? 1.0f : 0.0f); break;
        case Op::kLt: MAP(a[i] < b[i] ? 1.0f : 0.0f); break;
        case Op::kLe: MAP(a[i] <= b[i] ? 1.0f : 0.0f); break;
        case Op::kIsFinite: MAP(std::fabs(a[i]) < INFINITY ? 1.0f : 0.0f); break;
        case Op::kSelect: WITH_VALUES(Select(a, b, addresses[step->sources[2]])); break;
        case Op::kRoundBfloat16: MAP(FromBfloat16(ToBfloat16(a[i]))); break;
        case Op::kRoundFloat16: WITH_VALUES(RoundToFloat16(isa, a)); break;
        case Op::kCopy:
        case Op::kRowSum:
        case Op::kBroadcast:
        case Op::kLookUp:
        case Op::kRoundAtRandom:
        case Op::kEnd: break;
      }
      if (step->result != kNoRegister) {
        float* result = addresses[step->result];
        SAVE(result);
      }
    }
#undef MAP
#undef WITH_VALUES
#undef SAVE
#undef BY_ROW
#undef COMBINE
#undef EACH
  }

  JAXOPS_INLINE static void LookUp(float* to, const float* keys, const Array& list, int64_t count) {
    const auto* values = reinterpret_cast<const float*>(list.data);
    const int64_t last = list.size() - 1;
    for (int64_t i = 0; i < count; ++i) {
      to[i] = values[std::clamp<int64_t>(BitCast<int32_t>(keys[i]), 0, last)];
    }
  }

  JAXOPS_INLINE void RoundAtRandom(const Instruction& step, const int32_t* ids, int64_t rows,
                                   int64_t width) {
    const auto [update, table, key] = step.sources;
    float* const to = Register(step.result);
    const auto number = [&](int64_t source) { return BitCast<uint32_t>(*Register(source)); };
    std::copy_n(Register(update), rows * width, to);
    for (int64_t i = 0; i < rows; ++i) {
      RoundRow(to + i * width, Register(table) + i * width, static_cast<int32_t>(width),
               program_.inputs[table].type, ids[i] + number(key + 1), number(key + 2), number(key));
    }
  }

  // As in XLA, a NaN wins and -0 is less than +0. Equal values differ in their sign bit at most.
  static float Max(float x, float y) {
    const uint32_t tie = BitCast<uint32_t>(x) & BitCast<uint32_t>(y);
    return x == y ? BitCast<float>(tie) : ((x > y) | (x != x)) ? x : y;
  }

  static float Min(float x, float y) {
    const uint32_t tie = BitCast<uint32_t>(x) | BitCast<uint32_t>(y);
    return x == y ? BitCast<float>(tie) : ((x < y) | (x != x)) ? x : y;
  }

  JAXOPS_INLINE static void Select(float* __restrict which, const float* if_zero,
                                   const float* otherwise) {
    for (int i = 0; i < kChunk; ++i) {
      const float x = if_zero[i], y = otherwise[i];
      which[i] = which[i] == 0 ? x : y;
    }
  }

  template <class Isa>
  JAXOPS_INLINE static void RoundToFloat16(Isa isa, float* values) {
    alignas(64) uint16_t halves[kChunk];
    Store(isa, Type::kFloat16, reinterpret_cast<char*>(halves), values, kChunk);
    Load(isa, values, Type::kFloat16, reinterpret_cast<char*>(halves), kChunk);
  }

  const Program& program_;
  int64_t num_chunks_;
  // The distance between registers is an odd number of chunks. Otherwise the same chunk of every
  // register would compete for a few cache sets.
  int64_t stride_;
  Scratch storage_;
  std::vector<float*> addresses_;  // For each chunk, where each register's values are.
  std::vector<int64_t> rows_;      // For each kRowUnit values of the block, their row.
};

inline std::vector<Machine> MakeMachines(int64_t count, const Program& program,
                                         int64_t block_values) {
  std::vector<Machine> machines;
  while (count-- > 0) machines.emplace_back(program, block_values);
  return machines;
}

}  // namespace jaxops
