// A vector of floats for the instruction set that MHC_ISA_* selects.
//
// This header and those that include it are compiled once for each instruction set. Everything in
// them has internal linkage and calls no inline function of the standard library: otherwise the
// linker could hand an AVX-512 copy to code that runs on an older CPU.
#pragma once

#include <cstdint>

#if defined(MHC_ISA_avx512) || defined(MHC_ISA_avx2)
#include <immintrin.h>
#elif defined(MHC_ISA_neon)
#include <arm_neon.h>
#endif

#define MHC_INLINE inline __attribute__((always_inline))
#define MHC_LAMBDA __attribute__((always_inline))

namespace mhc::cpu {
namespace {

#if defined(MHC_ISA_avx512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(MHC_ISA_avx2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(MHC_ISA_neon)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 1, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Four = float __attribute__((vector_size(16)));

template <class V>
MHC_INLINE V Read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
MHC_INLINE void Write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// This is only a hint, so the address need not be valid.
MHC_INLINE void FetchToL2(const void* address) { __builtin_prefetch(address, 0, 2); }

MHC_INLINE Vec Splat(float value) { return value - Vec{}; }

// Keeps the compiler from loading a value again for each instruction that uses it.
MHC_INLINE Vec InRegister(Vec value) {
#if defined(MHC_ISA_avx512) || defined(MHC_ISA_avx2)
  asm("" : "+v"(value));
#endif
  return value;
}

// Makes the compiler read memory through this pointer, though it knows what was written there.
template <class T>
MHC_INLINE const T* InMemory(const T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Each instruction set defines:
//   Fma(a, b, c)       a · b + c
//   Sums(a, b, c, d)   the sum of each argument's lanes, all four added in the same order
//   Widen, Narrow      between 16-bit words and the upper halves of 32-bit ones
//   FromFp16, ToFp16   rounding to nearest even
#if defined(MHC_ISA_avx512)

MHC_INLINE Vec Fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
MHC_INLINE Four Sums(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xee);
  const Vec cd = _mm512_shuffle_ps(c, d, 0x44) + _mm512_shuffle_ps(c, d, 0xee);
  const Vec all = _mm512_shuffle_ps(ab, cd, 0x88) + _mm512_shuffle_ps(ab, cd, 0xdd);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}
MHC_INLINE Bits Widen(Halves words) {
  constexpr Bits kPlaces = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Bits(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(kPlaces << 16),
                                             _mm512_castsi256_si512(__m256i(words))));
}
MHC_INLINE Halves Narrow(Bits bits) {
  constexpr Halves kPlaces = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  return Halves(_mm512_castsi512_si256(
      _mm512_permutexvar_epi16(_mm512_castsi256_si512(__m256i(kPlaces)), __m512i(bits))));
}
MHC_INLINE Vec FromFp16(Halves words) { return _mm512_cvtph_ps(__m256i(words)); }
MHC_INLINE Halves ToFp16(Vec value) {
  return Halves(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(MHC_ISA_avx2)

MHC_INLINE Vec Fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
MHC_INLINE Four Sums(Vec a, Vec b, Vec c, Vec d) {
  const Vec all = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}
MHC_INLINE Bits Widen(Halves words) {
  // A load fills both halves of the register for free, which leaves one shuffle within each.
  constexpr Bits kPlaces = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(words)), __m256i(kPlaces)));
}
MHC_INLINE Halves Narrow(Bits bits) {
  const __m256i low = __m256i(bits >> 16);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
MHC_INLINE Vec FromFp16(Halves words) { return _mm256_cvtph_ps(__m128i(words)); }
MHC_INLINE Halves ToFp16(Vec value) {
  return Halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(MHC_ISA_neon)

MHC_INLINE Vec Fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
MHC_INLINE Four Sums(Vec a, Vec b, Vec c, Vec d) {
  return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}
MHC_INLINE Bits Widen(Halves words) { return vshll_n_u16(words, 16); }
MHC_INLINE Halves Narrow(Bits bits) { return vshrn_n_u32(bits, 16); }
MHC_INLINE Vec FromFp16(Halves words) { return vcvt_f32_f16(vreinterpret_f16_u16(words)); }
MHC_INLINE Halves ToFp16(Vec value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }

#else

MHC_INLINE Vec Fma(Vec a, Vec b, Vec c) { return a * b + c; }
MHC_INLINE Four Sums(Vec a, Vec b, Vec c, Vec d) { return Four{a[0], b[0], c[0], d[0]}; }
MHC_INLINE Bits Widen(Halves words) { return Bits{uint32_t{words[0]} << 16}; }
MHC_INLINE Halves Narrow(Bits bits) { return Halves{static_cast<uint16_t>(bits[0] >> 16)}; }
inline Vec FromFp16(Halves words) {
  const uint32_t magnitude = words[0] & 0x7fffu, sign = (words[0] & 0x8000u) << 16;
  if (magnitude < 0x400) return Vec(Bits(Splat(magnitude * 0x1p-24f)) | sign);  // subnormal
  return Vec(Bits{sign | ((magnitude << 13) + ((magnitude < 0x7c00 ? 112u : 224u) << 23))});
}
inline Halves ToFp16(Vec value) {
  const uint32_t bits = Bits(value)[0], magnitude = bits & 0x7fffffff;
  uint32_t word = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;  // NaN, or too large
  if (magnitude < 113u << 23) {  // subnormal: next to 0.5, fp32 has their spacing of 2^-24
    word = Bits(Vec(Bits{magnitude}) + 0.5f)[0] & 0x7ff;
  } else if (magnitude < 143u << 23) {
    word = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  return Halves{static_cast<uint16_t>(word | (bits >> 16 & 0x8000))};
}

#endif

MHC_INLINE float Sum(Vec value) { return Sums(value, Vec{}, Vec{}, Vec{})[0]; }
MHC_INLINE Vec Max(Vec a, Vec b) { return a > b ? a : b; }  // `b` if either is NaN
MHC_INLINE Vec Min(Vec a, Vec b) { return a < b ? a : b; }

// Returns `value` with its first `count` lanes zeroed.
MHC_INLINE Vec DropLanes(Vec value, int count) {
  static constexpr int32_t kPlaces[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Vec(Ints(value) & (Read<Ints>(kPlaces) >= count));
}

}  // namespace
}  // namespace mhc::cpu
