// Finding the distinct items of a batch with no sort, by entering them all in a hash set.
//
// A set starts as zeros. Its size is a power of two, and it is at most half full. Which copy of an
// item gets there first is left to chance, and so is the item's slot.

#pragma once

#include "groups.cuh"

// A value that other threads of this launch may be changing.
DEVICE int Latest(const int* at) { return *static_cast<const volatile int*>(at); }

struct Entered {
  int slot;
  bool is_first;
};

// `value` stands for the item, and is not 0. Each item has an odd stride of its own, so items that
// are picked to start in the same place do not also search the same places.
template <class IsSame>
DEVICE Entered Enter(int* set, unsigned size, unsigned hash, unsigned stride, int value,
                     IsSame is_same) {
  for (;; hash += stride | 1) {
    const int slot = hash & (size - 1);
    // A plain read first spares a frequent item most of its atomic operations.
    int found = Latest(set + slot);
    if (found == 0) found = atomicCAS(set + slot, 0, value);
    if (found == 0 || is_same(found)) return {slot, found == 0};
  }
}

// Enters the item at a position of the task's list. Once all are entered, the item's slot holds
// `length` minus its first position. `is_same` takes another position.
template <class Task, class IsSame>
DEVICE Entered EnterPosition(const Task& task, int position, unsigned hash, unsigned stride,
                             IsSame is_same) {
  const int value = task.length - position;
  const Entered entered = Enter(task.set, task.set_size, hash, stride, value,
                                [&](int found) { return is_same(task.length - found); });
  if (Latest(task.set + entered.slot) < value) atomicMax(task.set + entered.slot, value);
  return entered;
}

// The two kernels that find where each id first appears.
template <class Task>
DEVICE void EnterId(const Task& task, int position) {
  const int id = task.ids[position];
  const auto is_same = [&](int other) { return task.ids[other] == id; };
  task.slots[position] = static_cast<unsigned>(id) < task.num_rows
                             ? EnterPosition(task, position, Mix(id), Mix(Mix(id)), is_same).slot
                             : kPad;
}

template <class Task>
DEVICE void ListIfFirst(const Task& task, int position) {
  const int slot = task.slots[position];
  const int first = slot == kPad ? kPad : task.length - task.set[slot];
  task.firsts[position] = first;
  task.distinct[position] = first == position ? task.ids[position] : kPad;
  if (first == position) atomicAdd(task.number, 1);
}

// Where an id first appears, once EnterId has entered them all; -1 if it does not.
template <class Task>
DEVICE int FirstPosition(const Task& task, int id) {
  for (unsigned hash = Mix(id);; hash += Mix(Mix(id)) | 1) {
    const int found = task.set[hash & (task.set_size - 1)];
    if (found == 0) return -1;
    if (task.ids[task.length - found] == id) return task.length - found;
  }
}

// The kernel that lists the distinct stale rows, each at any one of its positions.
template <class Task>
DEVICE void ListIfStale(const Task& task, int position) {
  const int id = task.ids[position];
  const auto is_same = [&](int found) { return found == id + 1; };
  const bool is_listed =
      static_cast<unsigned>(id) < task.num_rows && task.stamps[id] != *task.now &&
      Enter(task.set, task.set_size, Mix(id), Mix(Mix(id)), id + 1, is_same).is_first;
  task.stale[position] = is_listed ? id : kPad;
  if (is_listed) atomicAdd(task.number, 1);
}
