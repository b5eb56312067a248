// The rows of a gradient, each of which may be a multiple of a row that a bag of ids shares.

#pragma once

#include "common/call.h"
#include "merging/weighted_sum.h"

namespace jaxops {

// An optional argument is left out by giving an array of width 0.
inline const int32_t* OptionalInts(const Array& array, int64_t count) {
  return array.width == 0 ? nullptr : array.ints(count);
}

inline const float* OptionalFloats(const Array& array, int64_t count) {
  if (array.width == 0) return nullptr;
  Require(array.type == Type::kFloat32 && array.has_shape(count, 1), "expected a weight an id");
  return reinterpret_cast<const float*>(array.data);
}

// A batch comes as four consecutive arguments: the ids, the bags, the weights and the values.
struct Batch {
  static constexpr size_t kNumArgs = 4;

  Batch(const Call& call, size_t first)
      : count(call.args.at(first).rows),
        ids(call.args[first].ints(count)),
        bags(OptionalInts(call.args.at(first + 1), count)),
        weights(OptionalFloats(call.args.at(first + 2), count)),
        values(call.args.at(first + 3)) {
    values.floats(bags ? values.rows : count, values.width);
  }

  Batch(int64_t length, const int32_t* own_ids, const int32_t* own_bags, const float* own_weights,
        const Array& rows)
      : count(length), ids(own_ids), bags(own_bags), weights(own_weights), values(rows) {}

  // The gradient of the id at position `i`, which is zero if it has no bag.
  Term term(int64_t i) const {
    const int64_t row = bags ? bags[i] : i;
    return {row >= 0 && row < values.rows ? values.row(row) : nullptr, weights ? weights[i] : 1};
  }

  void Prefetch(int64_t i) const {
    if (const char* row = term(i).row)
      jaxops::Prefetch(row, std::min<int64_t>(values.row_bytes(), 1024));
  }

  int64_t count;
  const int32_t* ids;
  const int32_t* bags;
  const float* weights;
  Array values;
};

}  // namespace jaxops
