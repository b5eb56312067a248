// A batch, dealt out by id into parts that have no row in common.
//
// One thread can then take a part from start to finish: it finds the distinct ids, sums their rows
// and updates them, in tables that fit its cache. A part keeps its ids in batch order, so no sum
// depends on the number of parts.

#pragma once

#include "common/workspace.h"
#include "merging/batch.h"

namespace jaxops {

// With fewer ids, the parts would be too few to share well.
constexpr int64_t kMinIdsForParts = 4096;

class Parts {
 public:
  // The arrays behind one part's batch.
  struct Buffers {
    std::vector<int32_t> ids, bags;
    std::vector<float> weights;
  };

  // Ids that name no row are left out.
  Parts(const Call& call, const Batch& batch, int64_t num_rows);

  int64_t size() const { return size_; }
  Batch Get(int64_t part, Buffers& buffers) const;

 private:
  static constexpr int64_t kLength = 8192, kMaxSize = 256;

  // A stretch of the batch, sorted by part.
  struct Chunk {
    int32_t ids[kLength], bags[kLength];
    float weights[kLength];
    int32_t starts[kMaxSize + 1];
  };

  Batch batch_;
  int64_t size_, num_chunks_;
  Workspace<Chunk> chunks_;
};

}  // namespace jaxops
