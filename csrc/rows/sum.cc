// (terms...) -> their sum from left to right, in float32 until it is stored

#include "common/floats.h"
#include "common/pages.h"
#include "common/parallel.h"

namespace jaxops {

namespace {

constexpr int64_t kBlock = 16384;
// One stream at a time would leave the memory idle, and many overwhelm the prefetcher.
constexpr size_t kStreams = 4;

JAXOPS_INLINE void AddStreams(float* __restrict sum, const Array* terms, int64_t begin,
                              int64_t count) {
  const float* streams[kStreams];
  for (size_t k = 0; k < kStreams; ++k) {
    streams[k] = reinterpret_cast<const float*>(terms[k].item(begin));
  }
  for (int64_t i = 0; i < count; ++i) {
    for (const float* stream : streams) sum[i] += stream[i];
  }
}

}  // namespace

void Sum(const Call& call) {
  Require(!call.args.empty(), "there are no terms");
  call.Expect(call.args.size(), 1, 0);
  const std::vector<Array>& terms = call.args;
  const Array& total = call.results[0].floats(terms[0].rows, terms[0].width);
  for (const Array& term : terms) term.floats(total.rows, total.width);
  const auto is_float32 = [](const Array& term) { return term.type == Type::kFloat32; };
  const bool has_streams = std::all_of(terms.begin(), terms.end(), is_float32);

  PreferHugePages(total);
  const Plan plan(call, total.size(), kBlock);
  Scratch scratch(plan.num_workers, std::min(kBlock, total.size()));
  ParallelFor(call, plan, [&](auto isa, int64_t worker, int64_t begin, int64_t end) JAXOPS_INLINE {
    float* sum = scratch[worker];
    const int64_t count = end - begin;
    Load(isa, sum, terms[0].type, terms[0].item(begin), count);
    size_t k = 1;
    for (; has_streams && k + kStreams <= terms.size(); k += kStreams) {
      AddStreams(sum, &terms[k], begin, count);
    }
    for (; k < terms.size(); ++k) LoadAndAdd(isa, sum, terms[k].type, terms[k].item(begin), count);
    Store(isa, total.type, total.item(begin), sum, count);
  });
}

}  // namespace jaxops
