// (table, ids, bags, weights; num_bags, width) -> for each bag, the weighted sum of its rows

#include "merging/groups.h"
#include "rows/lookups.h"

namespace jaxops {

namespace {

// Bag b is made of the ids at `position(at)`, for `at` from `start(b)` up to `start(b + 1)`.
template <class Start, class Position>
void SumBags(const Call& call, const Lookups& lookups, Start start, Position position) {
  const float* weights = OptionalFloats(call.args[3].Flat(), lookups.count);
  auto* sums = reinterpret_cast<float*>(call.results[0].data);
  const int64_t width = lookups.table.width, last = start(lookups.num_bags);
  const Plan plan(call, lookups.num_bags, 1 + 4 * RowsPerTask(width) / (1 + lookups.length));
  ParallelFor(call, plan, [&](auto isa, int64_t, int64_t begin, int64_t end) JAXOPS_INLINE {
    const Lookups own = lookups;
    if (IsNarrowFloat32(own.table)) {
      return WithConstant<kMaxNarrowBytes / 4>(width, [=](auto size) JAXOPS_INLINE {
        const auto* table = reinterpret_cast<const float*>(own.table.data);
        for (int64_t bag = begin; bag < end; ++bag) {
          float sum[size] = {};
          for (int64_t at = start(bag), stop = start(bag + 1); at < stop; ++at) {
            const int64_t i = position(at), id = own.ids[i];
            if (id < 0 || id >= own.table.rows) continue;
            AddMultiple<size>(sum, weights ? weights[i] : 1, table + id * size);
          }
          std::memcpy(sums + bag * size, sum, sizeof(sum));
        }
      });
    }
    const auto term_at = [=](int64_t at, bool is_first_visit) {
      if (is_first_visit && at + 2 * kAhead < last) own.Prefetch(position(at + 2 * kAhead));
      return Term{own.row(position(at)), weights ? weights[position(at)] : 1};
    };
    for (int64_t bag = begin; bag < end; ++bag) {
      WeightedSum(isa, sums + bag * width, own.table, start(bag), start(bag + 1), term_at);
    }
  });
}

// Unlike std::is_sorted, this has no early exit, and so uses vectors.
bool Ascends(const int32_t* values, int64_t count) {
  int falls = 0;
  for (int64_t i = 1; i < count; ++i) falls |= values[i] < values[i - 1];
  return !falls;
}

// Writes where each bag starts among ascending bags, and then where the last one ends.
void FindStarts(const Call& call, const Lookups& lookups, int32_t* starts) {
  const int32_t *const first = lookups.bags, *const last = first + lookups.count;
  const Plan plan(call, lookups.num_bags + 1, 1 + 8192 / (1 + lookups.length));
  ParallelFor(call, plan, [=](auto, int64_t, int64_t begin, int64_t end) {
    const int32_t* at = std::lower_bound(first, last, begin);
    for (int64_t bag = begin; bag < end; ++bag) {
      at = std::find_if(at, last, [=](int32_t x) { return x >= bag; });
      starts[bag] = static_cast<int32_t>(at - first);
    }
  });
}

}  // namespace

void Pool(const Call& call) {
  call.Expect(4, 1, 2);
  const Lookups lookups(call, call.results[0]);
  const auto in_place = [](int64_t at) { return at; };
  if (!lookups.bags) {
    const auto start = [length = lookups.length](int64_t bag) { return bag * length; };
    return SumBags(call, lookups, start, in_place);
  }
  if (Ascends(lookups.bags, lookups.count)) {
    std::vector<int32_t> starts(lookups.num_bags + 1);
    FindStarts(call, lookups, starts.data());
    const auto start = [data = starts.data()](int64_t bag) -> int64_t { return data[bag]; };
    return SumBags(call, lookups, start, in_place);
  }
  const Members members(lookups.bags, lookups.count, lookups.num_bags);
  SumBags(
      call, lookups, [&](int64_t bag) { return members.start(bag); },
      [&](int64_t at) { return members.position(at); });
}

}  // namespace jaxops
