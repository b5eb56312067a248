// A batch's distinct ids and their sums, shared out among threads.
//
// Only one thread can put the ids in order of first appearance. Where the caller does not need that
// order, a large batch is dealt into parts, and each thread merges those that it takes.

#pragma once

#include "merging/groups.h"
#include "merging/parts.h"

namespace jaxops {

class Merged {
 public:
  Merged(const Call& call, const Batch& batch, int64_t num_rows, bool is_merged, bool needs_order)
      : num_rows_(num_rows),
        whole_(is_merged || needs_order || batch.count < kMinIdsForParts
                   ? std::optional(Groups::Of(batch, num_rows, is_merged))
                   : std::nullopt),
        parts_(whole_ ? std::nullopt : std::optional<Parts>(std::in_place, call, batch, num_rows)),
        plan_(whole_ ? Plan(call, whole_->size, RowsPerTask(batch.values.width))
                     : Plan::OfLarge(parts_->size(), call.num_threads)),
        index_(whole_ ? 0 : batch.count, num_rows) {}

  int64_t num_workers() const { return plan_.num_workers; }

  // With `needs_order`, the distinct ids in order, and then kPad.
  const std::vector<int32_t>& ids() const { return whole_->ids; }

  // Calls `body(isa, worker, groups, begin, end)` on ranges of groups that hold each id once.
  template <class Body>
  void ForEachRange(const Call& call, const Body& body) {
    std::vector<Parts::Buffers> buffers(plan_.num_workers);
    ParallelFor(
        call, plan_, [&](auto isa, int64_t worker, int64_t begin, int64_t end) JAXOPS_INLINE {
          std::optional<Groups> part;
          if (parts_) part.emplace(parts_->Get(begin, buffers[worker]), num_rows_, index_);
          body(isa, worker, part ? *part : *whole_, part ? 0 : begin, part ? part->size : end);
        });
  }

 private:
  int64_t num_rows_;
  std::optional<Groups> whole_;
  std::optional<Parts> parts_;
  Plan plan_;
  DenseIndex index_;
};

}  // namespace jaxops
