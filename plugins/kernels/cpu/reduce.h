// The main loop of every op that has gates: POST, and the sums along H.
//
// A tile goes through one panel at a time. POST writes the panel of R', which then lies in L2, and
// each of its slices is projected. Meanwhile what comes next is prefetched.
#pragma once

#include "kernels/cpu/project.h"
#include "kernels/cpu/streams.h"
#include "kernels/gates/program.h"

namespace mhc::cpu {
namespace {

// At this width, the copy of a slice and a block of `fn` about fill L1, and the
// panel of a tile that is prefetched fits L2 beside the one in use.
constexpr int kPanelColumns = kSliceTokens == kGroup ? 1024 : 640;

// Panels begin at multiples of this: whole pairs of vectors, and whole cache lines.
constexpr int kPanelUnit = 2 * kMaxLanes;

// Returns a panel's columns. Panels are of like width, so H's last vector lies within the last.
template <int H>
Panel PanelAt(int index, int panels) {
  constexpr int kUnits = CeilDiv(H, kPanelUnit);
  return {index * kUnits / panels * kPanelUnit,
          static_cast<int>(Clamp((index + 1) * kUnits / panels * kPanelUnit, 0, H))};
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
  // A HEAD whose sums fit one block reads its input directly, with no panels.
  const bool direct =
      variant.stage == Stage::kHead && !variant.has_post && !variant.program && M <= kDirectRows;
  if (reduction->rows && !direct) {
    reduction->panels = h > kPanelColumns * 3 / 2 ? CeilDiv(h, kPanelColumns) : 1;
    reduction->width = CeilDiv(CeilDiv(h, kPanelUnit), reduction->panels) * kPanelUnit;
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

// Where one panel of a tile's R' lies.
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
template <int M, int H, DType kDType, bool kCentred>
void ReduceSlices(const Call& call, const Reduction& reduction, const Pass& pass,
                  const float (*pivots)[kTile]) {
  using Element = typename Storage<kDType>::Element;
  static constexpr decltype(&Project<1, M, H, kDType, kCentred>) kByTokens[] = {
      Project<1, M, H, kDType, kCentred>, Project<2, M, H, kDType, kCentred>,
      Project<3, M, H, kDType, kCentred>, Project<4, M, H, kDType, kCentred>,
      Project<kSliceTokens, M, H, kDType, kCentred>};
  Lookahead<M, H, Element> lookahead(call, pass.scratch);
  const Tile tile = pass.tile;
  float* const spare = pass.scratch + kSliceTokens * reduction.width;
  const int stride = pass.sums.stride;
  const int skip = reduction.diagonal ? M : 1;  // from one of a stream's rows to the next
  const int rows = reduction.rows / skip;
  const int64_t fn_stride = int64_t{skip} * M * H;
  const auto weights = [&](int64_t j, int column) {
    return call.fn + (reduction.diagonal ? j * M + j : j) * H + column;
  };
  for (int index = 0; index < reduction.panels; ++index) {
    const Panel panel = PanelAt<H>(index, reduction.panels);
    const auto mixed = MixTile<M, H, kDType>(call, tile, panel, spare);
    if (pass.prefetch == Prefetch::kStreams) {
      // The tile's next panel follows, or else the next tile's first.
      const int64_t first = panel.end < H ? tile.first : tile.first + tile.count;
      lookahead.ExpectStreams(first, Clamp(first + tile.count, 0, call.tokens), panel.end % H);
    }
    // All tokens of the tile take a stream in turn, so its part of `fn` comes into L2 once.
    for (int j = 0; j < M; ++j) {
      const int row = reduction.diagonal ? j : 0, group = reduction.groups == 1 ? 0 : j;
      if (pass.prefetch == Prefetch::kWeights) {
        const float* next = j + 1 < M ? weights(j + 1, panel.begin) : weights(0, panel.end % H);
        lookahead.ExpectWeights(next, fn_stride, rows);
      }
      for (int t = 0, tokens; t < tile.count; t += tokens) {
        tokens = tile.count - t >= kSliceTokens ? kSliceTokens : Clamp(tile.count - t, 1, kGroup);
        float* const sums = pass.sums.data + t;
        const Block block{
            weights(j, panel.begin), fn_stride, rows, {sums + row * stride, skip * stride}};
        const Slice<Element> slice{mixed.data + t * mixed.token_stride + j * mixed.stream_stride,
                                   mixed.token_stride,
                                   panel.end - panel.begin,
                                   pivots[j] + t,
                                   sums + (reduction.rows + group) * stride,
                                   pass.scratch};
        kByTokens[Clamp(tokens - 1, 0, kGroup)](block, slice, lookahead);
      }
    }
  }
}

// Takes the sums of a pass with no panels, running along a few tokens at a time.
template <int M, int H, DType kDType>
void ReduceDirect(const Call& call, const Reduction& reduction, const Pass& pass) {
  static constexpr decltype(&ProjectDirect<1, M, H, kDType>) kByTokens[] = {
      ProjectDirect<1, M, H, kDType>, ProjectDirect<2, M, H, kDType>,
      ProjectDirect<Clamp(3, 1, kDirectTokens), M, H, kDType>,
      ProjectDirect<kDirectTokens, M, H, kDType>};
  const auto* streams = static_cast<const typename Storage<kDType>::Element*>(call.residual);
  for (int t = 0; t < pass.tile.count; t += kDirectTokens) {
    const Block block{call.fn, M * H, reduction.rows, {pass.sums.data + t, pass.sums.stride}};
    const auto project = kByTokens[Clamp(pass.tile.count - t, 1, kDirectTokens) - 1];
    project(block, streams + (pass.tile.first + t) * M * H);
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
    if (!reduction.panels) return ReduceDirect<M, H, kDType>(call, reduction, pass);
  }
  float pivots[M][kTile] = {};
  if constexpr (AnyCentred<M>(Programs{})) {
    const auto find = !call.variant.has_post  ? FindPivots<M, H, kDType, Post::kNone>
                      : call.variant.has_comb ? FindPivots<M, H, kDType, Post::kComb>
                                              : FindPivots<M, H, kDType, Post::kIdentity>;
    if (reduction.centred) find(call, reduction.groups, pass.tile, pivots);
  }
  ReduceSlices<M, H, kDType, AnyCentred<M>(Programs{})>(call, reduction, pass, pivots);
}

}  // namespace
}  // namespace mhc::cpu
