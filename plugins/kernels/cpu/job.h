// The steps of one call, from which schedule.cc makes tasks.
//
// Each of a token's sums is taken slice by slice, in an order that depends only on the op and its
// size. So a token's results depend neither on threads nor on other tokens.
#pragma once

#include <cstdlib>
#include <cstring>

#include "kernels/cpu/routines.h"

namespace mhc::cpu {

// A core's own cache on recent CPUs, and what it can count on of the one that it shares.
constexpr int64_t kCacheBytes = 1 << 20, kSharedCacheBytes = 8 << 20;

// Floats on the heap, aligned to a cache line. Callers' threads may have small stacks.
class Floats {
 public:
  static constexpr int kLine = 16;

  // malloc reuses the block that was freed last, which is still in the cache; aligned_alloc splits.
  explicit Floats(int64_t count) : block_(std::malloc((count + kLine) * sizeof(float))) {}
  Floats(const Floats&) = delete;
  Floats& operator=(const Floats&) = delete;
  ~Floats() { std::free(block_); }

  // Returns null if there was no memory.
  float* data() const {
    const uintptr_t mask = kLine * sizeof(float) - 1;
    return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(block_) + mask) & ~mask);
  }

 private:
  void* block_;
};

class Job {
 public:
  Job(const Routines& routines, const Call& call, const Reduction& reduction)
      : routines_(routines),
        call_(call),
        reduction_(reduction),
        m_(routines.size.m),
        h_(routines.size.h) {}

  int64_t tokens() const { return call_.tokens; }
  int slice_tokens() const { return routines_.slice_tokens; }
  int64_t weight_bytes() const { return weight_runs() * h_ * sizeof(float); }

  // Returns the bytes that one token reads and writes.
  int64_t token_bytes() const {
    const int rows = m_ + !!call_.x + (call_.residual_out ? m_ : 0) + !!call_.hidden;
    return int64_t{rows} * h_ * (routines_.size.dtype == DType::kFp32 ? 4 : 2);
  }

  // Estimates the call's number of vector operations.
  int64_t work() const {
    return call_.tokens * CeilDiv(h_, routines_.lanes) * (weight_runs() + m_ * (m_ + 4));
  }

  // Threads can share out the rows of `fn` in *bands*, each of which takes about one block.
  int bands() const { return CeilDiv(reduction_.rows, band_rows()); }

  // Returns tokens [index · length, (index + 1) · length), as far as there are any.
  Tile Cut(int64_t index, int length) const {
    return {index * length, static_cast<int>(Clamp(call_.tokens - index * length, 0, length))};
  }

  // Returns the floats in a tile's table of sums.
  int64_t TableLength(int tokens) const {
    const int64_t rows = reduction_.rows + reduction_.groups;
    return RoundUp(rows * RoundUp(tokens, kGroup), Floats::kLine) + kMaxLanes;
  }

  // Returns the floats that Run and ReduceBands work in. They begin with a table.
  int64_t ScratchLength(int tokens, bool writes_streams = true) const {
    const bool spare = call_.variant.has_post && !(writes_streams && call_.residual_out);
    return TableLength(tokens) + (slice_tokens() + (spare ? tokens * m_ : 0)) * reduction_.width;
  }

  // Runs the whole op on one tile.
  void Run(Tile tile, float* scratch) const {
    if (call_.variant.stage == Stage::kNone) {
      for (int t = 0; t < tile.count; ++t) routines_.mix(call_, tile.first + t);
      return;
    }
    if (reduction_.rows) Reduce(call_, reduction_, tile, scratch);
    Finish(tile, scratch);
  }

  // Takes the sums of bands [first, end), and writes them to their rows of `table`. The caller with
  // band 0 writes R' and the sums of squares. The others apply POST for themselves, unless that one
  // has `finished`.
  void ReduceBands(Tile tile, int first, int end, bool finished, float* table,
                   float* scratch) const {
    const int row = first * band_rows(), stride = TableAt(table, tile).stride;
    Call call = call_;
    call.fn += int64_t{row} * m_ * h_;
    if (first) call.residual_out = nullptr;
    if (finished && call_.residual_out) {
      call.residual = call_.residual_out, call.x = nullptr;
      call.variant.has_post = call.variant.equal = false;
    }
    Reduction part = reduction_;
    part.rows = Clamp(end * band_rows(), 0, reduction_.rows) - row;
    Reduce(call, part, tile, scratch);
    std::memcpy(table + row * stride, scratch, part.rows * stride * sizeof(float));
    if (first) return;
    std::memcpy(table + reduction_.rows * stride, scratch + part.rows * stride,
                part.groups * stride * sizeof(float));
  }

  // Computes a tile's gates from its table of sums, and then the collapse and its norm.
  void Finish(Tile tile, float* table) const {
    float pre[kTile * kMaxStreams];
    if (reduction_.rows || call_.variant.program) {
      routines_.gates(call_, h_, tile, TableAt(table, tile), pre);
    }
    // After sums, go backwards: the last tokens are the likeliest to be cached.
    for (int k = 0; k < tile.count; ++k) {
      const int t = reduction_.rows ? tile.count - 1 - k : k;
      Collapse(tile.first + t, pre + t * m_);
      if (call_.variant.norm) routines_.normalise(call_, tile.first + t);
    }
  }

 private:
  // Returns how many runs of H floats are read from `fn`.
  int64_t weight_runs() const { return reduction_.rows * (reduction_.diagonal ? 1 : m_); }

  // A band of a block-diagonal `fn` has equally many rows for each stream.
  int band_rows() const { return reduction_.diagonal ? 4 * m_ : 4; }

  Prefetch prefetch() const {
    if (tokens() <= 2) return Prefetch::kNothing;  // they use `fn` as fast as it comes
    const bool many = tokens() * token_bytes() > kSharedCacheBytes && !call_.variant.equal;
    return many ? Prefetch::kStreams : Prefetch::kWeights;
  }

  static Table TableAt(float* data, Tile tile) {
    return {data, static_cast<int>(RoundUp(tile.count, kGroup))};
  }

  // Applies POST, and leaves the sums in the table at the start of `scratch`.
  void Reduce(const Call& call, const Reduction& reduction, Tile tile, float* scratch) const {
    const int64_t length = TableLength(tile.count);
    std::memset(scratch, 0, length * sizeof(float));
    routines_.reduce(call, reduction, {tile, TableAt(scratch, tile), scratch + length, prefetch()});
  }

  // `pre` is the token's own pre gate, if the op computes one. Static gates apply POST here too.
  void Collapse(int64_t token, float* pre) const {
    const Gate gate = call_.variant.gate;
    for (int i = 0; gate == Gate::kMean && i < m_; ++i) pre[i] = 1.0f / m_;
    const bool unmixed = call_.residual_out && !reduction_.rows;
    const auto collapse = unmixed ? routines_.mix_and_collapse : routines_.collapse;
    collapse(call_, token, gate == Gate::kDelayed ? call_.pre + token * m_ : pre);
  }

  const Routines& routines_;
  const Call& call_;
  const Reduction reduction_;
  const int m_, h_;
};

}  // namespace mhc::cpu
