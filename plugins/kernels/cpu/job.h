// The pieces of one call, from which schedule.cc makes tasks.
//
// A token's sums are always taken for each panel and then added in order, and the panels depend
// only on the op and its size. So a token's results depend neither on threads nor on other tokens.
#pragma once

#include <cstdlib>
#include <cstring>

#include "kernels/cpu/routines.h"

namespace mhc::cpu {

// Floats on the heap, aligned to a cache line. Callers' threads may have small stacks.
class Floats {
 public:
  static constexpr int kLine = 16;

  // malloc reuses the block that was freed last, which is still in the cache; aligned_alloc splits.
  explicit Floats(int64_t count) : block_(std::malloc((count + kLine) * sizeof(float))) {}
  Floats(const Floats&) = delete;
  Floats& operator=(const Floats&) = delete;
  ~Floats() { std::free(block_); }

  // Null if there was no memory.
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
  int m() const { return m_; }
  int panels() const { return reduction_.panels; }
  int64_t weight_bytes() const { return row_streams() * h_ * sizeof(float); }

  // What one token reads and writes.
  int64_t token_bytes() const {
    const int rows = m_ + !!call_.x + (call_.residual_out ? m_ : 0) + !!call_.hidden;
    return int64_t{rows} * h_ * (routines_.size.dtype == DType::kFp32 ? 4 : 2);
  }

  // Roughly, in vector operations.
  int64_t work() const {
    return call_.tokens * CeilDiv(h_, routines_.lanes) * (row_streams() + m_ * (m_ + 4));
  }

  // Tokens [index · length, (index + 1) · length), as far as there are any.
  Tile Cut(int64_t index, int length) const {
    return {index * length, static_cast<int>(Clamp(call_.tokens - index * length, 0, length))};
  }

  // The floats that the tables of all panels take, and that `Reduce` and `Run` work in.
  int64_t TablesLength(int tokens) const { return panels() * TableLength(tokens) + kMaxLanes; }
  int64_t ReduceLength(int tokens) const {
    return reduction_.scratch + tokens * reduction_.token_scratch;
  }
  int64_t RunLength(int tokens) const { return ReduceLength(tokens) + TablesLength(tokens); }

  // The whole op on one tile.
  void Run(Tile tile, float* scratch) const {
    // POST alone needs no sums, and runs along each token.
    if (call_.variant.stage == Stage::kNone) {
      for (int t = 0; t < tile.count; ++t) routines_.mix(call_, tile.first + t);
      return;
    }
    // Phase 1: POST and the sums. Phase 2: the gates.
    float own[kTile * kMaxStreams];
    float* const tables = scratch + ReduceLength(tile.count);
    if (reduction_.rows) Reduce(tile, 0, panels(), tables, scratch);
    if (reduction_.rows || call_.variant.program) Gates(tile, tables, own);
    // Phase 3: the collapse and its norm. After sums it goes backwards, as the last tokens are the
    // likeliest to be cached.
    for (int k = 0; k < tile.count; ++k) {
      const int t = reduction_.rows ? tile.count - 1 - k : k;
      Collapse(tile.first + t, {0, h_}, own + t * m_);
      Normalise(tile.first + t);
    }
  }

  // POST and the sums over some panels. Each panel has its own table in `tables`.
  void Reduce(Tile tile, int first_panel, int end_panel, float* tables, float* scratch) const {
    const int64_t length = TableLength(tile.count);
    std::memset(tables + first_panel * length, 0,
                (end_panel - first_panel) * length * sizeof(float));
    routines_.reduce(call_, reduction_,
                     {tile, first_panel, end_panel, TableAt(tables, tile), length, scratch});
  }

  // Adds up the panels' tables, and writes the op's gates, and the pre gates to `own`, [tokens, M].
  void Gates(Tile tile, float* tables, float* own) const {
    const int64_t length = TableLength(tile.count);
    for (int panel = 1; reduction_.rows && panel < panels(); ++panel) {
      for (int64_t k = 0; k < length; ++k) tables[k] += tables[panel * length + k];
    }
    std::memset(tables + length, 0, kMaxLanes * sizeof(float));  // the last row's vector reads on
    routines_.gates(call_, h_, tile, TableAt(tables, tile), own);
  }

  Panel Columns(int first_panel, int end_panel) const {
    return PanelsOf(first_panel, end_panel, panels(), h_);
  }

  // `own` is the pre gate that Gates gave this token, if the op has one. With static gates the
  // columns are all of H, and POST is done here too.
  void Collapse(int64_t token, Panel columns, float* own) const {
    const Gate gate = call_.variant.gate;
    for (int i = 0; gate == Gate::kMean && i < m_; ++i) own[i] = 1.0f / m_;
    const float* weights = gate == Gate::kDelayed ? call_.pre + token * m_ : own;
    if (call_.residual_out && !reduction_.rows) {
      return routines_.mix_and_collapse(call_, token, weights);
    }
    routines_.collapse(call_, token, columns, weights);
  }

  void Normalise(int64_t token) const {
    if (call_.variant.norm) routines_.normalise(call_, token);
  }

 private:
  // The runs of H in `fn` that are read.
  int64_t row_streams() const { return reduction_.rows * (reduction_.diagonal ? 1 : m_); }

  int64_t TableLength(int tokens) const {
    const int64_t rows = reduction_.rows + reduction_.groups;
    return RoundUp(rows * RoundUp(tokens, kGroup), Floats::kLine);
  }

  static Table TableAt(float* data, Tile tile) {
    return {data, static_cast<int>(RoundUp(tile.count, kGroup))};
  }

  const Routines& routines_;
  const Call& call_;
  const Reduction reduction_;
  const int m_, h_;
};

}  // namespace mhc::cpu
