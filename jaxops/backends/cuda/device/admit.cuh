// Giving rows to new keys, by the rules of jaxops/rows/vocabulary/admit.py. The launches are:
//
//     Sift           each key is looked up; the distinct ones that have no row become newcomers
//     Begin          a newcomer is counted, and if it has earned a row, asks for one
//     Serve          once for each round of placement.cuh
//     Settle         the winners enter the directory
//     ChooseToWait   only with a waiting list: the others choose their ways in it
//     Finish         they enter it, and the keys that Sift did not find are looked up again
//
// Only the first and the last have a thread for each key of the batch.

#pragma once

#include "placement.cuh"
#include "sets.cuh"

enum Counter { kAdmitted, kEvicted, kOnShared, kNewcomers };

// The host does not know how many newcomers there are, so each group takes every so many.
template <class Task, class Work>
DEVICE void ForNewcomers(const Task& task, int group, Work work) {
  const int count = task.counters[kNewcomers];
  for (int i = group; i < count; i += task.num_groups) work(i);
}

template <class Task>
DEVICE auto Waiting(const Task& task) {
  return Directory(task.waiting_keys, task.waiting_tags, task.waiting_stamps, task.num_buckets,
                   task.num_buckets * kNumWays);
}

template <class Task>
DEVICE void Sift(const Task& task, int position) {
  const auto owners = Owners(task);
  const Key key = KeyAt(task.keys, position);
  const int entry = task.where[position] ? owners.Find(key) : kPad;
  task.fresh[position] = kPad;
  task.rows[position] = entry == kPad ? kPad : owners.RowOf(entry);
  if (entry != kPad) {
    // Many threads may stamp one way. The read keeps most of them from writing.
    if (owners.stamps[entry] != *task.now) owners.stamps[entry] = *task.now;
  } else if (task.where[position]) {
    const auto is_same = [&](int other) { return KeyAt(task.keys, other).value() == key.value(); };
    const auto [slot, is_first] =
        EnterPosition(task, position, Hash(key).rest, Hash(key).first, is_same);
    if (is_first) NewcomerAt(task, atomicAdd(task.counters + kNewcomers, 1)).position = slot;
    if constexpr (kHasWaiting) {
      if (Latest(task.repeats + slot) < *task.min_count) atomicAdd(task.repeats + slot, 1);
    }
  }
}

template <class Task>
DEVICE void Begin(const Task& task, int i) {
  const auto owners = Owners(task);
  const int slot = NewcomerAt(task, i).position, position = task.length - task.set[slot];
  Newcomer own = {KeyAt(task.keys, position), position, kPad, kPad, 1, {}, {}, {}};
  own.first.bucket = owners.FirstBucket(Hash(own.key));
  if constexpr (kHasWaiting) {
    int left = 0;
    if ((own.held = Waiting(task).FindIn(own.first.bucket, own.key)) != kPad) {
      const unsigned halvings = (*task.now - task.waiting_stamps[own.held]) / kHalfLife;
      left = task.waiting_counts[own.held] >> min(halvings, 31u);
    }
    own.count = left + min(task.repeats[slot], *task.min_count - left);
  }
  const bool has_earned = own.count >= *task.min_count;
  if (has_earned) {
    own.first = Ages(owners, own.first.bucket, *task.now).AsChoice();
    own.second = Ages(owners, owners.SecondBucket(Hash(own.key)), *task.now).AsChoice();
  }
  SyncGroup();
  if (Lane() != 0) return;
  NewcomerAt(task, i) = own;
  if (has_earned) Ask(task, 0, own, i);
}

// The queues for the waiting list are those of one more round.
template <class Task>
DEVICE void Settle(const Task& task, int i) {
  const auto owners = Owners(task);
  const Newcomer own = NewcomerAt(task, i);
  if (own.entry == kPad) {
    atomicAdd(task.counters + kOnShared, 1);
  } else {
    atomicAdd(task.counters + kAdmitted, 1);
    if (owners.tags[own.entry] != 0) atomicAdd(task.counters + kEvicted, 1);
    owners.Enter(own.entry, own.key, *task.now);
    task.fresh[own.position] = owners.RowOf(own.entry);
  }
  if constexpr (kHasWaiting) {
    if (own.held != kPad && own.entry != kPad) task.waiting_tags[own.held] = 0;
    if (own.held != kPad && own.entry == kPad) task.waiting_stamps[own.held] = *task.now;
    if (own.held == kPad && own.entry == kPad) Join(task, kNumRounds, own.first.bucket, i);
  }
}

template <class Task>
DEVICE void ChooseToWait(const Task& task, int i) {
  const Newcomer own = NewcomerAt(task, i);
  if (own.held != kPad || own.entry != kPad) return;
  Ages ages(Waiting(task), own.first.bucket, *task.now);
  const int quota = ages.AsChoice().num_unused;
  const int turn = ReadQueue(task, kNumRounds, own.first.bucket, quota, own).ahead;
  const int held = turn < quota ? ages.EntryInTurn(turn) : kPad;
  if (Lane() == 0) NewcomerAt(task, i).held = held;
}

// A masked key is looked up only now, since it has protected no row from eviction.
template <class Task>
DEVICE void Finish(const Task& task, int position) {
  if (task.rows[position] == kPad) LookUpKey(task, position);
  if constexpr (kHasWaiting) {
    ForNewcomers(task, position, [&](int i) {
      const Newcomer own = NewcomerAt(task, i);
      if (own.entry != kPad || own.held == kPad) return;
      Waiting(task).Enter(own.held, own.key, *task.now);
      task.waiting_counts[own.held] = own.count;
    });
  }
}
