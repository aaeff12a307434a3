// Turns stored numbers into fp32 vectors, exactly, for the instruction set being compiled.
//
// Each kind of code has:
//   kBits                the size of one number
//   kFactor              what decoded numbers must still be multiplied by
//   Decode(from, out)    a unit of numbers, in the order that is cheapest to reach
//   Arrange(from, out)   a unit of floats, in that same order
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/linear/routines.h"

namespace mhc::linear {
namespace {

using namespace cpu;

constexpr int kUnit = 32;                 // numbers that are decoded at a time
constexpr int kVectors = kUnit / kLanes;  // in a unit

struct InOrder {
  static constexpr float kFactor = 1;
  static MHC_INLINE void Arrange(const void* from, Vec* out) {
    MHC_UNROLL
    for (int v = 0; v < kVectors; ++v) out[v] = Read<Vec>(static_cast<const Vec*>(from) + v);
  }
};

struct Fp32 : InOrder {
  static constexpr int kBits = 32;
  static MHC_INLINE void Decode(const uint8_t* from, Vec* out) { Arrange(from, out); }
};

struct Bf16 : InOrder {
  static constexpr int kBits = 16;
  static MHC_INLINE void Decode(const uint8_t* from, Vec* out) {
    MHC_UNROLL
    for (int v = 0; v < kVectors; ++v) out[v] = Vec(Widen(Read<Halves>(from + 2 * kLanes * v)));
  }
};

struct Fp16 : InOrder {
  static constexpr int kBits = 16;
  static MHC_INLINE void Decode(const uint8_t* from, Vec* out) {
    MHC_UNROLL
    for (int v = 0; v < kVectors; ++v) out[v] = FromFp16(Read<Halves>(from + 2 * kLanes * v));
  }
};

// An e4m3 number's bits, moved into an fp16, give 1/256 of it, even if it is subnormal. The two
// codes for NaN would give ±480, so the exporter refuses them.
struct Fp8 : InOrder {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 256;
  static constexpr int16_t kKept = ~0x4000;  // all but the second copy of the sign

  static MHC_INLINE void Decode(const uint8_t* from, Vec* out) {
#if defined(MHC_ISA_avx512)
    const __m512i words =
        _mm512_slli_epi16(_mm512_cvtepi8_epi16(Read<__m256i>(from)), 7) & _mm512_set1_epi16(kKept);
    out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(words));
    out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(words, 1));
#elif defined(MHC_ISA_avx2)
    MHC_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const __m256i words =
          _mm256_slli_epi16(_mm256_cvtepi8_epi16(Read<__m128i>(from + kLanes * v)), 7) &
          _mm256_set1_epi16(kKept);
      out[v] = _mm256_cvtph_ps(_mm256_castsi256_si128(words));
      out[v + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(words, 1));
    }
#elif defined(MHC_ISA_neon)
    MHC_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const float16x8_t words = vreinterpretq_f16_s16(
          vandq_s16(vshll_n_s8(Read<int8x8_t>(from + kLanes * v), 7), vdupq_n_s16(kKept)));
      out[v] = vcvt_f32_f16(vget_low_f16(words));
      out[v + 1] = vcvt_high_f32_f16(words);
    }
#else
    for (int v = 0; v < kVectors; ++v) {
      out[v] = FromFp16(Halves{static_cast<uint16_t>(static_cast<int8_t>(from[v]) * 128 & kKept)});
    }
#endif
  }
};

#if defined(MHC_ISA_avx2)
// A faster way for AMD's CPUs, which convert fp16 slowly and multiply subnormals at full speed.
// The bits, moved into an fp32, give 2^-120 of the number, so x is raised by 2^64 to meet them.
// That takes any x whose square fp32 holds. Vector v has the numbers v, v + 4, v + 8 and so on.
struct TinyFp8 {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 0x1p56;

  static bool Suits() {
    constexpr unsigned kSubnormalsAsZero = 1 << 6;  // a session can be set to do that
    return __builtin_cpu_is("amd") && !(_mm_getcsr() & kSubnormalsAsZero);
  }
  static MHC_INLINE void Decode(const uint8_t* from, Vec* out) {
    const __m256i bytes = Read<__m256i>(from);
    const Bits even = Bits(_mm256_maddubs_epi16(_mm256_set1_epi16(16), bytes)) & 0x87f087f0;
    const Bits odd = Bits(_mm256_srai_epi16(bytes, 4)) & 0x87f087f0;
    out[0] = Vec(even << 16), out[2] = Vec(even & 0xffff0000);
    out[1] = Vec(odd << 16), out[3] = Vec(odd & 0xffff0000);
  }
  static MHC_INLINE void Arrange(const float* from, Vec* out) {
    Vec fours[4];
    MHC_UNROLL
    for (int i = 0; i < 4; ++i) {
      fours[i] = _mm256_set_m128(Read<Four>(from + 16 + 4 * i), Read<Four>(from + 4 * i)) * 0x1p64f;
    }
    const Vec a = _mm256_unpacklo_ps(fours[0], fours[1]),
              b = _mm256_unpacklo_ps(fours[2], fours[3]);
    const Vec c = _mm256_unpackhi_ps(fours[0], fours[1]),
              d = _mm256_unpackhi_ps(fours[2], fours[3]);
    out[0] = _mm256_shuffle_ps(a, b, 0x44), out[1] = _mm256_shuffle_ps(a, b, 0xee);
    out[2] = _mm256_shuffle_ps(c, d, 0x44), out[3] = _mm256_shuffle_ps(c, d, 0xee);
  }
};
#endif

