// The standard one-launch kernel of ../cluster.cuh, in other shapes. With kPaired, two blocks of
// different clusters share a processor, so that one moves memory while the other waits for its
// sums.
#pragma once

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/schedule.h"

namespace mhc::cuda {

// S has the fields of `Lockstep` in mhc_export/codegen/cuda_candidates.py.
template <class D, class S>
struct LockstepKernel : ClusterKernel<D, S::kBlocks, S::kPaired> {
  using Base = ClusterKernel<D, S::kBlocks, S::kPaired>;
  static_assert(Base::kExists);
  static constexpr bool kNeedsSm90 = true;
  static constexpr int kTeamsPerRun = 1;

  static Runs Divide(int64_t tokens, int teams) { return ClusterRuns(tokens, teams); }

  static MHC_DEVICE void Main(const Call& call, Runs runs, void* workspace) {
    Base::Main(call, {runs, false, S::kPrefetch, static_cast<float*>(workspace)});
  }
};

}  // namespace mhc::cuda
