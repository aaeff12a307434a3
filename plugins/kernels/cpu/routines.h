// The vectorised steps of an op. They are compiled once for each instruction set, and the
// scheduler, which is compiled for the baseline, reaches them only through these tables.
#pragma once

#include "kernels/call.h"

namespace mhc::cpu {

constexpr int kMaxStreams = 16;
constexpr int kMaxRows = kMaxStreams * (kMaxStreams + 2);

constexpr int kGroup = 4;  // tokens that share each load of `fn`
constexpr int kTile = 32;  // tokens that share each trip of `fn` into the cache
// Of one token, over all streams. A group then fits L1; shorter panels starve the prefetchers.
constexpr int kPanelVectors = 128;
constexpr int kMaxLanes = 16;

// Columns [begin, end) of every stream. `begin` is a multiple of the vector length.
struct Panel {
  int begin, end;
};

// One number for each token of a tile.
using TileRow = float[kTile];

// How many rows `fn` has. It is static so that instruction sets do not share a copy.
static constexpr int RowsOf(const Variant& variant, int m) {
  if (variant.stage == Stage::kPre) return variant.has_comb ? m * (m + 2) : 2 * m;
  return variant.stage == Stage::kHead && variant.gate == Gate::kOwn ? m : 0;
}

struct Routines {
  Size size;
  int lanes;  // floats in a vector; H must be at least this

  // POST alone, on one token.
  void (*mix)(const Call& call, int h, int64_t token);

  // Reads a panel of one token's streams, applies the op's POST and writes R' if it is an output.
  // Stores the values in `packed` for `project`, and returns the sum of their squares.
  float (*pack)(const Call& call, int h, int64_t token, Panel panel, float* packed);

  // sums[row][t] += fn[row] · token t, over a panel of the `tokens` (at most kGroup) in `packed`.
  void (*project)(const float* packed, int tokens, const float* fn, int rows, int m, int h,
                  Panel panel, float* sums);

  // From sums[row] and, after the last row, the Σ of squares: writes the gates of `count` tokens
  // to the op's outputs, and their pre gates to `pre`, [count, M].
  void (*gates)(const Call& call, int h, int64_t first, int count, const TileRow* sums, float* pre);

  // Writes a panel of one token's Σ_i weights[i] · R'[i] to `hidden`.
  void (*collapse)(const Call& call, int h, int64_t token, Panel panel, const float* weights);

  // The RMSNorm of one token's `hidden`, in place.
  void (*normalise)(const Call& call, int h, int64_t token);
};

// Generated: an entry for each size in the library.
extern const Routines kRoutines_baseline[], kRoutines_avx2[], kRoutines_avx512[], kRoutines_neon[];

// The routines for a size: those of `isa`, or narrower ones if a stream is shorter than its vector.
const Routines& SelectRoutines(size_t size_index, int isa);

}  // namespace mhc::cpu
