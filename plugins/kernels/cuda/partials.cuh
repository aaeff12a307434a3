// The first launch of the two-launch schedules: POST, and the projection of one slice of columns.
// Blocks leave their sums in the workspace, each in its own place, so nothing is zeroed or atomic.
#pragma once

#include "kernels/cuda/projector.cuh"

namespace mhc::cuda {

// The first launch for any size and alignment, in plain fp32. A block takes one slice of one token.
template <class D>
struct ScalarPartialsKernel : PlainKernel {
  static constexpr int kThreads = kSliceColumns;
  struct Shared {
    float streams[D::kM][kSliceColumns];
  };

  static MHC_DEVICE void Main(const Call& call, float* partials) {
    hw::AwaitPreviousKernel();
    auto& streams = hw::Shared<Shared>().streams;
    const Token token = blockIdx.x / D::kSlices;
    const int slice = blockIdx.x % D::kSlices, first = slice * kSliceColumns;
    const int width = Min(kSliceColumns, D::kH - first), thread = threadIdx.x;
    // POST, a thread for each column. Pivots are found by whole warps.
    constexpr bool kCentred = D::Gates::kCentred;
    if (kCentred || thread < width) {
      Inputs<D, 1> inputs;
      inputs.Load(call, token, first + (kCentred ? Min(thread, width - 1) : thread));
      const Streams<D, 1> mixed = inputs.Mixed(call);
      if (call.residual_out && thread < width) {
        mixed.Store(call.residual_out, token, first + thread);
      }
      float pivots[D::kM] = {};
      if constexpr (kCentred) inputs.Pivots(call, pivots);
#pragma unroll
      for (int i = 0; i < D::kM; ++i) streams[i][thread] = mixed.at[i][0] - pivots[i];
    }
    // Wait for every column of the slice.
    hw::SyncBlock();

    // Project, a warp for each row. The sums of squares come after the rows of `fn`.
    const int rows = RowCount<D>(call.variant), lane = thread % kWarp;
    for (int row = thread / kWarp; row <= rows + D::kGroups - 1; row += kThreads / kWarp) {
      float sum = 0;
      for (int column = lane; column < width; column += kWarp) {
#pragma unroll
        for (int i = 0; i < D::kM; ++i) {
          if (D::kGroups > 1 && row >= rows && i != row - rows) continue;
          const float value = streams[i][column];
          const int place = (row * D::kM + i) * D::kH + first + column;
          sum = fmaf(value, row < rows ? call.fn[place] : value, sum);
        }
      }
      sum = SumOverLanes<kWarp>(sum);
      if (lane == 0) partials[PartialsOffset<D>(token, slice, rows) + row] = sum;
    }
  }
};

// The first launch on tensor cores. A block takes one slice of a run of tokens, and as many rows as
// fit.
template <class D>
struct TensorPartialsKernel : PlainKernel {
  static constexpr int kWarps = kSliceColumns / kWarpColumns<D>;
  // Some GPUs give a block only 99 KB of shared memory.
  static constexpr int kWeightBytes = 72 * 1024;
  static constexpr int kRowTileBytes = kTileRows * D::kM * kSliceColumns * sizeof(float);
  static constexpr int kRowTiles = Min(CeilDiv(D::kRows, kTileRows), kWeightBytes / kRowTileBytes);
  static constexpr int kBlockRows = kRowTiles * kTileRows;
  using Block = Projector<D, kWarps, kRowTiles, D::kSlices>;
  static constexpr int kThreads = Block::kThreads;

  struct Shared {
    typename Block::Weights weights;
    // Tiles take turns, so that one barrier a tile is enough.
    float sums[2][kWarps][Block::kSquares + D::kGroups][kTileTokens];
  };

  static MHC_SHARED int BlocksPerRun(const Variant& variant) {
    return D::kSlices * CeilDiv(RowCount<D>(variant), kBlockRows);
  }

  static MHC_DEVICE void Main(const Call& call, Runs runs, float* partials) {
    Shared& shared = hw::Shared<Shared>();
    const int all_rows = RowCount<D>(call.variant), per_run = BlocksPerRun(call.variant);
    const int slice = blockIdx.x % D::kSlices;
    const int first_row = blockIdx.x % per_run / D::kSlices * kBlockRows;
    const Rows rows{first_row, Min(kBlockRows, all_rows - first_row)};
    const auto run = runs.At(blockIdx.x / per_run, call.tokens);
    // The blocks with the first rows also write the streams and their sums of squares.
    const bool leads = first_row == 0;

    Block block(call, shared.weights, rows, run, slice);
    hw::AwaitPreviousKernel();
    block.Start();
    block.SplitWeights();
    for (int tile = 0; tile < run.tiles(); ++tile) {
      auto& sums = shared.sums[tile % 2];
      // POST and project this tile, while the next is loaded.
      block.Step(tile, leads ? call.residual_out : nullptr, sums[Block::warp()]);
      // Wait for every warp's sums, then add them up into the workspace.
      hw::SyncBlock();
      const int token = tile * kTileTokens + threadIdx.x % kTileTokens;
      if (token >= run.tokens) continue;
      float* out = partials + PartialsOffset<D>(run.first + token, slice, all_rows);
      const int count = rows.count + leads * D::kGroups;
      for (int i = threadIdx.x / kTileTokens; i < count; i += kThreads / kTileTokens) {
        const bool is_row = i < rows.count;
        const int group = D::kGroups > 1 ? i - rows.count : 0;
        out[is_row ? rows.first + i : all_rows + group] =
            SumOverWarps(sums, is_row ? i : Block::kSquares + group, token % kTileTokens);
      }
    }
  }
};

}  // namespace mhc::cuda
