// The distinct ids of a batch, and the positions at which each stands.
//
// One thread handles all the positions of an id, in ascending order. So no two threads write one
// row, and a sum does not depend on the number of threads.

#pragma once

#include "call.h"
#include "floats.h"
#include "parallel.h"

namespace jaxops {

// Writes the distinct ids below `num_rows` in order of first appearance, and each id's position
// among them, both with kPad where there is none. Returns their number.
int32_t FindDistinct(const int32_t* ids, int64_t count, int64_t num_rows, int32_t* distinct,
                     int32_t* target);

// For each of `size` groups, the positions whose target is that group.
class Members {
 public:
  Members(const int32_t* target, int64_t count, int64_t size);

  bool is_empty(int64_t group) const { return starts_[group] == starts_[group + 1]; }
  int32_t last(int64_t group) const { return positions_[starts_[group + 1] - 1]; }

  // Adds the group's rows of `values` to `sum`.
  template <class Isa>
  void AddTo(Isa isa, float* sum, const Array& values, int64_t group) const {
    for (int64_t at = starts_[group]; at < starts_[group + 1]; ++at) {
      values.PrefetchRow(positions_[at + kAhead]);
      LoadAndAdd(isa, sum, values.type, values.row(positions_[at]), values.width);
    }
  }

  template <class Isa>
  void Sum(Isa isa, float* sum, const Array& values, int64_t group) const {
    std::fill_n(sum, values.width, 0.0f);
    AddTo(isa, sum, values, group);
  }

 private:
  std::vector<int32_t> starts_;
  std::vector<int32_t> positions_;  // Ends with kAhead zeros, to prefetch.
};

struct Groups {
  Groups(const Array& batch, int64_t num_rows)
      : ids(batch.rows),
        target(batch.rows),
        size(FindDistinct(batch.ints(batch.rows), batch.rows, num_rows, ids.data(), target.data())),
        members(target.data(), batch.rows, size) {}

  std::vector<int32_t> ids;
  std::vector<int32_t> target;
  int64_t size;
  Members members;
};

// Calls `body(i)` for each i in [begin, end), having prefetched row `row_of(i)` of the table.
template <class RowOf, class Body>
void ForEachRow(const Array& table, int64_t begin, int64_t end, RowOf row_of, Body body) {
  for (int64_t i = begin; i < end; ++i) table.PrefetchPage(row_of(i));
  for (int64_t i = begin; i < std::min(begin + kAhead, end); ++i) table.PrefetchRow(row_of(i));
  for (int64_t i = begin; i < end; ++i) {
    if (i + kAhead < end) table.PrefetchRow(row_of(i + kAhead));
    body(i);
  }
}

}  // namespace jaxops
