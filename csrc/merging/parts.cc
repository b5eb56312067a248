#include "merging/parts.h"

#include "common/counting_sort.h"
#include "common/parallel.h"

namespace jaxops {

namespace {

int Log2(int64_t x) { return x > 1 ? 1 + Log2(x / 2) : 0; }

}  // namespace

Parts::Parts(const Call& call, const Batch& batch, int64_t num_rows)
    : batch_(batch),
      size_(std::clamp<int64_t>(batch.count / (batch.values.width < 16 ? 4096 : 512), 2, kMaxSize)),
      num_chunks_((batch.count + kLength - 1) / kLength),
      chunks_(num_chunks_) {
  // Neighbours go to one part, or threads would fight over cache lines, and each walk every page.
  const int shift = std::max(Log2(1024 / batch.values.width), 4);
  const auto end = static_cast<uint32_t>(std::min<int64_t>(num_rows, kPad));
  const auto size = static_cast<uint32_t>(size_);

  ParallelFor(call, Plan(call, batch.count, kLength),
              [=, &chunks = chunks_](auto, int64_t, int64_t first, int64_t last) JAXOPS_INLINE {
                const Batch from = batch;
                Chunk& chunk = chunks[first / kLength];
                uint16_t parts[kLength];
                for (int64_t i = first; i < last; ++i) {
                  const auto id = static_cast<uint32_t>(from.ids[i]);
                  const uint32_t hash = (id >> shift) * 0x9E3779B1u >> 16;
                  parts[i - first] = static_cast<uint16_t>(id < end ? hash * size >> 16 : size);
                }
                int32_t starts[kMaxSize + 3];
                const auto move = [&](int64_t k, int32_t at) JAXOPS_INLINE {
                  const int64_t i = first + k;
                  chunk.ids[at] = from.ids[i];
                  chunk.bags[at] = from.bags ? from.bags[i] : static_cast<int32_t>(i);
                  if (from.weights) chunk.weights[at] = from.weights[i];
                };
                CountingSort(
                    last - first, size + 1, starts, [&](int64_t k) { return parts[k]; }, move);
                std::copy_n(starts, size + 1, chunk.starts);
              });
}

Batch Parts::Get(int64_t part, Buffers& to) const {
  to.ids.clear();
  to.bags.clear();
  to.weights.clear();
  for (int64_t i = 0; i < num_chunks_; ++i) {
    const Chunk& chunk = chunks_[i];
    const auto append = [&](auto& vector, const auto* from) {
      vector.insert(vector.end(), from + chunk.starts[part], from + chunk.starts[part + 1]);
    };
    append(to.ids, chunk.ids);
    append(to.bags, chunk.bags);
    if (batch_.weights) append(to.weights, chunk.weights);
  }
  return {static_cast<int64_t>(to.ids.size()), to.ids.data(), to.bags.data(),
          batch_.weights ? to.weights.data() : nullptr, batch_.values};
}

}  // namespace jaxops
