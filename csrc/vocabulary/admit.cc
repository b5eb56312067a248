// (keys, where, now, the owners' directory, [the waiting keys' directory, counts, min_count])
// -> (rows, fresh, totals, the arrays of those two). jaxops/rows/vocabulary/admit.py has the rules.
//
// All threads look the keys up, and deal those that have no row into parts, by first bucket. One
// thread then sorts and counts the keys of a part, so no result depends on the number of threads.
// Once placement.h has given out the rows, one thread again settles each part.

#include <array>
#include <optional>
#include <tuple>

#include "common/counting_sort.h"
#include "common/workspace.h"
#include "vocabulary/placement.h"

namespace jaxops {

namespace {

constexpr uint32_t kHalfLife = 1 << 15;
constexpr int64_t kLength = 2048, kMaxParts = 32, kCellsInPart = 512;

// A key that has no row, at one of its positions.
struct Miss {
  bool operator<(const Miss& other) const {
    return std::make_tuple(hash.bucket, key.value(), position) <
           std::make_tuple(other.hash.bucket, other.key.value(), other.position);
  }

  Hash hash;
  Key key;
  int32_t position;
};

// A key that has no row, with all its misses.
struct Newcomer {
  const Miss *first, *last;
  int held;       // Its way in the waiting list.
  int32_t count;  // This stops at min_count.
};

struct Part {
  std::vector<Miss> misses;
  std::vector<Newcomer> newcomers;
  std::vector<Claim> claims;  // Those of the newcomers that have earned a row, in their order.
};

// The misses in a stretch of the batch, sorted by part.
struct Chunk {
  Miss misses[kLength];
  int32_t starts[kMaxParts + 2];
};

template <class GroupOf>
void Deal(const Miss* from, int64_t size, Miss* to, int32_t* starts, int64_t num_groups,
          GroupOf group_of) {
  CountingSort(
      size, num_groups, starts, [&](int64_t i) { return group_of(from[i]); },
      [=](int64_t i, int32_t at) { to[at] = from[i]; });
}

struct Waiting {
  Directory directory;
  int32_t* counts;
  int32_t min_count;
};

struct Totals {
  int32_t admitted = 0, evicted = 0, on_shared = 0;
};

struct Admission {
  explicit Admission(const Call& call)
      : count(call.args[0].rows),
        keys(Key::Of(call.args[0])),
        where(call.args[1].values<uint8_t>(Type::kBool, count, 1)),
        now(*call.args[2].values<uint32_t>(Type::kUint32, 1, 1)),
        own(Directory::OfOwners(call, 3)),
        rows(call.results[0].ints(count)),
        fresh(call.results[1].ints(count)),
        num_parts(std::clamp<int64_t>(count / 1024, 1, kMaxParts)),
        cells_per_bucket((num_parts * kCellsInPart << 32) / own.num_buckets()) {
    for (size_t i = 3; i < call.results.size(); ++i) call.InPlace(i < 6 ? i : i + 1, i);
    if (call.args.size() == 7) return;
    const int64_t num_buckets = own.num_buckets();
    waiting = {Directory(call, 7, num_buckets * kNumWays),
               call.args[10].values<int32_t>(Type::kInt32, num_buckets, kNumWays),
               *call.args[11].ints(1)};
  }

