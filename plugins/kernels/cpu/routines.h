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

// The sums along H that an op's gates need. They are taken one panel of H at a time.
struct Reduction {
  int rows;       // of `fn`; 0 if the op computes no gates, or static ones
  int groups;     // sums of squares: one over all streams, or one for each
  bool centred;   // a pivot is subtracted from each group first, for a LayerNorm
  bool diagonal;  // row r of `fn` is 0 outside stream r % M
  int panels;     // 0 if the op takes no sums, or takes them straight from its input
  int width;      // the columns of the widest panel
};

// A tile's sums: a row for each row of `fn` and then for each group, and a column for each token.
// `stride` is a multiple of kGroup. From any entry, a vector may be read and a group added to.
struct Table {
  float* data;
  int stride;
};

// What is worth prefetching: `fn` if a few tiles read it, or the streams if they outgrow the cache.
enum class Prefetch { kNothing, kWeights, kStreams };

// A request for the sums of one tile.
struct Pass {
  Tile tile;
  Table sums;  // is added to
  // Room for the copy of a slice, and then for a panel of the tile's R', unless that is an output.
  // It is aligned to a cache line.
  float* scratch;
  Prefetch prefetch;
};

struct Routines {
  Size size;
  int lanes;         // floats in a vector; H must be at least this
  int slice_tokens;  // a tile is fastest as a multiple of this

  // Says what this op must sum. Returns false if its gates were generated for another number of
  // streams.
  bool (*plan)(const Variant& variant, int h, Reduction* reduction);

  // Applies POST alone to one token.
  void (*mix)(const Call& call, int64_t token);

  // Applies the op's POST, writes R' if it is an output, and takes the sums.
  void (*reduce)(const Call& call, const Reduction& reduction, const Pass& pass);

  // From the sums, writes a tile's gates to the op's outputs, and its pre gates to `pre`.
  void (*gates)(const Call& call, int h, Tile tile, Table sums, float* pre);

  // Writes one token's Σ_i weights[i] · R'[i] to `hidden`.
  void (*collapse)(const Call& call, int64_t token, const float* weights);

  // Applies POST and that collapse in one pass. It is null unless the library has static gates.
  void (*mix_and_collapse)(const Call& call, int64_t token, const float* weights);

  // Applies the RMSNorm to one token's `hidden`, in place.
  void (*normalise)(const Call& call, int64_t token);
};

// These generated tables have an entry for each size in the library.
extern const Routines kRoutines_baseline[], kRoutines_avx2[], kRoutines_avx512[], kRoutines_neon[];

// Returns a size's routines for `isa`, or narrower ones if a stream is shorter than its vector.
const Routines& SelectRoutines(size_t size_index, int isa);

}  // namespace mhc::cpu
