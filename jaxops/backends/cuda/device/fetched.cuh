// A table in the host's memory, of which some rows have been fetched to the device.
// jaxops/backends/cuda/offloaded.py has the idea.

#pragma once

#include "sets.cuh"
#include "tiles.cuh"

// A fetched row lies in `rows`, at the first position of its id among `ids`.
template <class T>
struct Fetched {
  T* host;
  T* rows;
  const int* ids;
  unsigned length;
  const int* set;
  unsigned set_size;
};

template <class T>
DEVICE T* RowOf(const Fetched<T>& table, long long row) {
  const int position = FirstPosition(table, row);
  return position < 0 ? RowOf(table.host, row) : RowOf(table.rows, position);
}