  // Stamps the keys in [begin, end) that own a row, and puts the others in the chunk.
  template <class Isa>
  JAXOPS_INLINE void Sift(Isa isa, int64_t begin, int64_t end, Chunk& chunk) const {
    int32_t positions[kLength];
    int64_t size = 0;
    std::fill(fresh + begin, fresh + end, kPad);
    for (int64_t first = begin; first < end; first += kBlock) {
      const int length = static_cast<int>(std::min<int64_t>(kBlock, end - first));
      uint32_t entries[kBlock];
      own.FindBlock(isa, keys + first, length, rows + first, entries);
      // Threads may stamp one way at once. Writing only once keeps them from fighting over it.
      int num_unstamped = 0;
      for (int k = 0; k < length; ++k) {
        const bool is_used = where[first + k], is_found = rows[first + k] != kPad;
        const uint32_t stamp = __atomic_load_n(&own.stamp(entries[k]), __ATOMIC_RELAXED);
        entries[num_unstamped] = entries[k];
        num_unstamped += is_used & is_found & (stamp != now);
        positions[size] = static_cast<int32_t>(first + k);
        size += is_used & !is_found;
      }
      for (int k = 0; k < num_unstamped; ++k) {
        __atomic_store_n(&own.stamp(entries[k]), now, __ATOMIC_RELAXED);
      }
    }
    Miss misses[kLength];
    for (int64_t k = 0; k < size; ++k) {
      misses[k] = {own.HashOf(keys[positions[k]]), keys[positions[k]], positions[k]};
    }
    Deal(misses, size, chunk.misses, chunk.starts, num_parts,
         [&](const Miss& miss) { return CellOf(miss) / kCellsInPart; });
  }

  // Each part's buckets are divided among its cells, in order.
  uint64_t CellOf(const Miss& miss) const { return miss.hash.bucket * cells_per_bucket >> 32; }

  int32_t min_count() const { return waiting ? waiting->min_count : 1; }

  template <class Isa>
  JAXOPS_INLINE Newcomer Count(Isa isa, const Miss* first, const Miss* last) const {
    const int held = waiting ? waiting->directory.Find(isa, first->hash, first->key) : kNoWay;
    int64_t seen = last - first;
    if (held != kNoWay) {
      const uint32_t entry = Directory::Entry(first->hash.bucket, held);
      const uint32_t halvings = (now - waiting->directory.stamp(entry)) / kHalfLife;
      seen += waiting->counts[entry] >> std::min(halvings, 31u);
    }
    return {first, last, held, static_cast<int32_t>(std::min<int64_t>(seen, min_count()))};
  }

  template <class Isa>
  JAXOPS_INLINE Part CountPart(Isa isa, const std::vector<Miss>& unsorted) const {
    Part part;
    part.misses.resize(unsorted.size());
    part.newcomers.reserve(unsorted.size());
    part.claims.reserve(unsorted.size());
    // A counting sort by cell does most of the sorting, since few cells have more than one miss.
    int32_t starts[kCellsInPart + 2];
    Miss *const begin = part.misses.data(), *const end = begin + unsorted.size();
    Deal(unsorted.data(), unsorted.size(), begin, starts, kCellsInPart,
         [&](const Miss& miss) { return CellOf(miss) % kCellsInPart; });
    for (Miss *first = begin, *last = first, *sorted = first, *ahead = first; first != end;
         first = last) {
      for (; waiting && ahead != end && ahead - first < kAhead / 2; ++ahead) {
        waiting->directory.PrefetchBucket(ahead->hash.bucket);
      }
      if (first == sorted) {
        sorted = begin + starts[CellOf(*first) % kCellsInPart + 1];
        std::sort(first, sorted);
      }
      while (last != sorted && last->key.value() == first->key.value()) ++last;
      part.newcomers.push_back(Count(isa, first, last));
      if (part.newcomers.back().count == min_count()) {
        part.claims.push_back({first->hash, first->key});
      }
    }
    return part;
  }

  void Wait(const Newcomer& key, int way) const {
    waiting->directory.Enter(key.first->hash, way, key.first->key, now);
    waiting->counts[Directory::Entry(key.first->hash.bucket, way)] = key.count;
  }

