// The instructions of a vector program, each under the name of its `Op`.
// jaxops/engine/vector_program.py defines what they mean.

#pragma once

#include "runs.cuh"

DEVICE float Add(float x, float y) { return x + y; }
DEVICE float Sub(float x, float y) { return x - y; }
DEVICE float Mul(float x, float y) { return x * y; }
DEVICE float Div(float x, float y) { return x / y; }
DEVICE float Neg(float x) { return -x; }
DEVICE float Abs(float x) { return fabsf(x); }
DEVICE float Sign(float x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
DEVICE float Sqrt(float x) { return sqrtf(x); }
DEVICE float Rsqrt(float x) { return 1 / sqrtf(x); }
DEVICE float Eq(float x, float y) { return x == y; }
DEVICE float Ne(float x, float y) { return x != y; }
DEVICE float Lt(float x, float y) { return x < y; }
DEVICE float Le(float x, float y) { return x <= y; }
DEVICE float Not(float x) { return 1 - x; }
DEVICE float IsFinite(float x) { return fabsf(x) <= 0x1.FFFFFEp127f; }
DEVICE float Select(float which, float x, float y) { return which == 0 ? x : y; }

// As in XLA, a NaN wins and -0 is less than +0. Equal values differ in their sign bit at most.
DEVICE float Max(float x, float y) {
  const float tie = __uint_as_float(__float_as_uint(x) & __float_as_uint(y));
  return x == y ? tie : x > y || x != x ? x : y;
}

DEVICE float Min(float x, float y) {
  const float tie = __uint_as_float(__float_as_uint(x) | __float_as_uint(y));
  return x == y ? tie : x < y || x != x ? x : y;
}

template <class T>
DEVICE float RoundedTo(float x) {
  T narrow;
  Narrow(narrow, x);
  return Widened(narrow);
}

DEVICE float RoundBfloat16(float x) { return RoundedTo<Bfloat16>(x); }
DEVICE float RoundFloat16(float x) { return RoundedTo<Float16>(x); }

// One of the functions above, for each value of a tile.
template <auto kFunction, class... Sources>
DEVICE Tile Map(const Sources&... sources) {
  Tile x;
  FOR_OWN(i) x.values[i] = kFunction(At(sources, i)...);
  return x;
}

// A lane's share of a row's sum, which SumOverLanes completes.
template <class Value>
DEVICE void AddColumns(float& sum, const Value& x, int tile) {
  FOR_OWN(i) if (IsInRow(Column(tile, i))) sum += At(x, i);
}

// A program's lists are the columns of a matrix, so that all of a row's entries lie together.
template <class Task>
DEVICE float LookUp(const Task& task, int index, int list, int num_lists) {
  const long long entry = min(max(index, 0), static_cast<int>(task.list_length) - 1);
  return __int_as_float(task.lists[entry * num_lists + list]);
}

// jaxops/rows/round.py explains the arithmetic. The table is there for its type.
template <class Value, class Array>
DEVICE Tile RoundAtRandom(const Value& updates, const Array& table, const Tile& row, int key,
                          unsigned first_row, unsigned first_column, int id, int tile) {
  using T = decltype(ValueAt(RowOf(table, id)));
  constexpr float kLargest = T::kLargest, kHalfSteps = 1 << (T::kMantissa - 1);
  const unsigned row_key = Mix(Mix(first_row + id) ^ key) + first_column * 0x9E3779B9u;
  Tile x;
  FOR_OWN(i) {
    const float old = row.values[i], update = At(updates, i);
    const float total = old + update, lost = update - (total - old);
    const int is_less = lost != 0 && (lost < 0) != (total < 0);
    const int bits = __float_as_int(fabsf(total)) - is_less;
    const int field = min(max(bits >> 23, T::kMinExponent + 127), 254);
    const float down = __int_as_float((255 - field) << 23), up = __int_as_float(field << 23);
    const float steps = total * down * kHalfSteps, low = floorf(steps);
    const float fraction = (steps - low) + lost * down * kHalfSteps;
    const float uniform = (Mix(row_key + Column(tile, i) * 0x9E3779B9u) >> 8 | 1) * 0x1p-24f;
    const float target = (low + floorf(fraction + uniform)) * (0.5f / kHalfSteps) * up;
    const float clipped = target > kLargest ? kLargest : target < -kLargest ? -kLargest : target;
    x.values[i] = fabsf(total) <= kLargest ? clipped - old : update;
  }
  return x;
}
