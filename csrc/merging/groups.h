// The distinct ids of a batch, and the positions at which each stands.
//
// One thread handles all the positions of an id, in ascending order. So no two threads write one
// row, and a sum does not depend on the number of threads.

#pragma once

#include <optional>

#include "common/narrow.h"
#include "common/parallel.h"
#include "common/workspace.h"
#include "merging/batch.h"

namespace jaxops {

// If a table has few rows for its batch, each row's position among the distinct ids is kept in an
// array, which is quicker than a hash table. The parts of one batch can share it.
class DenseIndex {
 public:
  DenseIndex(int64_t count, int64_t num_rows) {
    if (count > 0 && num_rows <= 4 * count)
      std::fill_n(&numbers_.emplace(num_rows + 1)[0], num_rows, -1);
  }

  int32_t* data() { return numbers_ ? &(*numbers_)[0] : nullptr; }

 private:
  std::optional<Workspace<int32_t>> numbers_;
};

// Writes the distinct ids below `num_rows` in order of first appearance, and each id's position
// among them, both with kPad where there is none. Returns their number.
int32_t FindDistinct(const int32_t* ids, int64_t count, int64_t num_rows, DenseIndex& index,
                     int32_t* distinct, int32_t* target);

// Ids that are merged already are distinct, and end at the first that names no row.
inline int32_t CountDistinct(const int32_t* ids, int64_t count, int64_t num_rows) {
  const auto is_row = [=](int32_t id) { return id >= 0 && id < std::min<int64_t>(num_rows, kPad); };
  return static_cast<int32_t>(std::find_if_not(ids, ids + count, is_row) - ids);
}

// For each of `size` groups, the positions whose target is that group.
class Members {
 public:
  Members(const int32_t* target, int64_t count, int64_t size);

  // A group's positions are `position(at)`, for `at` from its start up to that of the next.
  int64_t start(int64_t group) const { return starts_[group]; }
  int64_t position(int64_t at) const { return positions_[at]; }

  template <class Isa>
  JAXOPS_INLINE void Sum(Isa isa, float* sum, const Batch& batch, int64_t group) const {
    WeightedSum(isa, sum, batch.values, start(group), start(group + 1),
                [&](int64_t at, bool is_first_visit) {
                  if (is_first_visit) batch.Prefetch(position(at + kAhead));
                  return batch.term(position(at));
                });
  }

 private:
  std::vector<int32_t> starts_;
  std::vector<int32_t> positions_;  // Ends with kAhead zeros, to prefetch.
};

// Adds each of the batch's narrow float32 rows to the row of `sums` that `target` names, if any.
// Each sum has the order, and so the bits, of Members::Sum.
void AddNarrowTerms(float* sums, int64_t size, const Batch& batch, const int32_t* target);

// The distinct ids of a batch, and the sum of each one's rows.
class Groups {
 public:
  // For a batch that is merged already.
  Groups(const Batch& batch, int64_t num_rows);
  Groups(const Batch& batch, int64_t num_rows, DenseIndex& index);

  static Groups Of(const Batch& batch, int64_t num_rows, bool is_merged) {
    if (is_merged) return {batch, num_rows};
    DenseIndex index(batch.count, num_rows);
    return {batch, num_rows, index};
  }

  // Writes the sums of the groups in [begin, end), end to end.
  template <class Isa>
  JAXOPS_INLINE void Sum(Isa isa, float* to, int64_t begin, int64_t end) const {
    const int64_t width = batch_.values.width;
    if (!members_) return Copy(to, sums_.data() + begin * width, 4 * (end - begin) * width);
    for (int64_t i = begin; i < end; ++i) members_->Sum(isa, to + (i - begin) * width, batch_, i);
  }

  std::vector<int32_t> ids;
  int64_t size = 0;

 private:
  void Collect(const std::vector<int32_t>& target);

  Batch batch_;
  // Narrow rows are summed at once, which takes less time than listing the members would.
  std::optional<Members> members_;
  std::vector<float> sums_;
};

// Calls `body(i)` for each i in [begin, end), having prefetched row `row_of(i)` of the table.
template <class RowOf, class Body>
JAXOPS_INLINE void ForEachRow(const Array& table, int64_t begin, int64_t end, RowOf row_of,
                              Body body) {
  for (int64_t i = begin; i < end; ++i) table.PrefetchPage(row_of(i));
  for (int64_t i = begin; i < std::min(begin + kAhead, end); ++i) table.PrefetchRow(row_of(i));
  for (int64_t i = begin; i < end; ++i) {
    if (i + kAhead < end) table.PrefetchRow(row_of(i + kAhead));
    body(i);
  }
}

}  // namespace jaxops
