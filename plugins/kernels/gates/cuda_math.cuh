// The operations of a gate program on a GPU. Each thread has a token.
#pragma once

#include "kernels/cuda/hardware.cuh"

namespace mhc::gates {

struct CudaMath {
  using V = float;

  static MHC_DEVICE V Splat(float x) { return x; }
  // One step of Newton's method keeps x times its reciprocal from exceeding 1.
  static MHC_DEVICE V Reciprocal(V x) {
    const V rough = cuda::hw::Reciprocal(x), error = fmaf(-x, rough, 1.0f);
    return error == error ? fmaf(rough, error, rough) : rough;
  }
  static MHC_DEVICE V DivisorScale(V x) {
    return fabsf(x) < 0x1p-100f ? 0x1p32f : fabsf(x) > 0x1p100f ? 0x1p-32f : 1.0f;
  }
  static MHC_DEVICE V Abs(V x) { return fabsf(x); }
  static MHC_DEVICE V Max(V a, V b) { return a > b || a != a ? a : b; }
  static MHC_DEVICE V Min(V a, V b) { return a < b || a != a ? a : b; }
  static MHC_DEVICE V Less(V a, V b) { return a < b ? 1.0f : 0.0f; }
  static MHC_DEVICE V Where(V condition, V a, V b) { return condition != 0 ? a : b; }
  static MHC_DEVICE V Exp(V x) { return expf(x); }
  static MHC_DEVICE V Sigmoid(V x) { return 1 / (1 + expf(-x)); }
  static MHC_DEVICE V Log(V x) { return logf(x); }
  static MHC_DEVICE V Tanh(V x) { return tanhf(x); }
  static MHC_DEVICE V Softplus(V x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }
  static MHC_DEVICE V Sqrt(V x) { return sqrtf(x); }
  static MHC_DEVICE V Erf(V x) { return erff(x); }
  static MHC_DEVICE V Sin(V x) { return sinf(x); }
  static MHC_DEVICE V Cos(V x) { return cosf(x); }
};

}  // namespace mhc::gates
