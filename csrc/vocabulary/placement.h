// Choosing which of its two buckets each new key enters, in the rounds that
// jaxops/rows/vocabulary/placement.py defines.
//
// In a round, all threads first choose buckets, which only reads the directory. Each bucket then
// belongs to one thread, which serves the keys in order, so no result depends on the threads.

#pragma once

#include <vector>

#include "vocabulary/directory.h"

namespace jaxops {

// A key that has earned a row.
struct Claim {
  Hash hash;
  Key key;
  int32_t row = kPad;
  bool evicts = false;  // Both buckets are full.
  // The bucket that the key asks in this round. If the key evicts, `way` is the bucket's oldest.
  // Otherwise the bucket keeps `num_kept` ways empty.
  uint32_t bucket = 0;
  int8_t way = kNoWay, num_kept = 0;
};

class Placement {
 public:
  Placement(const Directory& own, uint32_t now) : own_(own), now_(now) {}

  // Enters the keys that find room, and sets their rows.
  void Run(const Call& call, std::vector<Claim>& claims) const {
    std::vector<Claim*> open(claims.size());
    std::iota(open.begin(), open.end(), claims.data());
    for (int round = 0; round < kNumRounds && !open.empty(); ++round) {
      const Plan by_claim(call, open.size(), kBlock);
      ParallelFor(call, by_claim, [&](auto isa, int64_t, int64_t begin, int64_t end) JAXOPS_INLINE {
        Placement(*this).ChooseAll(isa, round, open.data() + begin, end - begin);
      });
      if (std::all_of(open.begin(), open.end(), [](const Claim* x) { return x->evicts; })) {
        round = std::max(round, kFirstEvicting);
      }
      const int64_t num_owners = by_claim.num_workers;
      ParallelFor(call, Plan::OfLarge(num_owners, num_owners),
                  [&](auto isa, int64_t, int64_t owner, int64_t) JAXOPS_INLINE {
                    const uint32_t begin = own_.num_buckets() * owner / num_owners;
                    const uint32_t end = own_.num_buckets() * (owner + 1) / num_owners;
                    Placement(*this).ServeAll(isa, round, open, begin, end);
                  });
      const auto has_row = [](const Claim* x) { return x->row != kPad; };
      open.erase(std::remove_if(open.begin(), open.end(), has_row), open.end());
    }
  }

 private:
  static constexpr int kFirstFilling = 3, kFirstEvicting = 5, kNumRounds = 7;

  template <class Isa>
  JAXOPS_INLINE void ChooseAll(Isa isa, int round, Claim* const* claims, int64_t count) const {
    Claim* evicting[kBlock];
    int64_t num_evicting = 0;
    for (int64_t i = 0; i < count; ++i) {
      Claim& claim = *claims[i];
      if (claim.evicts && round <= kFirstEvicting) continue;  // Its buckets have not changed.
      const uint32_t first = claim.hash.bucket, second = own_.Second(claim.hash).bucket;
      const int in_first = __builtin_popcountll(own_.EmptyWays(isa, first));
      const int in_second = __builtin_popcountll(own_.EmptyWays(isa, second));
      claim.bucket = in_second > in_first ? second : first;
      claim.num_kept = round < kFirstFilling ? std::max(in_first, in_second) / 2 : 0;
      claim.evicts = in_first + in_second == 0;
      evicting[num_evicting] = &claim;
      num_evicting += claim.evicts;
    }
    for (int64_t i = 0, ahead = 0; i < num_evicting; ++i) {
      for (; ahead < std::min(i + kAhead / 4, num_evicting); ++ahead) {
        own_.PrefetchBucket(evicting[ahead]->hash.bucket);
        own_.PrefetchBucket(own_.Second(evicting[ahead]->hash).bucket);
      }
      Claim& claim = *evicting[i];
      const uint32_t second = own_.Second(claim.hash).bucket;
      const Way a = own_.Oldest(claim.hash.bucket, now_), b = own_.Oldest(second, now_);
      claim.bucket = b.age > a.age ? second : claim.hash.bucket;
      claim.way = static_cast<int8_t>(b.age > a.age ? b.index : a.index);
    }
  }

  // Serves the claims on the buckets in [begin, end).
  template <class Isa>
  JAXOPS_INLINE void ServeAll(Isa isa, int round, const std::vector<Claim*>& open, uint32_t begin,
                              uint32_t end) const {
    std::vector<Claim*> served(open.size());
    int64_t count = 0;
    for (Claim* claim : open) {
      served[count] = claim;
      count += (claim->bucket - begin < end - begin) & (claim->evicts == (round >= kFirstEvicting));
    }
    for (int64_t i = 0, ahead = 0; i < count; ++i) {
      for (; ahead < std::min(i + kAhead / 2, count); ++ahead) {
        own_.PrefetchWay(served[ahead]->bucket, std::max<int>(served[ahead]->way, 0));
      }
      Claim& claim = *served[i];
      const int way = WayFor(isa, claim);
      if (way == kNoWay) continue;
      const Hash hash{claim.bucket, claim.hash.bits};
      own_.Enter(hash, way, claim.key, now_);
      claim.row = own_.Row(hash, way);
    }
  }

  template <class Isa>
  JAXOPS_INLINE int WayFor(Isa isa, const Claim& claim) const {
    if (!claim.evicts) {
      const uint64_t empty = own_.EmptyWays(isa, claim.bucket);
      return __builtin_popcountll(empty) > claim.num_kept ? __builtin_ctzll(empty) : kNoWay;
    }
    const bool is_taken =
        claim.way != kNoWay && own_.stamp(Directory::Entry(claim.bucket, claim.way)) == now_;
    return is_taken ? own_.Oldest(claim.bucket, now_).index : claim.way;
  }

  Directory own_;
  uint32_t now_;
};

}  // namespace jaxops