  // Writes the newcomers' rows, and keeps those that got none on the waiting list.
  JAXOPS_INLINE Totals Settle(const std::vector<Newcomer>& newcomers, const Claim* claims) const {
    Totals totals;
    std::vector<const Newcomer*> entering;
    for (const Newcomer& key : newcomers) {
      const Claim* claim = key.count == min_count() ? claims++ : nullptr;
      const bool is_admitted = claim && claim->row != kPad;
      const int32_t row = is_admitted ? claim->row : own.Row(key.first->hash, kNoWay);
      for (const Miss* miss = key.first; miss != key.last; ++miss) rows[miss->position] = row;
      if (is_admitted) {
        ++totals.admitted;
        totals.evicted += claim->evicts;
        fresh[key.first->position] = row;
        if (key.held != kNoWay) waiting->directory.tag(key.first->hash.bucket, key.held) = 0;
        continue;
      }
      ++totals.on_shared;
      if (key.held != kNoWay) {
        Wait(key, key.held);
      } else if (waiting) {
        entering.push_back(&key);
      }
    }
    // Only now is it known which ways of the waiting list are free, and which are in use.
    for (const Newcomer* key : entering) {
      const int way = waiting->directory.Oldest(key->first->hash.bucket, now).index;
      if (way != kNoWay) Wait(*key, way);
    }
    return totals;
  }

  int64_t count;
  const Key* keys;
  const uint8_t* where;
  uint32_t now;
  Directory own;
  std::optional<Waiting> waiting;
  int32_t *rows, *fresh;
  int64_t num_parts;
  uint64_t cells_per_bucket;  // In units of 2^-32.
};

}  // namespace

void Admit(const Call& call) {
  const bool has_waiting = call.args.size() > 7;
  call.Expect(has_waiting ? 12 : 7, has_waiting ? 10 : 6, 0);
  const Admission admission(call);
  int32_t* const result = call.results[2].ints(3);
  const Plan by_position(call, admission.count, kLength);
  const Workspace<Chunk> chunks(by_position.num_tasks);
  // Each task has a copy of its own, which the compiler knows that no write to an array can change.
  ParallelFor(call, by_position, [&](auto isa, int64_t, int64_t begin, int64_t end) JAXOPS_INLINE {
    Admission(admission).Sift(isa, begin, end, chunks[begin / kLength]);
  });

  const Plan by_part(call, admission.num_parts, 1);
  std::array<Part, kMaxParts> parts;
  ParallelFor(call, by_part, [&](auto isa, int64_t, int64_t part, int64_t) JAXOPS_INLINE {
    std::vector<Miss> misses;
    for (int64_t i = 0; i < by_position.num_tasks; ++i) {
      const Chunk& chunk = chunks[i];
      misses.insert(misses.end(), chunk.misses + chunk.starts[part],
                    chunk.misses + chunk.starts[part + 1]);
    }
    parts[part] = Admission(admission).CountPart(isa, misses);
  });

  std::vector<Claim> claims;
  std::array<size_t, kMaxParts> first_claims;
  for (int64_t part = 0; part < admission.num_parts; ++part) {
    first_claims[part] = claims.size();
    claims.insert(claims.end(), parts[part].claims.begin(), parts[part].claims.end());
  }
  Placement(admission.own, admission.now).Run(call, claims);

  std::array<Totals, kMaxParts> totals;
  ParallelFor(call, by_part, [&](auto, int64_t, int64_t part, int64_t) JAXOPS_INLINE {
    totals[part] =
        Admission(admission).Settle(parts[part].newcomers, claims.data() + first_claims[part]);
  });
  std::fill_n(result, 3, 0);
  for (const Totals& part : totals) {
    result[0] += part.admitted;
    result[1] += part.evicted;
    result[2] += part.on_shared;
  }

  // Masked keys are looked up again, since they protected no row from eviction.
  if (!std::memchr(admission.where, 0, admission.count)) return;
  ParallelFor(call, Plan(call, admission.count, kBlock),
              [=](auto isa, int64_t, int64_t begin, int64_t end) JAXOPS_INLINE {
                Key masked[kBlock] = {};
                int32_t positions[kBlock], rows[kBlock], size = 0;
                for (int64_t i = begin; i < end; ++i) {
                  masked[size] = admission.keys[i];
                  positions[size] = static_cast<int32_t>(i);
                  size += !admission.where[i];
                }
                admission.own.LookUpBlock(isa, masked, size, rows);
                for (int k = 0; k < size; ++k) admission.rows[positions[k]] = rows[k];
              });
}

}  // namespace jaxops
