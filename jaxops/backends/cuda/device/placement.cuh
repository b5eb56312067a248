// Choosing which of its two buckets each new key enters, in the rounds that
// jaxops/rows/vocabulary/placement.py defines. A round is a launch, in which a key has a group.
//
// No directory changes until the rounds are over. Instead, a key asks a bucket by joining its
// queue, which is a linked list in no set order. In the next launch, the key reads the queues of
// both its buckets. That tells it how many ways each has given away, and how many keys come before
// it, whatever order they joined in.

#pragma once

#include "directory.cuh"

constexpr unsigned kEmpty = 0xFFFFFFFF;  // The age of an empty way.

// What a key knows of one of its buckets.
struct Choice {
  DEVICE int num_left() const { return max(num_empty - num_given, 0); }
  DEVICE unsigned age() const { return num_given < num_unused ? oldest : 0; }

  DEVICE int Quota(int round) const {
    if (round < kFirstFilling) return (num_left() + 1) / 2;
    return round < kFirstEvicting ? num_left() : num_unused - num_given;
  }

  int bucket;
  unsigned oldest;
  unsigned char num_empty, num_unused, num_given;
};

// A place in a queue. Keys are numbered from 1 here, so that 0 ends a list.
struct Link {
  unsigned next : 31, is_second : 1;
};

// A distinct key of the batch that has no row.
struct Newcomer {
  Key key;
  int position;  // Its first. Until `Begin` has run, its slot in the set of keys.
  int entry;     // The one that it is given, or kPad.
  int held;      // Its entry in the waiting list, or kPad.
  int count;
  Choice first, second;
  Link links[2];  // For even and odd rounds, as it joins one queue while others read the last.
};
static_assert(sizeof(Newcomer) == 4 * kNewcomerWords);

template <class Task>
DEVICE Newcomer& NewcomerAt(const Task& task, int i) {
  return reinterpret_cast<Newcomer*>(task.newcomers)[i];
}

// A queue is kLists lists, one for each lane that reads it. Buckets may share a list.
template <class Task>
DEVICE int& Head(const Task& task, int round, unsigned bucket, int list) {
  return task.heads[round * task.num_heads + (bucket * kLists + list) % task.num_heads];
}

template <class Task>
DEVICE void Join(const Task& task, int round, int bucket, int i) {
  const unsigned next = atomicExch(&Head(task, round, bucket, i % kLists), i + 1);
  Newcomer& own = NewcomerAt(task, i);
  own.links[round % 2] = {next, bucket != own.first.bucket};
}

struct Queue {
  int ahead, length;
};

// Both numbers stop at `quota`, so that a key far back in a long queue need not read it all.
template <class Task>
DEVICE Queue ReadQueue(const Task& task, int round, int bucket, int quota, const Newcomer& own) {
  if (quota == 0) return {};
  int ahead = 0, length = 0;
  for (int at = Head(task, round, bucket, Lane()); at != 0 && ahead < quota;) {
    const Newcomer& other = NewcomerAt(task, at - 1);
    const Link link = other.links[round % 2];
    const bool is_earlier = other.first.bucket == own.first.bucket
                                ? other.key.value() < own.key.value()
                                : other.first.bucket < own.first.bucket;
    const bool is_here = (link.is_second ? other.second : other.first).bucket == bucket;
    length += is_here;
    ahead += is_here && is_earlier;
    at = link.next;
  }
  return {min(SumOverLanes(ahead), quota), min(SumOverLanes(length), quota)};
}

// How long each way of a bucket has been unused; 0 for one that it lacks. A lane has a few ways.
struct Ages {
  static constexpr int kCount = kNumWays / kLists;

  template <class Directory>
  DEVICE Ages(const Directory& directory, int bucket, unsigned now) : bucket(bucket) {
    UNROLLED
    for (int i = 0; i < kCount; ++i) {
      const int entry = bucket * kNumWays + Way(i);
      const unsigned age = min(now - directory.stamps[entry], kEmpty - 1);
      values[i] = Way(i) >= directory.Size(bucket) ? 0 : directory.tags[entry] ? age : kEmpty;
    }
  }

  DEVICE static unsigned Way(int i) { return i * kLists + Lane(); }

  DEVICE Choice AsChoice() const {
    unsigned oldest = 0, num_empty = 0, num_unused = 0;
    UNROLLED
    for (const unsigned age : values) {
      oldest = max(oldest, age == kEmpty ? 0 : age);
      num_empty += age == kEmpty;
      num_unused += age > 0;
    }
    return {bucket, MaxOverLanes(oldest), static_cast<unsigned char>(SumOverLanes(num_empty)),
            static_cast<unsigned char>(SumOverLanes(num_unused)), 0};
  }

  // The entry that the bucket gives away in that turn, counted from 0; kPad if it has too few.
  DEVICE int EntryInTurn(int turn) {
    for (;; --turn) {
      unsigned oldest = 0, from_end = 0;
      UNROLLED
      for (const unsigned age : values) oldest = max(oldest, age);
      if ((oldest = MaxOverLanes(oldest)) == 0) return kPad;
      UNROLLED
      for (int i = kCount - 1; i >= 0; --i) {
        if (values[i] == oldest) from_end = kNumWays - Way(i);
      }
      const unsigned way = kNumWays - MaxOverLanes(from_end);
      if (turn == 0) return bucket * kNumWays + way;
      UNROLLED
      for (int i = 0; i < kCount; ++i) values[i] = Way(i) == way ? 0 : values[i];
    }
  }

  int bucket;
  unsigned values[kCount];
};

DEVICE Choice Preferred(const Newcomer& own) {
  const Choice a = own.first, b = own.second;
  const bool has_empty = a.num_left() + b.num_left() > 0;
  return (has_empty ? b.num_left() > a.num_left() : b.age() > a.age()) ? b : a;
}

// One lane calls this.
template <class Task>
DEVICE void Ask(const Task& task, int round, const Newcomer& own, int i) {
  const Choice choice = Preferred(own);
  if (round < kNumRounds && choice.Quota(round) > 0) Join(task, round, choice.bucket, i);
}

// Gives the key the way that it has won in this round, or else has it ask again.
template <class Task>
DEVICE void Serve(const Task& task, int round, int i) {
  Newcomer own = NewcomerAt(task, i);
  if (own.entry != kPad || own.count < *task.min_count) return;
  const Choice asked = Preferred(own);
  const bool asked_first = asked.bucket == own.first.bucket;
  const Choice other = asked_first ? own.second : own.first;
  const Queue queue = ReadQueue(task, round, asked.bucket, asked.Quota(round), own);
  if (queue.ahead < asked.Quota(round)) {
    Ages ages(Owners(task), asked.bucket, *task.now);
    own.entry = ages.EntryInTurn(asked.num_given + queue.ahead);
  } else {
    const int length = ReadQueue(task, round, other.bucket, other.Quota(round), own).length;
    own.first.num_given += asked_first ? queue.length : length;
    own.second.num_given += asked_first ? length : queue.length;
  }
  SyncGroup();
  if (Lane() != 0) return;
  Newcomer& stored = NewcomerAt(task, i);
  stored.entry = own.entry;
  stored.first.num_given = own.first.num_given;
  stored.second.num_given = own.second.num_given;
  if (own.entry == kPad) Ask(task, round + 1, own, i);
}