constexpr float kFp4[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
// The two bytes of each of those as a bf16.
constexpr uint8_t kFp4High[] = {0x00, 0x3f, 0x3f, 0x3f, 0x40, 0x40, 0x40, 0x40,
                                0x80, 0xbf, 0xbf, 0xbf, 0xc0, 0xc0, 0xc0, 0xc0};
constexpr uint8_t kFp4Low[] = {0x00, 0x00, 0x80, 0xc0, 0x00, 0x40, 0x80, 0xc0,
                               0x00, 0x00, 0x80, 0xc0, 0x00, 0x40, 0x80, 0xc0};

struct Fp4 : InOrder {
  static constexpr int kBits = 4;

#if defined(MHC_ISA_avx512)
  // The even numbers, then the odd ones.
  static MHC_INLINE void Decode(const uint8_t* from, Vec* out, Vec table = Read<Vec>(kFp4)) {
    const __m512i bytes = _mm512_cvtepu8_epi32(Read<__m128i>(from));
    out[0] = _mm512_permutexvar_ps(bytes, table);
    out[1] = _mm512_permutexvar_ps(_mm512_srli_epi32(bytes, 4), table);
  }
  static MHC_INLINE void Arrange(const float* from, Vec* out) {
    constexpr Ints kEven = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    const Vec a = Read<Vec>(from), b = Read<Vec>(from + kLanes);
    out[0] = _mm512_permutex2var_ps(a, __m512i(kEven), b);
    out[1] = _mm512_permutex2var_ps(a, __m512i(kEven + 1), b);
  }
#elif defined(MHC_ISA_avx2)
  // Of each 16 numbers: 0 4 8 12 1 5 9 13, then 2 6 10 14 3 7 11 15.
  static MHC_INLINE void Decode(const uint8_t* from, Vec* out) {
    const auto twice = [](const uint8_t* bytes)
                           MHC_LAMBDA { return _mm256_broadcastsi128_si256(Read<__m128i>(bytes)); };
    const __m256i codes = __m256i(Bits(twice(from)) >> Bits{0, 0, 0, 0, 4, 4, 4, 4} & 0x0f0f0f0f);
    const __m256i low = _mm256_shuffle_epi8(twice(kFp4Low), codes);
    const __m256i high = _mm256_shuffle_epi8(twice(kFp4High), codes);
    const Bits a = Bits(_mm256_unpacklo_epi8(low, high)), b = Bits(_mm256_unpackhi_epi8(low, high));
    out[0] = Vec(a << 16), out[1] = Vec(a & 0xffff0000);
    out[2] = Vec(b << 16), out[3] = Vec(b & 0xffff0000);
  }
  static MHC_INLINE void Arrange(const float* from, Vec* out) {
    const __m256i places = _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7);
    MHC_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const Vec a = Read<Vec>(from + kLanes * v), b = Read<Vec>(from + kLanes * (v + 1));
      out[v] = _mm256_permutevar8x32_ps(_mm256_shuffle_ps(a, b, 0x44), places);
      out[v + 1] = _mm256_permutevar8x32_ps(_mm256_shuffle_ps(a, b, 0xee), places);
    }
  }
#elif defined(MHC_ISA_neon)
  static MHC_INLINE void Decode(const uint8_t* from, Vec* out) {
    const uint8x16_t bytes = vld1q_u8(from);
    const uint8x16x2_t codes = vzipq_u8(vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8(bytes, 4));
    MHC_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint8x16x2_t words = vzipq_u8(vqtbl1q_u8(vld1q_u8(kFp4Low), codes.val[half]),
                                          vqtbl1q_u8(vld1q_u8(kFp4High), codes.val[half]));
      MHC_UNROLL
      for (int part = 0; part < 2; ++part) {
        const uint16x8_t eight = vreinterpretq_u16_u8(words.val[part]);
        out[4 * half + 2 * part] = Vec(vshll_n_u16(vget_low_u16(eight), 16));
        out[4 * half + 2 * part + 1] = Vec(vshll_high_n_u16(eight, 16));
      }
    }
  }
#else
  static MHC_INLINE void Decode(const uint8_t* from, Vec* out) {
    for (int v = 0; v < kVectors; ++v) out[v] = Vec{kFp4[from[v / 2] >> v % 2 * 4 & 15]};
  }
#endif
};

// Decodes a unit, and multiplies it by `scale` and the code's own factor.
template <class Code>
MHC_INLINE void DecodeScaled(const uint8_t* from, float scale, Vec* out) {
#if defined(MHC_ISA_avx512)
  // Scaling the table of 16 numbers takes one multiplication for the whole unit.
  if constexpr (Code::kBits == 4) return Code::Decode(from, out, Read<Vec>(kFp4) * scale);
#endif
  Code::Decode(from, out);
  MHC_UNROLL
  for (int v = 0; v < kVectors; ++v) out[v] *= scale * Code::kFactor;
}

// Each kind of scale has the size of one in bytes, and At(scales, index).
struct NoScale {
  static constexpr int kBytes = 0;
  static MHC_INLINE float At(const uint8_t*, int64_t) { return 1; }
};

struct FloatScale {
  static constexpr int kBytes = 4;
  static MHC_INLINE float At(const uint8_t* scales, int64_t index) {
    return Read<float>(scales + kBytes * index);
  }
};

struct Powers {
  uint32_t bits[256] = {};
  constexpr Powers() {
    for (uint32_t byte = 1; byte < 255; ++byte) bits[byte] = byte << 23;
    bits[0] = 1 << 22, bits[255] = 0x7fc00000;  // 2^-127, and NaN
  }
};
constexpr Powers kPowers;

struct PowerScale {
  static constexpr int kBytes = 1;
  static MHC_INLINE float At(const uint8_t* scales, int64_t index) {
    return Read<float>(kPowers.bits + scales[index]);
  }
};

}  // namespace
}  // namespace mhc::linear
