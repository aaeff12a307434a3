// The vectorised steps of an op. They are compiled once for each instruction set, and the
// scheduler, which is compiled for the baseline, reaches them only through these tables.
//
// Functions here are static, so that instruction sets do not share a copy.
#pragma once

#include "kernels/call.h"

namespace mhc::cpu {

constexpr int kMaxStreams = 16;
constexpr int kMaxLanes = 16;
constexpr int kGroup = 4;  // tokens that share each load of `fn`
constexpr int kTile = 32;  // the most tokens that share each trip of `fn` into the cache
// With few tokens the time goes into reading `fn`, and another thread pays from this much of it.
constexpr int64_t kTaskWeightBytes = 256 << 10;

static constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }
static constexpr int64_t Clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

// Consecutive tokens, kTile at most.
struct Tile {
  int64_t first;
  int count;
};

// Columns [begin, end) of every stream.
struct Panel {
  int begin, end;
};

// The sums along H that an op's gates need. They are taken one panel of H at a time.
struct Reduction {
  int rows;       // of `fn`; 0 if the op computes no gates, or static ones
  int groups;     // sums of squares: one over all streams, or one for each
  bool centred;   // a pivot is subtracted from each group first, for a LayerNorm
  bool diagonal;  // row r of `fn` is 0 outside stream r % M
  int panels;
  int scratch, token_scratch;  // the floats that `reduce` works in, and more for each token
};

// Panels begin at multiples of this: whole pairs of vectors, and whole cache lines.
constexpr int kPanelUnit = 2 * kMaxLanes;

// The columns of panels [first, end) among `panels`. Panels are of like length, so H's last vector
// never overlaps another panel.
static constexpr Panel PanelsOf(int first, int end, int panels, int h) {
  const int64_t units = CeilDiv(h, kPanelUnit);
  return {static_cast<int>(first * units / panels * kPanelUnit),
          static_cast<int>(Clamp(end * units / panels * kPanelUnit, 0, h))};
}

// A tile's sums: a row for each row of `fn` and then for each group, and a column for each token.
// `stride` is a multiple of kGroup. From any entry, a vector may be read and a group added to.
struct Table {
  float* data;
  int stride;
};

// A request for the sums of one tile over a run of panels.
struct Pass {
  Tile tile;
  int first_panel, end_panel;
  Table sums;            // is added to
  int64_t panel_offset;  // from one panel's table to the next
  float* scratch;        // aligned to a cache line
};

struct Routines {
  Size size;
  int lanes;  // floats in a vector; H must be at least this

  // What this op must sum. False if its gates were generated for another number of streams.
  bool (*plan)(const Variant& variant, int h, Reduction* reduction);

  // POST alone, on one token.
  void (*mix)(const Call& call, int64_t token);

  // Applies the op's POST, writes R' if it is an output, and takes the sums.
  void (*reduce)(const Call& call, const Reduction& reduction, const Pass& pass);

  // From the sums, writes a tile's gates to the op's outputs, and its pre gates to `pre`.
  void (*gates)(const Call& call, int h, Tile tile, Table sums, float* pre);

  // Writes a panel of one token's Σ_i weights[i] · R'[i] to `hidden`.
  void (*collapse)(const Call& call, int64_t token, Panel panel, const float* weights);

  // POST and that collapse in one pass. Null unless the library has static gates.
  void (*mix_and_collapse)(const Call& call, int64_t token, const float* weights);

  // The RMSNorm of one token's `hidden`, in place.
  void (*normalise)(const Call& call, int64_t token);
};

// Generated: an entry for each size in the library.
extern const Routines kRoutines_baseline[], kRoutines_avx2[], kRoutines_avx512[], kRoutines_neon[];

// The routines for a size: those of `isa`, or narrower ones if a stream is shorter than its vector.
const Routines& SelectRoutines(size_t size_index, int isa);

}  // namespace mhc::cpu
