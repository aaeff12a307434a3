// The routines of one size, for the instruction set being compiled.
#pragma once

#include "kernels/cpu/gates.h"
#include "kernels/cpu/reduce.h"
#include "kernels/cpu/streams.h"

#define MHC_PASTE(a, b) a##b
#define MHC_ROUTINES_OF(isa) MHC_PASTE(kRoutines_, isa)

namespace mhc::cpu {
namespace {

// `Programs` lists the library's generated gates.
template <int M, int H, DType kDType, class Programs>
constexpr Routines Instantiate() {
  static_assert(M <= kMaxStreams && kLanes <= kMaxLanes);
  return {{M, H, kDType},
          kLanes,
          PlanReduction<M, Programs>,
          Mix<M, kDType>,
          Reduce<M, H, kDType, Programs>,
          Gates<M, Programs>,
          Collapse<M, kDType>,
          Normalise<kDType>};
}

}  // namespace
}  // namespace mhc::cpu
