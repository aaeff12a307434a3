// The main loop of every op that has gates: POST, and the sums along H.
//
// A *step* is one panel of one group of tokens. It is first packed (read, mixed by POST, written
// out, and kept in fp32), and then projected. Packing waits for memory and projecting for
// arithmetic, so where it pays, each step is packed from inside the projection of the one before.
#pragma once

#include "kernels/cpu/project.h"
#include "kernels/cpu/streams.h"
#include "kernels/gates/program.h"

namespace mhc::cpu {
namespace {

// Columns of a panel, over all streams: two packed steps and a block of `fn` then about fill L1.
constexpr int kPanelColumns = 1024;
constexpr int kLeastColumns = 128;    // of each stream; shorter runs starve the prefetchers
constexpr int kDirectColumns = 2048;  // of each stream, where nothing is packed

constexpr bool IsDirect(const Variant& variant, int rows) {
  return variant.stage == Stage::kHead && !variant.has_post && !variant.program &&
         rows <= kDirectRows;
}

// The floats of one packed step.
constexpr int PackedLength(int m, int h, int panels) {
  return m * CeilDiv(CeilDiv(h, kLanes), panels) * kGroup * kLanes;
}

// Routines::plan.
template <int M, class Programs>
bool PlanReduction(const Variant& variant, int h, Reduction* reduction) {
  *reduction = {0, 1, false, 0, 0};
  if (variant.program) {
    const bool known = gates::With<M>(Programs{}, variant.program, [&](auto program) {
      *reduction = {program.kRows, program.kGroups, program.kCentred, 0, 0};
    });
    if (!known) return false;
  } else if (variant.stage == Stage::kPre) {
    reduction->rows = variant.has_comb ? M * (M + 2) : 2 * M;
  } else if (variant.stage == Stage::kHead && variant.gate == Gate::kOwn) {
    reduction->rows = M;
  }
  const bool direct = IsDirect(variant, reduction->rows);
  const int columns =
      direct ? kDirectColumns : Clamp(kPanelColumns / M, kLeastColumns, kPanelColumns);
  const int panels = CeilDiv(h, columns);
  reduction->panels = panels == 1 ? 1 : RoundUp(panels, 2);  // two threads get equal shares
  reduction->scratch = direct ? 0 : 2 * PackedLength(M, h, reduction->panels) + kTile * M;
  return true;
}

// How far on the next packer works, if its memory should be prefetched.
struct Ahead {
  bool wanted;
  int64_t tokens, columns;
};
constexpr int kLineBytes = 64;

// Packs one token's part of a step, a vector of each stream at a time.
// kAside is for use inside a projection: the streams are distinct, and R' is an output if any.
template <int M, DType kDType, Post kPost, bool kCentred, bool kAside>
class Packer {
 public:
  using Stored = Storage<kDType>;

  MHC_INLINE Packer(const Call& call, int h, int64_t token, Panel panel, Ahead ahead,
                    const float* pivots, float* packed)
      : streams_(call, call.residual, !kAside && call.variant.equal, h, token),
        out_(static_cast<typename Stored::Element*>(call.residual_out)),
        ahead_(ahead),
        pivots_(pivots),
        packed_(packed),
        h_(h),
        column_(panel.begin),
        end_(panel.end),
        stride_(RoundUp(panel.end - panel.begin, kLanes) * kGroup) {
    if (writes()) out_ += token * M * h;
  }

  // Packs the next whole vector, if there is one.
  MHC_INLINE void Advance() {
    if (column_ + kLanes > end_) return;
    if (ahead_.wanted) Prefetch();
    Pack(column_, 0);
    column_ += kLanes, packed_ += kGroup * kLanes;
  }

  // The columns that are left.
  MHC_INLINE Panel rest() const { return {static_cast<int>(column_), static_cast<int>(end_)}; }

  // Packs from column `from` to the end.
  MHC_INLINE void Finish(int from) {
    packed_ += (from - column_) * kGroup, column_ = from;
    while (column_ + kLanes <= end_) Advance();
    if (column_ < end_) Pack(end_ - kLanes, column_ + kLanes - end_);
  }

 private:
  MHC_INLINE bool writes() const { return kPost != Post::kNone && (kAside || out_); }

  // Asks for the cache lines that the next packer will need at this point.
  MHC_INLINE void Prefetch() const {
    if (column_ * sizeof *out_ % kLineBytes) return;
    const int64_t column = column_ + ahead_.columns;
    streams_.Prefetch(ahead_.tokens * h_, column);
    if (!writes()) return;
#pragma GCC unroll 16
    for (int j = 0; j < M; ++j) FetchToL2(out_ + (ahead_.tokens * M + j) * h_ + column);
  }

  MHC_INLINE void Pack(int64_t column, int repeated) const {
    streams_.Visit(column, [&](int64_t j, Vec exact, Vec rounded) MHC_LAMBDA {
      if (writes()) Stored::Store(out_ + j * h_ + column, exact);
      if constexpr (kCentred) rounded -= pivots_[j];
      Write(packed_ + j * stride_, repeated ? DropLanes(rounded, repeated) : rounded);
    });
  }

