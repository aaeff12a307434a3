// The operations of a gate program on the CPU. Each lane of a vector is a token.
#pragma once

#include "kernels/cpu/functions.h"

namespace mhc::gates {
namespace {

struct CpuMath {
  using V = cpu::Vec;

  static V Splat(float x) { return cpu::Splat(x); }
  static V Reciprocal(V x) { return 1 / x; }
  static V DivisorScale(V x) {
    return Abs(x) < 0x1p-100f ? Splat(0x1p32f) : Abs(x) > 0x1p100f ? Splat(0x1p-32f) : Splat(1);
  }
  static V Abs(V x) { return V(cpu::Bits(x) & 0x7fffffffu); }
  static V Max(V a, V b) { return b == b ? cpu::Max(b, a) : b; }
  static V Min(V a, V b) { return b == b ? cpu::Min(b, a) : b; }
  static V Less(V a, V b) { return a < b ? Splat(1) : V{}; }
  static V Where(V condition, V a, V b) { return condition != 0 ? a : b; }
  static V Exp(V x) { return cpu::Exp(x, 89); }
  static V Sigmoid(V x) { return 1 / (1 + Exp(-x)); }

  static V Log(V x) {
    const auto subnormal = x < 0x1p-126f;
    const V finite = subnormal ? cpu::Log(x * 0x1p24f) - 16.6355323f : cpu::Log(x);
    const V special = x == 0 ? Splat(-__builtin_inff()) : x < 0 ? Splat(__builtin_nanf("")) : x;
    return (x > 0) & (x < __builtin_inff()) ? finite : special;
  }

  static V Tanh(V x) {
    // Near 0 the exponential form cancels, and the series does not.
    const V s = x * x;
    const V series =
        x + x * s * (-1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f))));
    return s < 0.0625f ? series : 1 - 2 / (1 + cpu::Exp(2 * x));
  }

  static V Softplus(V x) {
    // log(1 + e), with the part of e that the sum rounds away added back.
    const V e = cpu::Exp(-Abs(x)), sum = 1 + e;
    return Max(x, V{}) + cpu::Log(sum) + (e - (sum - 1)) / sum;
  }

  static V Sqrt(V x) {
    return ByLane(x, [](float one) { return __builtin_sqrtf(one); });
  }
  static V Erf(V x) {
    return ByLane(x, [](float one) { return __builtin_erff(one); });
  }
  static V Sin(V x) {
    return ByLane(x, [](float one) { return __builtin_sinf(one); });
  }
  static V Cos(V x) {
    return ByLane(x, [](float one) { return __builtin_cosf(one); });
  }

 private:
  template <class Function>
  static V ByLane(V x, Function function) {
    for (int lane = 0; lane < cpu::kLanes; ++lane) x[lane] = function(x[lane]);
    return x;
  }
};

}  // namespace
}  // namespace mhc::gates
