// Which of the standard schedules runs a call, and on how large a grid.
// The thresholds are where the times of tools/gpu-check cross on an H100.
#pragma once

#include "kernels/cuda/layout.h"

namespace mhc::cuda {

// What a device runs at once of one size's kernels. Zero: there is no such kernel, or it cannot
// run.
struct Capacity {
  int processors;
  int split_blocks;
  int clusters_of_16;
  int clusters_of_8;
};

// Engines store these numbers, so add new ones at the end.
enum Schedule {
  kScalar,     // two launches, for any size and alignment
  kSplit,      // two launches, on vectors and tensor cores
  kDecode,     // one launch: two clusters of 16 blocks for each tile, of which one makes C
  kPrefill16,  // one launch: clusters of 16 blocks, each walking over its share of the tokens
  kPrefill8,   // the same with 8 blocks, which fill more of the GPU but each load twice the weights
  kScheduleCount
};

constexpr const char* kScheduleNames[kScheduleCount] = {"scalar", "split", "decode", "prefill16",
                                                        "prefill8"};

// One tile is on its way to registers. Two more cover DRAM's latency, and keep it busy while the
// weights load.
constexpr int kPrefetchTiles = 2;

// Whether the device runs the op on this schedule.
template <class D>
constexpr bool CanRun(Schedule schedule, const Variant& variant, const Capacity& capacity) {
  const bool projects = RowCount<D>(variant) > 0;
  switch (schedule) {
    case kScalar:
      return true;
    case kSplit:
      return capacity.split_blocks > 0;
    case kDecode:
      return HasSinkhorn(variant) && capacity.clusters_of_16 > 0;
    case kPrefill16:
      return projects && capacity.clusters_of_16 > 0;
    case kPrefill8:
      return projects && capacity.clusters_of_8 > 0;
    default:
      return false;
  }
}

// The schedule for a call that neither forces one nor has been tuned.
template <class D>
constexpr Schedule Choose(const Variant& variant, int64_t tokens, bool aligned,
                          const Capacity& capacity) {
  const auto can_run = [&](Schedule schedule) { return CanRun<D>(schedule, variant, capacity); };
  if (!aligned || !can_run(kSplit)) return kScalar;
  const int64_t tiles = CeilDiv(tokens, kTileTokens);
  if (can_run(kDecode) && tiles <= 2 * capacity.clusters_of_16) return kDecode;
  // With few tiles, the time goes to loading weights, which more blocks do sooner.
  if (can_run(kPrefill16) && tiles <= 16 * capacity.clusters_of_16) return kPrefill16;
  // Two launches move 14 H where one moves 10 H, so one pass wins on half of the processors.
  if (can_run(kPrefill8) && 2 * 8 * capacity.clusters_of_8 >= capacity.processors) return kPrefill8;
  if (can_run(kPrefill16) && 2 * 16 * capacity.clusters_of_16 >= capacity.processors) {
    return kPrefill16;
  }
  return kSplit;
}

// Deals the tokens out to clusters: as many runs as the device takes at once, so that each cluster
// loads its weights once.
constexpr Runs ClusterRuns(int64_t tokens, int clusters) {
  return Runs::Of(tokens, Min<int64_t>(CeilDiv(tokens, kTileTokens), Max(clusters, 1)));
}

// Runs long enough to repay loading the weights, and short enough for the last wave to be small.
constexpr Runs SplitRuns(int64_t tokens, int blocks_per_run, const Capacity& capacity) {
  constexpr int kLongestRun = 16;
  const int64_t tiles = CeilDiv(tokens, kTileTokens);
  const int64_t one_wave = Min<int64_t>(tiles, Max(capacity.split_blocks / blocks_per_run, 1));
  return Runs::Of(tokens, Max(one_wave, CeilDiv(tiles, kLongestRun)));
}

}  // namespace mhc::cuda
