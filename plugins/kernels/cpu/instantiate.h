// The routines of one size, for the instruction set being compiled.
#pragma once

#include "kernels/cpu/gates.h"
#include "kernels/cpu/project.h"
#include "kernels/cpu/streams.h"

#define MHC_PASTE(a, b) a##b
#define MHC_ROUTINES_OF(isa) MHC_PASTE(kRoutines_, isa)

namespace mhc::cpu {
namespace {

template <int M, int H, DType kDType>
constexpr Routines Instantiate() {
  static_assert(M <= kMaxStreams && kLanes <= kMaxLanes);
  return {{M, H, kDType}, kLanes,   Mix<M, kDType>,      Pack<M, kDType>,
          Project,        Gates<M>, Collapse<M, kDType>, Normalise<kDType>};
}

}  // namespace
}  // namespace mhc::cpu
