// The routines of one size, for the instruction set being compiled.
#pragma once

#include "kernels/cpu/gates.h"
#include "kernels/cpu/reduce.h"
#include "kernels/cpu/streams.h"

#define MHC_PASTE(a, b) a##b
#define MHC_ROUTINES_OF(isa) MHC_PASTE(kRoutines_, isa)

namespace mhc::cpu {
namespace {

template <int M, class... Programs>
constexpr bool AnyStatic(gates::List<Programs...>) {
  return (... || (Programs::kM == M && Programs::kStatic));
}

// Returns the table of one size's routines. `Programs` lists the library's generated gates.
template <int M, int H, DType kDType, class Programs>
constexpr Routines Instantiate() {
  static_assert(M <= kMaxStreams && kLanes <= kMaxLanes);
  decltype(Routines::mix_and_collapse) mix_and_collapse = nullptr;
  if constexpr (AnyStatic<M>(Programs{})) mix_and_collapse = MixAndCollapse<M, H, kDType>;
  return {{M, H, kDType},     kLanes,
          kSliceTokens,       PlanReduction<M, Programs>,
          Mix<M, H, kDType>,  Reduce<M, H, kDType, Programs>,
          Gates<M, Programs>, Collapse<M, H, kDType>,
          mix_and_collapse,   Normalise<H, kDType>};
}

}  // namespace
}  // namespace mhc::cpu
