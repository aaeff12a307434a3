// The pieces of one call, from which schedule.cc makes tasks.
//
// H is cut into panels, and runs of panels form segments. A token's sums are always added in that
// order, panels within segments, so its results depend neither on threads nor on other tokens.
#pragma once

#include <cstring>

#include "kernels/cpu/routines.h"

namespace mhc::cpu {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t Clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

// At most kTile tokens.
struct Tile {
  int64_t first;
  int count;
};

class Job {
 public:
  Job(const Routines& routines, const Call& call)
      : routines_(routines),
        call_(call),
        m_(routines.size.m),
        h_(routines.size.h),
        rows_(RowsOf(call.variant, m_)),
        vectors_(CeilDiv(h_, routines.lanes)),
        panels_(EvenOrOne(CeilDiv(vectors_, kPanelVectors / m_))),
        segments_(Clamp(panels_, 1, kMaxSegments)) {}

  int64_t tokens() const { return call_.tokens; }
  int m() const { return m_; }
  int segments() const { return segments_; }
  bool projects() const { return rows_ > 0; }
  // The rows of `fn`, then the sum of squares.
  int sum_rows() const { return rows_ + 1; }
  int64_t weight_bytes() const { return int64_t{rows_} * m_ * h_ * sizeof(float); }
  // Roughly, in vector operations.
  int64_t work() const { return call_.tokens * vectors_ * m_ * (rows_ + m_ + 4); }

  // Tokens [index · length, (index + 1) · length), as far as there are any.
  Tile Cut(int64_t index, int length) const {
    return {index * length, static_cast<int>(Clamp(call_.tokens - index * length, 0, length))};
  }

  // The whole op.
  void Run(Tile tile) const {
    float own[kTile * kMaxStreams];
    if (projects()) {
      alignas(64) TileRow sums[kMaxRows + 1], part[kMaxRows + 1];
      Project(tile, 0, sums);
      for (int segment = 1; segment < segments_; ++segment) {
        Project(tile, segment, part);
        Add(part, sums);
      }
      Gates(tile, sums, own);
    }
    // Backwards, since the last tokens are the likeliest to be in the cache.
    for (int t = tile.count - 1; t >= 0; --t) {
      if (call_.variant.stage == Stage::kNone) {
        routines_.mix(call_, h_, tile.first + t);
      } else {
        Collapse(tile.first + t, {0, h_}, own + t * m_);
        Normalise(tile.first + t);
      }
    }
  }

  // POST and the projection's sums, over one segment.
  void Project(Tile tile, int segment, TileRow* sums) const {
    alignas(64) float packed[kGroup * kPanelVectors * kMaxLanes];
    std::memset(sums, 0, sum_rows() * sizeof(TileRow));
    for (int index = FirstPanel(segment); index < FirstPanel(segment + 1); ++index) {
      const Panel panel{Edge(index), Edge(index + 1)};
      for (int group = 0; group < tile.count; group += kGroup) {
        const int count = Clamp(tile.count - group, 1, kGroup);
        for (int t = 0; t < count; ++t) {
          sums[rows_][group + t] += routines_.pack(call_, h_, tile.first + group + t, panel,
                                                   packed + t * routines_.lanes);
        }
        routines_.project(packed, count, call_.fn, rows_, m_, h_, panel, sums[0] + group);
      }
    }
  }

  void Add(const TileRow* __restrict part, TileRow* __restrict sums) const {
    for (int row = 0; row < sum_rows(); ++row) {
      for (int t = 0; t < kTile; ++t) sums[row][t] += part[row][t];
    }
  }

  void Gates(Tile tile, const TileRow* sums, float* own) const {
    routines_.gates(call_, h_, tile.first, tile.count, sums, own);
  }

  Panel Columns(int segment) const {
    return {Edge(FirstPanel(segment)), Edge(FirstPanel(segment + 1))};
  }

  // `own` is the pre gate that Gates gave this token, if the op has one.
  void Collapse(int64_t token, Panel columns, float* own) const {
    const Gate gate = call_.variant.gate;
    for (int i = 0; gate == Gate::kMean && i < m_; ++i) own[i] = 1.0f / m_;
    const float* weights = gate == Gate::kDelayed ? call_.pre + token * m_ : own;
    routines_.collapse(call_, h_, token, columns, weights);
  }

  void Normalise(int64_t token) const {
    if (call_.variant.norm) routines_.normalise(call_, h_, token);
  }

 private:
  static constexpr int kMaxSegments = 16;

  static int EvenOrOne(int count) { return count == 1 ? 1 : count + count % 2; }
  int FirstPanel(int segment) const { return segment * panels_ / segments_; }
  // Panels are of like length, so the last vector never overlaps another panel.
  int Edge(int64_t panel) const {
    return Clamp(panel * vectors_ / panels_ * routines_.lanes, 0, h_);
  }

  const Routines& routines_;
  const Call& call_;
  const int m_, h_, rows_, vectors_, panels_, segments_;
};

}  // namespace mhc::cpu
