// The types that arrays are stored in. Arithmetic is always in float32.
//
// NVRTC comes with no headers, so the 16-bit conversions are written out.

#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
// Unrolling takes registers, and so leaves room for fewer warps to wait on memory at a time.
#define ROLLED _Pragma("unroll 1")

struct Bfloat16 {
  static constexpr int kMantissa = 7, kMinExponent = -126;
  static constexpr float kLargest = 0x1.FEp127f;
  unsigned short bits;
};

struct Float16 {
  static constexpr int kMantissa = 10, kMinExponent = -14;
  static constexpr float kLargest = 65504;
  unsigned short bits;
};

DEVICE int Widened(int x) { return x; }
DEVICE float Widened(float x) { return x; }
DEVICE float Widened(Bfloat16 x) { return __uint_as_float(unsigned{x.bits} << 16); }

DEVICE float Widened(Float16 x) {
  const unsigned sign = (x.bits & 0x8000u) << 16, size = (x.bits & 0x7FFFu) << 13;
  const bool is_finite = size < 0x7C00u << 13;
  // The product corrects the exponent's bias, and makes a subnormal value normal.
  const unsigned finite = __float_as_uint(__uint_as_float(size) * 0x1p112f);
  return __uint_as_float(sign | (is_finite ? finite : size | 0x7F800000u));
}

// These round to the nearest value, and a tie to the even one.
DEVICE void Narrow(int& to, int x) { to = x; }
DEVICE void Narrow(float& to, float x) { to = x; }

DEVICE void Narrow(Bfloat16& to, float x) {
  const unsigned bits = __float_as_uint(x);
  // A GPU's NaN is 0x7FFFFFFF, so rounding it would carry into the sign, and give -0.
  to.bits = x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

DEVICE void Narrow(Float16& to, float x) {
  const float size = fabsf(x);
  // Adding a power of two that is 2^13 times as large rounds away the last 13 bits.
  const unsigned exponent = max(__float_as_uint(size) >> 23, 127u + Float16::kMinExponent);
  const float large = __uint_as_float((exponent + 13) << 23);
  const unsigned finite = __float_as_uint((size + large - large) * 0x1p-112f) >> 13;
  const unsigned sign = __float_as_uint(x) >> 16 & 0x8000;
  to.bits = x != x ? 0x7E00 : sign | (size < 65520 ? finite : 0x7C00);
}

// A hash that is a bijection. It is `mix` of jaxops/rows/indexing.py.
DEVICE unsigned Mix(unsigned x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}
