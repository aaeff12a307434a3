// Elementary functions of a vector, to a few units in the last place.
#pragma once

#include "kernels/cpu/simd.h"

namespace mhc::cpu {
namespace {

constexpr float kLn2 = 0.693147180559945f;

// Returns exp(min(x, most)), which by default saturates near the largest float. NaN stays NaN.
inline Vec Exp(Vec x, float most = 88.7f) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer in the low bits
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  x = Min(Splat(most), Max(Splat(-104.5f), x));
  const Vec shifted = Fma(x, Splat(1 / kLn2), Splat(kRounder)), n = shifted - kRounder;
  const Vec r = Fma(n, Splat(-kLn2Low), Fma(n, Splat(-kLn2High), x));
  static constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Vec series = Splat(1 / 5040.f);
#pragma GCC unroll 7
  for (float coefficient : kTaylor) series = Fma(series, r, Splat(coefficient));
  // 2^n in two factors, so that the result can be subnormal.
  const Bits whole = Bits(shifted) - Bits(Splat(kRounder)), half = Bits(Ints(whole) >> 1);
  return series * Vec((half + 127) << 23) * Vec((whole - half + 127) << 23);
}

// Returns the logarithm of a normal, positive x. NaN stays NaN.
inline Vec Log(Vec x) {
  // x = 2^n · f with f in [√½, √2), and log f = 2 artanh((f − 1) / (f + 1)).
  const Ints n = Ints(Bits(x) - Bits(Splat(0.70710678f))) >> 23;
  const Vec f = Vec(Bits(x) - (Bits(n) << 23)), s = (f - 1) / (f + 1);
  static constexpr float kTaylor[] = {2 / 7.f, 2 / 5.f, 2 / 3.f, 2};
  Vec series = Splat(2 / 9.f);
#pragma GCC unroll 4
  for (float coefficient : kTaylor) series = Fma(series, s * s, Splat(coefficient));
  return x == x ? Fma(__builtin_convertvector(n, Vec), Splat(kLn2), series * s) : x;
}

inline Vec Sigmoid(Vec x) { return 1 / (1 + Exp(-x)); }

}  // namespace
}  // namespace mhc::cpu
