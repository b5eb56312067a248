// What a kernel is given: its arrays, its settings and a way to start threads.

#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <vector>

namespace jaxops {

constexpr int32_t kPad = INT32_MAX;

// Throws an error that reaches the caller of the compiled function. Not for worker threads.
inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void Prefetch(const void* start, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += 64) {
    __builtin_prefetch(static_cast<const char*>(start) + offset);
    // GCC takes a function that only prefetches for one with no effect, and deletes calls to it.
    asm volatile("");
  }
}

// Kernels compute with float32, bfloat16 and float16, and only copy float8. A vocabulary also uses
// uint32, uint8 and bool.
enum class Type { kFloat32, kBfloat16, kFloat16, kInt32, kFloat8, kUint32, kUint8, kBool, kOther };

// A row-major array, with its row axes folded into `rows` and the rest into `width`.
// A scalar is 1 x 1.
struct Array {
  char* data;
  int64_t rows;
  int64_t width;
  Type type;

  bool is_float() const { return type <= Type::kFloat16; }
  int64_t size() const { return rows * width; }
  int64_t item_bytes() const {
    if (type == Type::kFloat8 || type == Type::kUint8 || type == Type::kBool) return 1;
    return type == Type::kBfloat16 || type == Type::kFloat16 ? 2 : 4;
  }
  int64_t row_bytes() const { return width * item_bytes(); }
  char* row(int64_t i) const { return data + i * row_bytes(); }
  char* item(int64_t i) const { return data + i * item_bytes(); }

  bool has_shape(int64_t other_rows, int64_t other_width) const {
    return rows == other_rows && width == other_width;
  }

  Array Flat() const { return width == 0 ? *this : Array{data, size(), 1, type}; }

  int32_t* ints(int64_t length) const {
    Require(type == Type::kInt32 && has_shape(length, 1), "expected int32 of another length");
    Require(length <= kPad, "too many ids");
    return reinterpret_cast<int32_t*>(data);
  }

  template <class T>
  T* values(Type expected_type, int64_t expected_rows, int64_t expected_width) const {
    Require(type == expected_type, "expected another dtype");
    Require(has_shape(expected_rows, expected_width), "expected another shape");
    return reinterpret_cast<T*>(data);
  }

  const Array& floats(int64_t expected_rows, int64_t expected_width) const {
    Require(is_float(), "expected float32, bfloat16 or float16");
    Require(has_shape(expected_rows, expected_width), "expected another shape");
    return *this;
  }

  void Zero(int64_t begin, int64_t end) const {
    if (begin < end && width > 0) std::memset(row(begin), 0, (end - begin) * row_bytes());
  }

  // A row of a large table misses the TLB, and all its prefetches then hold the CPU's load slots.
  // Asking for one line of many rows first lets their page walks overlap.
  void PrefetchPage(int64_t i) const { Prefetch(row(i), 1); }

  // Asks for the start of a row. The hardware follows a longer one by itself.
  void PrefetchRow(int64_t i) const { Prefetch(row(i), std::min<int64_t>(row_bytes(), 1024)); }
};

struct Call {
  std::vector<Array> args;
  std::vector<Array> results;
  std::vector<int64_t> settings;
  int64_t num_threads;
  std::function<void(std::function<void()>)> schedule;

  void Expect(size_t num_args, size_t num_results, size_t num_settings) const {
    Require(
        args.size() == num_args && results.size() == num_results && settings.size() == num_settings,
        "wrong number of arrays or settings");
  }

  // The argument, which must share its buffer with the result.
  const Array& InPlace(size_t arg, size_t result) const {
    const Array &a = args.at(arg), &b = results.at(result);
    Require(a.type == b.type && a.type != Type::kOther && a.has_shape(b.rows, b.width) &&
                (a.data == b.data || a.size() == 0),
            "a result must alias its argument");
    return a;
  }
};

}  // namespace jaxops
