// A tile is as much of a row as a group holds in its registers at one time.
//
// A row has kWidth values. Each lane holds kOwn of them, in vectors of kVector, and neighbouring
// lanes hold neighbouring vectors, so that their loads coalesce. A tile is named by its first
// column.

#pragma once

#include "groups.cuh"

#define FOR_OWN(i) UNROLLED for (int i = 0; i < kOwn; ++i)

constexpr int kTile = kLanes * kOwn;

struct Tile {
  float values[kOwn];
};

// XLA aligns every array to 16 bytes, and kVector divides both kWidth and 4.
template <class T>
struct alignas(sizeof(T) * kVector) Vector {
  T values[kVector];
};

// A float stands for a tile whose values are all the same.
DEVICE float At(const Tile& x, int i) { return x.values[i]; }
DEVICE float At(float x, int) { return x; }

DEVICE int Column(int tile, int i) {
  return tile + (i / kVector * kLanes + Lane()) * kVector + i % kVector;
}

DEVICE bool IsInRow(int column) { return kWidth % kTile == 0 || column < kWidth; }

// Where a row begins. fetched.cuh has the one other kind of array.
template <class T>
DEVICE T* RowOf(T* array, long long row) {
  return array + row * kWidth;
}

// Only the type of its result is used, to name the type of an array's values.
template <class T>
__device__ T ValueAt(const T*);

// Gives zeros, and reads nothing, unless the row `is_real`.
template <class Array>
DEVICE Tile Load(const Array& array, long long row, int tile, bool is_real = true) {
  using T = decltype(ValueAt(RowOf(array, row)));
  Tile x;
  UNROLLED
  for (int i = 0; i < kOwn; i += kVector) {
    Vector<T> part = {};
    if (is_real && IsInRow(Column(tile, i))) {
      part = *reinterpret_cast<const Vector<T>*>(RowOf(array, row) + Column(tile, i));
    }
    UNROLLED
    for (int j = 0; j < kVector; ++j) x.values[i + j] = Widened(part.values[j]);
  }
  return x;
}

template <class Array, class Value>
DEVICE void Store(const Array& array, long long row, int tile, const Value& x) {
  using T = decltype(ValueAt(RowOf(array, row)));
  UNROLLED
  for (int i = 0; i < kOwn; i += kVector) {
    Vector<T> part;
    UNROLLED
    for (int j = 0; j < kVector; ++j) Narrow(part.values[j], At(x, i + j));
    if (IsInRow(Column(tile, i))) {
      *reinterpret_cast<Vector<T>*>(RowOf(array, row) + Column(tile, i)) = part;
    }
  }
}

// For an array with one value in each row.
template <class T, class Value>
DEVICE void StoreNumber(T* array, long long row, Value x) {
  if (Lane() == 0) Narrow(array[row], x);
}
