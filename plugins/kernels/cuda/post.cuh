// POST alone: each thread mixes N columns of one token.
#pragma once

#include "kernels/cuda/streams.cuh"

namespace mhc::cuda {

// The only launch of an op that has neither a PRE nor a head.
template <class D, int N>
struct PostKernel : PlainKernel {
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerToken = CeilDiv(D::kH, kThreads* N);
  struct Shared {};

  static MHC_DEVICE void Main(const Call& call) {
    hw::AwaitPreviousKernel();
    const Token token = blockIdx.x / kBlocksPerToken;
    const int column = (blockIdx.x % kBlocksPerToken * kThreads + threadIdx.x) * N;
    if (column >= D::kH) return;
    Inputs<D, N> inputs;
    inputs.Load(call, token, column);
    inputs.Mixed(call).Store(call.residual_out, token, column);
  }
};

}  // namespace mhc::cuda
