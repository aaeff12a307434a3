// POST alone: each thread mixes N columns of one token.
#pragma once

#include "kernels/cuda/streams.cuh"

namespace mhc::cuda {

template <class D, int N>
struct PostKernel {
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerToken = CeilDiv(D::kH, kThreads* N);
  static constexpr int kClusterBlocks = 1;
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
