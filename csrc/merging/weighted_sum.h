// Summing multiples of rows, in order, with the running sum in the CPU's registers.

#pragma once

#include "common/floats.h"

namespace jaxops {

struct Term {
  const char* row;  // Null adds nothing.
  float weight;
};

template <class Vector, int kVectors, class Isa, class TermAt>
JAXOPS_INLINE void SumColumns(Isa isa, float* sum, const Array& like, int64_t column, int64_t begin,
                              int64_t end, TermAt term_at) {
  constexpr int kBytes = sizeof(Vector), kLanes = kBytes / 4;
  const Type type = like.type;
  const int64_t offset = column * like.item_bytes();
  Vector held[kVectors] = {};
  for (int64_t i = begin; i < end; ++i) {
    const Term term = term_at(i, column == 0);
    if (!term.row) continue;
#pragma GCC unroll 16
    for (int k = 0; k < kVectors; ++k) {
      Vector x;
      if (type == Type::kFloat32) {
        std::memcpy(&x, term.row + offset + k * kBytes, kBytes);
      } else {
        WidenLanes(isa, x, type, term.row + offset + 2 * k * kLanes);
      }
      held[k] += term.weight * x;
    }
  }
#pragma GCC unroll 16
  for (int k = 0; k < kVectors; ++k) std::memcpy(sum + column + k * kLanes, &held[k], kBytes);
}

// Sets `sum` to that of `term_at(i, is_first_visit)` over [begin, end), for rows like those of
// `like`. Each term is visited once for each stretch of columns.
template <class Isa, class TermAt>
JAXOPS_INLINE void WeightedSum(Isa isa, float* sum, const Array& like, int64_t begin, int64_t end,
                               TermAt term_at) {
  using Vector = typename Isa::Lanes;
  constexpr int64_t kLanes = sizeof(Vector) / 4;
  int64_t column = 0;
  constexpr int kMost = std::min<int>(8, 64 / kLanes);
  for (; column + kMost * kLanes <= like.width; column += kMost * kLanes) {
    SumColumns<Vector, kMost>(isa, sum, like, column, begin, end, term_at);
  }
  for (; column + 2 * kLanes <= like.width; column += 2 * kLanes) {
    SumColumns<Vector, 2>(isa, sum, like, column, begin, end, term_at);
  }
  for (; column + kLanes <= like.width; column += kLanes) {
    SumColumns<Vector, 1>(isa, sum, like, column, begin, end, term_at);
  }
  for (; column + 4 <= like.width; column += 4) {
    SumColumns<Portable::Lanes, 1>(isa, sum, like, column, begin, end, term_at);
  }
  for (; column < like.width; ++column) {
    SumColumns<float, 1>(isa, sum, like, column, begin, end, term_at);
  }
}

}  // namespace jaxops