  const Streams<M, kDType, kPost, !kAside> streams_;
  typename Stored::Element* out_;
  const Ahead ahead_;
  const float* pivots_;
  float* packed_;
  int64_t h_, column_, end_, stride_;
};

// Takes the sums of a pass, through packed steps.
template <int M, int H, DType kDType, Post kPost, bool kCentred>
class Pipeline {
 public:
  static void Run(const Call& call, const Reduction& reduction, const Pass& pass) {
    Pipeline(call, reduction, pass).Walk();
  }

 private:
  struct Step {
    int panel_index, first;  // `first` counts tokens within the tile
    int count;               // 0 after the last step
    Panel panel;
    float* packed;
  };

  // Overlapping needs registers for POST beside a block's sums, and room in L1 for two packed
  // steps. There is room if H floats are a multiple of 4 KiB, as in released models: runs of `fn`
  // then fall on the same few sets, and evict only each other. At other H it measured no faster.
  static constexpr bool kOverlaps =
      kRegisters >= 32 && (kPost != Post::kComb || M <= 8) && H % 1024 == 0;

  Pipeline(const Call& call, const Reduction& reduction, const Pass& pass)
      : call_(call), reduction_(reduction), pass_(pass) {}

  void Walk() {
    float* spare = pass_.scratch + PackedLength(M, H, reduction_.panels);
    pivots_ = spare + PackedLength(M, H, reduction_.panels);
    if constexpr (kCentred) FindPivots();

    // Start: nothing hides the packing of the first step.
    Step step = Start(pass_.first_panel, pass_.scratch);
    for (int t = 0; t < step.count; ++t) Pack(step, t, step.panel.begin);

    // All groups of the tile take a panel in turn, so `fn` comes into the cache once.
    while (step.count) {
      const bool overlap = CanOverlap(step);
      Step next = step;
      next.first += kGroup, next.count = CountFrom(next.first);
      if (next.first >= pass_.tile.count) next = Start(step.panel_index + 1, step.packed);
      if (overlap) next.packed = spare, spare = step.packed;
      const int stride = pass_.sums.stride, rows = reduction_.rows;
      float* const sums = pass_.sums.data + step.panel_index * pass_.panel_offset + step.first;

      // Phase 1: the sums of squares.
      const int vectors = CeilDiv(step.panel.end - step.panel.begin, kLanes);
      const int each = reduction_.groups == 1 ? M * vectors : vectors;
      for (int group = 0; group < reduction_.groups; ++group) {
        AddSquares(step.packed + group * each * kGroup * kLanes, step.count, each,
                   sums + (rows + group) * stride);
      }

      // Phase 2: the projection, block by block. Each may pack one token of the next step.
      int packed = 0;
      for (int row = 0; row < rows;) {
        const int steps = StepsOfBlock(rows - row);
        const Block block{call_.fn + int64_t{row} * M * H, rows - row, M, H, step.panel,
                          {sums + row * stride, stride}};
        if (overlap && packed < next.count && steps > 1 && steps * kRowStep <= rows - row) {
          ProjectAndPack(block, steps, step, next, packed++);
        } else {
          Project(block, steps, step.packed, step.count);
        }
        row += steps * kRowStep;
      }

      // Phase 3: the tokens that no block took.
      for (; packed < next.count; ++packed) Pack(next, packed, next.panel.begin);
      step = next;
    }
  }

  // Whether Overlap takes this step: a whole group, and what kAside assumes.
  bool CanOverlap(const Step& step) const {
    return kOverlaps && step.count == kGroup && !call_.variant.equal &&
           (kPost == Post::kNone || call_.residual_out);
  }

  int CountFrom(int first) const { return Clamp(pass_.tile.count - first, 1, kGroup); }

  // The first step of a panel.
  Step Start(int panel, float* packed) const {
    const int panels = reduction_.panels;
    return {panel,
            0,
            panel < pass_.end_panel ? CountFrom(0) : 0,
            {EdgeOf(panel, panels, H, kLanes), EdgeOf(panel + 1, panels, H, kLanes)},
            packed};
  }

  // The next block's size: the largest, unless that would leave a tiny last one.
  static int StepsOfBlock(int rows_left) {
    const int left = CeilDiv(rows_left, kRowStep);
    return left == 4 ? 2 : Clamp(left, 1, 3);
  }

  template <bool kAside>
  MHC_INLINE Packer<M, kDType, kPost, kCentred, kAside> PackerOf(const Step& step, int t) const {
    // The next token to be packed is the one after this, or else the tile's first, a panel on.
    const Ahead ahead =
        step.first + t + 1 < pass_.tile.count
            ? Ahead{pass_.prefetch, 1, 0}
            : Ahead{pass_.prefetch, 1 - pass_.tile.count, step.panel.end - step.panel.begin};
    return {call_,
            H,
            pass_.tile.first + step.first + t,
            step.panel,
            ahead,
            pivots_ + (step.first + t) * M,
            step.packed + t * kLanes};
  }

