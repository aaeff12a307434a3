// The first launch of the two-launch schedules: POST, and the projection of one slice of columns.
// Blocks leave their sums in the workspace, each in its own place, so nothing is zeroed or atomic.
#pragma once

#include "kernels/cuda/projector.cuh"

namespace mhc::cuda {

// For any size and alignment, in plain fp32. A block takes one slice of one token.
template <class D>
struct ScalarPartialsKernel {
  static constexpr int kThreads = kSliceColumns;
  static constexpr int kClusterBlocks = 1;
  struct Shared {
    float streams[D::kM][kSliceColumns];
  };

  static MHC_DEVICE void Main(const Call& call, float* partials) {
    hw::AwaitPreviousKernel();
    auto& streams = hw::Shared<Shared>().streams;
    const Token token = blockIdx.x / D::kSlices;
    const int slice = blockIdx.x % D::kSlices, first = slice * kSliceColumns;
    const int width = Min(kSliceColumns, D::kH - first), thread = threadIdx.x;
    if (thread < width) {
      Inputs<D, 1> inputs;
      inputs.Load(call, token, first + thread);
      const Streams<D, 1> mixed = inputs.Mixed(call);
      if (call.residual_out) mixed.Store(call.residual_out, token, first + thread);
#pragma unroll
      for (int i = 0; i < D::kM; ++i) streams[i][thread] = mixed.at[i][0];
    }
    hw::SyncBlock();

    const int rows = RowCount(call.variant, D::kM), lane = thread % kWarp;
    for (int row = thread / kWarp; row <= rows; row += kThreads / kWarp) {
      float sum = 0;
      for (int column = lane; column < width; column += kWarp) {
#pragma unroll
        for (int i = 0; i < D::kM; ++i) {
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

// On tensor cores. A block takes one slice of a run of tokens, and as many rows as fit.
template <class D>
struct TensorPartialsKernel {
  static constexpr int kWarps = kSliceColumns / kWarpColumns<D>;
  // Some GPUs give a block only 99 KB of shared memory.
  static constexpr int kWeightBytes = 72 * 1024;
  static constexpr int kRowTileBytes = kTileRows * D::kM * kSliceColumns * sizeof(float);
  static constexpr int kRowTiles = Min(CeilDiv(D::kRows, kTileRows), kWeightBytes / kRowTileBytes);
  static constexpr int kBlockRows = kRowTiles * kTileRows;
  using Block = Projector<D, kWarps, kRowTiles, D::kSlices>;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kClusterBlocks = 1;

  struct Shared {
    typename Block::Weights weights;
    // Tiles take turns, so that one barrier a tile is enough.
    float sums[2][kWarps][Block::kSquares + 1][kTileTokens];
  };

  static MHC_SHARED int BlocksPerRun(const Variant& variant) {
    return D::kSlices * CeilDiv(RowCount(variant, D::kM), kBlockRows);
  }

  static MHC_DEVICE void Main(const Call& call, Runs runs, float* partials) {
    Shared& shared = hw::Shared<Shared>();
    const int all_rows = RowCount(call.variant, D::kM), per_run = BlocksPerRun(call.variant);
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
      block.Step(tile, leads ? call.residual_out : nullptr, sums[Block::warp()]);
      hw::SyncBlock();
      const int token = tile * kTileTokens + threadIdx.x % kTileTokens;
      if (token >= run.tokens) continue;
      float* out = partials + PartialsOffset<D>(run.first + token, slice, all_rows);
      for (int i = threadIdx.x / kTileTokens; i < rows.count + leads; i += kThreads / kTileTokens) {
        const bool is_row = i < rows.count;
        out[is_row ? rows.first + i : all_rows] =
            SumOverWarps(sums, is_row ? i : Block::kSquares, token % kTileTokens);
      }
    }
  }
};

}  // namespace mhc::cuda
