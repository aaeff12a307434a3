// The main loop of every op that has gates: POST, and the sums along H.
//
// A tile goes through one panel at a time. POST writes the panel of R', which then lies in L2, and
// each of its slices is projected. Runs of a whole page keep the hardware's prefetchers ahead, so
// that prefetching by hand measured no faster.
#pragma once

#include "kernels/cpu/project.h"
#include "kernels/cpu/streams.h"
#include "kernels/gates/program.h"

namespace mhc::cpu {
namespace {

constexpr int kPanelColumns = 1024;   // a slice and a block of `fn` then about fill L1
constexpr int kDirectColumns = 2048;  // where there is no slice

constexpr bool IsDirect(const Variant& variant, int rows) {
  return variant.stage == Stage::kHead && !variant.has_post && !variant.program &&
         rows <= kDirectRows;
}

// The most columns that a panel has.
constexpr int WidestPanel(int h, int panels) {
  return CeilDiv(CeilDiv(h, kPanelUnit), panels) * kPanelUnit;
}

// Routines::plan.
template <int M, class Programs>
bool PlanReduction(const Variant& variant, int h, Reduction* reduction) {
  *reduction = {};
  reduction->groups = 1;
  if (variant.program) {
    const bool known = gates::With<M>(Programs{}, variant.program, [&](auto program) {
      reduction->rows = program.kStatic ? 0 : program.kRows;
      reduction->groups = program.kGroups;
      reduction->centred = program.kCentred;
      reduction->diagonal = program.kDiagonal;
    });
    if (!known) return false;
  } else if (variant.stage == Stage::kPre) {
    reduction->rows = variant.has_comb ? M * (M + 2) : 2 * M;
  } else if (variant.stage == Stage::kHead && variant.gate == Gate::kOwn) {
    reduction->rows = M;
  }
  const bool direct = IsDirect(variant, reduction->rows);
  const int columns = direct ? kDirectColumns : kPanelColumns;
  // Threads share out a large `fn` by panels, and two threads get equal shares.
  const int64_t bytes = reduction->rows * (reduction->diagonal ? 1 : M) * sizeof(float) * h;
  const bool shared = bytes >= 2 * kTaskWeightBytes && h >= 4 * kPanelUnit;
  reduction->panels = h > columns * 3 / 2 || shared ? RoundUp(CeilDiv(h, columns), 2) : 1;
  if (reduction->rows && !direct) {
    const int width = WidestPanel(h, reduction->panels);
    reduction->scratch = kGroup * width;
    reduction->token_scratch = variant.has_post && variant.stage == Stage::kHead ? M * width : 0;
  }
  return true;
}

// Sets pivots[j][t] to a value near the mean of the group that has stream j of token t.
template <int M, int H, DType kDType, Post kPost>
void FindPivots(const Call& call, int groups, Tile tile, float (*pivots)[kTile]) {
  using Source = Streams<M, H, kDType, kPost>;
  for (int t = 0; t < tile.count; ++t) {
    typename Source::Gates gates;
    const Source streams(call, call.residual, call.variant.equal, tile.first + t, &gates);
    float first[M][3];
    for (int k = 0; k < 3; ++k) {
      const int column = Clamp(k, 0, H - 1), lane = column % kLanes;
      streams.Visit(Vec{}, column - lane, [&](int j, Vec value) MHC_LAMBDA {
        first[j][k] = Source::Rounded(value)[lane];
      });
    }
    for (int j = 0; j < M; ++j) {
      const float* own = first[groups == 1 ? 0 : j];
      pivots[j][t] = gates::Pivot(own[0], own[1], own[2]);
    }
  }
}

// One panel of a tile's R'.
template <class Element>
struct Mixed {
  const Element* data;
  int64_t token_stride, stream_stride;
};

// Applies the op's POST to a panel, if it has one. If R' is no output, it goes to `spare`.
template <int M, int H, DType kDType, class Element = typename Storage<kDType>::Element>
Mixed<Element> MixTile(const Call& call, Tile tile, Panel panel, float* spare) {
  if (!call.variant.has_post) {
    const int64_t each = call.variant.equal ? H : M * H;
    return {static_cast<const Element*>(call.residual) + tile.first * each + panel.begin, each,
            call.variant.equal ? 0 : H};
  }
  auto* out = static_cast<Element*>(call.residual_out);
  const int64_t stride = out ? H : panel.end - panel.begin;
  out = out ? out + tile.first * M * H + panel.begin : reinterpret_cast<Element*>(spare);
  for (int t = 0; t < tile.count; ++t) {
    MixPanel<M, H, kDType>(call, tile.first + t, panel, out + t * M * stride, stride);
  }
  return {out, M * stride, stride};
}

// Takes the sums of a pass, slice by slice. pivots[j][t] is subtracted from stream j of token t.
template <int M, int H, DType kDType>
void ReduceSlices(const Call& call, const Reduction& reduction, const Pass& pass,
                  const float (*pivots)[kTile]) {
  static constexpr decltype(&FillSlice<1, H, kDType>) kFill[kGroup] = {
      FillSlice<1, H, kDType>, FillSlice<2, H, kDType>, FillSlice<3, H, kDType>,
      FillSlice<4, H, kDType>};
  static constexpr decltype(&Project<1>) kProject[kGroup] = {Project<1>, Project<2>, Project<3>,
                                                             Project<4>};
  float* const slice = pass.scratch;
  const int stride = pass.sums.stride;
  const int skip = reduction.diagonal ? M : 1;  // from one of a stream's rows to the next
  for (int index = pass.first_panel; index < pass.end_panel; ++index) {
    const Panel panel = PanelsOf(index, index + 1, reduction.panels, H);
    const int length = panel.end - panel.begin;
    const auto mixed = MixTile<M, H, kDType>(call, pass.tile, panel, slice + reduction.scratch);
    // All groups of the tile take a stream in turn, so its part of `fn` comes into L2 once.
    for (int j = 0; j < M; ++j) {
      const int row = reduction.diagonal ? j : 0, group = reduction.groups == 1 ? 0 : j;
      const float* fn = call.fn + (int64_t{row} * M + j) * H + panel.begin;
      for (int t = 0; t < pass.tile.count; t += kGroup) {
        const int tokens = Clamp(pass.tile.count - t, 1, kGroup);
        float* const sums = pass.sums.data + index * pass.panel_offset + t;
        kFill[tokens - 1](mixed.data + t * mixed.token_stride + j * mixed.stream_stride,
                          mixed.token_stride, length, pivots[j] + t, slice,
                          sums + (reduction.rows + group) * stride);
        const Table own{sums + row * stride, skip * stride};
        kProject[tokens - 1]({fn, int64_t{skip} * M * H, reduction.rows / skip, own}, slice,
                             length);
      }
    }
  }
}

// Takes the sums of a pass with no slices, running along a few tokens at a time.
template <int M, int H, DType kDType>
void ReduceDirect(const Call& call, const Reduction& reduction, const Pass& pass) {
  static constexpr decltype(&ProjectDirect<1, M, H, kDType>) kByTokens[] = {
      ProjectDirect<1, M, H, kDType>, ProjectDirect<2, M, H, kDType>,
      ProjectDirect<Clamp(3, 1, kDirectTokens), M, H, kDType>,
      ProjectDirect<kDirectTokens, M, H, kDType>};
  const auto* streams = static_cast<const typename Storage<kDType>::Element*>(call.residual);
  for (int first = 0; first < pass.tile.count; first += kDirectTokens) {
    for (int index = pass.first_panel; index < pass.end_panel; ++index) {
      const Table sums{pass.sums.data + index * pass.panel_offset + first, pass.sums.stride};
      kByTokens[Clamp(pass.tile.count - first, 1, kDirectTokens) - 1](
          {call.fn, M * H, reduction.rows, sums}, PanelsOf(index, index + 1, reduction.panels, H),
          streams + (pass.tile.first + first) * M * H);
    }
  }
}

template <int M, class... Programs>
constexpr bool AnyCentred(gates::List<Programs...>) {
  return (... || (Programs::kM == M && Programs::kCentred));
}

// Routines::reduce. Pivots are found only in a library whose programs need them.
template <int M, int H, DType kDType, class Programs>
void Reduce(const Call& call, const Reduction& reduction, const Pass& pass) {
  if constexpr (M <= kDirectRows) {
    if (IsDirect(call.variant, reduction.rows)) {
      return ReduceDirect<M, H, kDType>(call, reduction, pass);
    }
  }
  float pivots[M][kTile] = {};
  if constexpr (AnyCentred<M>(Programs{})) {
    const auto find = !call.variant.has_post  ? FindPivots<M, H, kDType, Post::kNone>
                      : call.variant.has_comb ? FindPivots<M, H, kDType, Post::kComb>
                                              : FindPivots<M, H, kDType, Post::kIdentity>;
    if (reduction.centred) find(call, reduction.groups, pass.tile, pivots);
  }
  ReduceSlices<M, H, kDType>(call, reduction, pass, pivots);
}

}  // namespace
}  // namespace mhc::cpu