  __attribute__((noinline)) void Pack(const Step& step, int t, int from) const {
    PackerOf<false>(step, t).Finish(from);
  }

  void ProjectAndPack(const Block& block, int steps, const Step& step, const Step& next,
                      int t) const {
    if constexpr (kOverlaps) {
      const Panel rest = steps == 3 ? Overlap<3 * kRowStep>(block, step, next, t)
                                    : Overlap<2 * kRowStep>(block, step, next, t);
      if (rest.begin < rest.end) Pack(next, t, rest.begin);
    }
  }

  // Projects a block of `step` while packing token `t` of `next`. Returns the columns that are left
  // to pack. With M and H known, every address is a constant away from one of a few pointers.
  template <int kRows>
  __attribute__((noinline)) Panel Overlap(const Block& block, const Step& step, const Step& next,
                                          int t) const {
    auto packer = PackerOf<true>(next, t);
    int countdown = 1;
    const Block known{block.fn, kRows, M, H, block.panel, block.sums};
    ProjectPacked<kGroup, kRows, true>(known, step.packed, [&]() MHC_LAMBDA {
      if (--countdown) return;
      countdown = M;  // a block has M vectors for each one of a stream
      packer.Advance();
    });
    return packer.rest();
  }

  // For each token and stream, a value near the mean of its group.
  void FindPivots() const {
    for (int t = 0; t < pass_.tile.count; ++t) {
      const Streams<M, kDType, kPost> streams(call_, call_.residual, call_.variant.equal, H,
                                              pass_.tile.first + t);
      float first[M][3];
      for (int k = 0; k < 3; ++k) {
        const int column = Clamp(k, 0, H - 1), lane = column % kLanes;
        streams.Visit(column - lane,
                      [&](int j, Vec, Vec rounded) MHC_LAMBDA { first[j][k] = rounded[lane]; });
      }
      for (int j = 0; j < M; ++j) {
        const float* own = first[reduction_.groups == 1 ? 0 : j];
        pivots_[t * M + j] = gates::Pivot(own[0], own[1], own[2]);
      }
    }
  }

  const Call& call_;
  const Reduction& reduction_;
  const Pass& pass_;
  float* pivots_ = nullptr;  // [tokens, M]
};

// Takes the sums of a pass with no packing, running along a few tokens at a time.
template <int M, DType kDType>
void ReduceDirect(const Call& call, int h, const Reduction& reduction, const Pass& pass) {
  static constexpr decltype(&ProjectDirect<1, kDType>) kByTokens[] = {
      ProjectDirect<1, kDType>, ProjectDirect<2, kDType>,
      ProjectDirect<Clamp(3, 1, kDirectTokens), kDType>, ProjectDirect<kDirectTokens, kDType>};
  const auto* streams = static_cast<const typename Storage<kDType>::Element*>(call.residual);
  for (int first = 0; first < pass.tile.count; first += kDirectTokens) {
    for (int index = pass.first_panel; index < pass.end_panel; ++index) {
      const Panel panel{EdgeOf(index, reduction.panels, h, kLanes),
                        EdgeOf(index + 1, reduction.panels, h, kLanes)};
      const Table sums{pass.sums.data + index * pass.panel_offset + first, pass.sums.stride};
      kByTokens[Clamp(pass.tile.count - first, 1, kDirectTokens) - 1](
          {call.fn, reduction.rows, M, h, panel, sums},
          streams + (pass.tile.first + first) * M * h);
    }
  }
}

template <int M, int H, DType kDType, bool kCentred>
void ReducePacked(const Call& call, const Reduction& reduction, const Pass& pass) {
  const auto run = !call.variant.has_post  ? Pipeline<M, H, kDType, Post::kNone, kCentred>::Run
                   : call.variant.has_comb ? Pipeline<M, H, kDType, Post::kComb, kCentred>::Run
                                           : Pipeline<M, H, kDType, Post::kIdentity, kCentred>::Run;
  run(call, reduction, pass);
}

template <int M, class... Programs>
constexpr bool AnyCentred(gates::List<Programs...>) {
  return (... || (Programs::kM == M && Programs::kCentred));
}

// Routines::reduce. Centring is compiled only where a program needs it.
template <int M, int H, DType kDType, class Programs>
void Reduce(const Call& call, const Reduction& reduction, const Pass& pass) {
  if constexpr (M <= kDirectRows) {
    if (IsDirect(call.variant, reduction.rows)) {
      return ReduceDirect<M, kDType>(call, H, reduction, pass);
    }
  }
  if constexpr (AnyCentred<M>(Programs{})) {
    if (reduction.centred) return ReducePacked<M, H, kDType, true>(call, reduction, pass);
  }
  ReducePacked<M, H, kDType, false>(call, reduction, pass);
}

}  // namespace
}  // namespace mhc::cpu
