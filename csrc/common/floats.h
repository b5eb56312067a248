// Moving runs of values between an array's dtype and float32. Narrowing rounds to nearest even.

#pragma once

#include "common/call.h"
#include "common/isa.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jaxops {

template <class To, class From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

inline float FromBfloat16(uint16_t x) { return BitCast<float>(uint32_t{x} << 16); }

inline uint16_t ToBfloat16(float x) {
  const auto bits = BitCast<uint32_t>(x);
  const uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return static_cast<uint16_t>((x != x ? bits | 0x400000 : rounded) >> 16);
}

inline float FromFloat16(uint16_t x) {
  const uint32_t magnitude = x & 0x7FFF;
  const uint32_t normal = (magnitude << 13) + (112 << 23);
  const auto subnormal = BitCast<uint32_t>(static_cast<float>(x & 0x3FF) * 0x1p-24f);
  const uint32_t special = normal | 0x7F800000 | (magnitude > 0x7C00 ? 0x400000 : 0);
  const uint32_t bits = magnitude < 0x400 ? subnormal : magnitude < 0x7C00 ? normal : special;
  return BitCast<float>(bits | (x & 0x8000u) << 16);
}

inline uint16_t ToFloat16(float x) {
  const auto bits = BitCast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  const uint32_t normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Next to 0.5, float32 has the spacing of float16's subnormals, so this sum does the rounding.
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - (126 << 23);
  const uint32_t special = magnitude > 0x7F800000 ? 0x7E00 | (magnitude >> 13 & 0x3FF) : 0x7C00;
  const uint32_t half = magnitude < 113 << 23   ? subnormal
                        : magnitude < 143 << 23 ? normal
                                                : special;
  return static_cast<uint16_t>(half | (bits >> 16 & 0x8000));
}

// These convert the leading float16 values with the instruction set's own instruction, if it has
// one, and return how many they converted.
template <bool kAdd>
int64_t WidenFloat16(Portable, float*, const uint16_t*, int64_t) {
  return 0;
}
inline int64_t NarrowFloat16(Portable, uint16_t*, const float*, int64_t) { return 0; }

#if defined(__x86_64__)
template <bool kAdd>
JAXOPS_AVX2 int64_t WidenFloat16(Avx2, float* to, const uint16_t* from, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m256 x = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    _mm256_storeu_ps(to + i, kAdd ? _mm256_add_ps(_mm256_loadu_ps(to + i), x) : x);
  }
  return i;
}

JAXOPS_AVX2 inline int64_t NarrowFloat16(Avx2, uint16_t* to, const float* from, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i x = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), x);
  }
  return i;
}
#endif

// Fills one register, or one float, from 16-bit values.
template <class Isa, class Lanes>
JAXOPS_INLINE void WidenLanes(Isa, Lanes& to, Type type, const char* from) {
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  float values[sizeof(Lanes) / 4];
  for (float& x : values) {
    x = type == Type::kBfloat16 ? FromBfloat16(*halves++) : FromFloat16(*halves++);
  }
  std::memcpy(&to, values, sizeof(to));
}

#if defined(__x86_64__)
JAXOPS_AVX2 inline void WidenLanes(Avx2, Avx2::Lanes& to, Type type, const char* from) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  to = type == Type::kBfloat16
           ? _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16))
           : _mm256_cvtph_ps(halves);
}

JAXOPS_AVX512 inline void WidenLanes(Avx512, Avx512::Lanes& to, Type type, const char* from) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  constexpr __mmask16 kAll = 0xFFFF;  // GCC 12 warns of the forms that have no mask.
  to = type == Type::kBfloat16 ? _mm512_castsi512_ps(_mm512_maskz_slli_epi32(
                                     kAll, _mm512_maskz_cvtepu16_epi32(kAll, halves), 16))
                               : _mm512_maskz_cvtph_ps(kAll, halves);
}
#endif

// The sum of a row, in an order that every instruction set can follow quickly.
JAXOPS_INLINE inline float Total(const float* row, int64_t width) {
  float lanes[8] = {};
  int64_t i = 0;
  for (; i + 8 <= width; i += 8) {
    for (int j = 0; j < 8; ++j) lanes[j] += row[i + j];
  }
  float total = 0;
  for (const float lane : lanes) total += lane;
  for (; i < width; ++i) total += row[i];
  return total;
}

// Going through a register keeps GCC from splitting the move into narrower ones.
template <class Lanes>
void CopyLanes(char* to, const char* from) {
  Lanes lanes;
  std::memcpy(&lanes, from, sizeof(lanes));
  std::memcpy(to, &lanes, sizeof(lanes));
}

// For a short run, this is quicker than a call to memcpy, which a plain loop would become.
JAXOPS_INLINE inline void Copy(void* __restrict to, const void* __restrict from, int64_t bytes) {
  using Lanes = Avx2::Lanes;
  auto* out = static_cast<char*>(to);
  const auto* in = static_cast<const char*>(from);
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + 32 <= bytes; i += 32) {
    CopyLanes<Lanes>(out + i, in + i);
    asm volatile("");
  }
  for (; i + 2 <= bytes; i += 2) {
    std::memcpy(out + i, in + i, 2);
    asm volatile("");
  }
  if (i < bytes) out[i] = in[i];
}

template <bool kAdd, class Isa>
JAXOPS_INLINE void Widen(Isa isa, float* __restrict to, Type type, const char* __restrict from,
                         int64_t count) {
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  const auto set = [to](int64_t i, float x) { to[i] = kAdd ? to[i] + x : x; };
  if (type == Type::kFloat32 || type == Type::kInt32) {  // An int32 is only moved, as its bits.
    if (!kAdd) return Copy(to, from, 4 * count);
    for (int64_t i = 0; i < count; ++i) set(i, reinterpret_cast<const float*>(from)[i]);
  } else if (type == Type::kBfloat16) {
    for (int64_t i = 0; i < count; ++i) set(i, FromBfloat16(halves[i]));
  } else {
    for (int64_t i = WidenFloat16<kAdd>(isa, to, halves, count); i < count; ++i) {
      set(i, FromFloat16(halves[i]));
    }
  }
}

template <class Isa>
JAXOPS_INLINE void Load(Isa isa, float* to, Type type, const char* from, int64_t count) {
  Widen<false>(isa, to, type, from, count);
}

template <class Isa>
JAXOPS_INLINE void LoadAndAdd(Isa isa, float* to, Type type, const char* from, int64_t count) {
  Widen<true>(isa, to, type, from, count);
}

template <class Isa>
JAXOPS_INLINE void Store(Isa isa, Type type, char* __restrict to, const float* __restrict from,
                         int64_t count) {
  auto* halves = reinterpret_cast<uint16_t*>(to);
  if (type == Type::kFloat32 || type == Type::kInt32) {
    Copy(to, from, 4 * count);
  } else if (type == Type::kBfloat16) {
    for (int64_t i = 0; i < count; ++i) halves[i] = ToBfloat16(from[i]);
  } else {
    for (int64_t i = NarrowFloat16(isa, halves, from, count); i < count; ++i) {
      halves[i] = ToFloat16(from[i]);
    }
  }
}

}  // namespace jaxops
