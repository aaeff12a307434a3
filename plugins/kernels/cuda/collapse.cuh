// The second launch of the two-launch schedules, and the only one for a head that has no `fn`.
// A block takes one token: it adds up the partial sums, then collapses the streams and normalises
// the result, while its last warp does Sinkhorn.
#pragma once

#include "kernels/cuda/gates.cuh"
#include "kernels/cuda/streams.cuh"

namespace mhc::cuda {

template <class D, int N, bool kMayPost>
struct CollapseKernel {
  static constexpr int kM = D::kM;
  static constexpr int kWorkerWarps = Min(CeilDiv(D::kH / N, kWarp), 8);
  static constexpr int kWorkers = kWorkerWarps * kWarp;
  static constexpr int kWarps = kWorkerWarps + 1;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kClusterBlocks = 1;

  struct Shared {
    float sums[kWarps][D::kRows + 1];
    float weights[kM];
    float logits[kM * kM];
    float hidden_squares[kWorkerWarps];
  };

  // `call.residual_out` is not written. If the call has a POST, that is computed again.
  static MHC_DEVICE void Main(const Call& call, const float* partials) {
    hw::AwaitPreviousKernel();
    Shared& shared = hw::Shared<Shared>();
    // The last tokens go first: what the first launch wrote last is still in L2.
    const Token token = gridDim.x - 1 - blockIdx.x;
    // The first streams are on their way while the gates are made.
    Inputs<D, N, kMayPost> inputs;
    inputs.Load(call, token, Min<int>(threadIdx.x % kWorkers * N, D::kH - N));
    if (RowCount(call.variant, kM)) Gates(call, token, partials, shared);
    if (call.variant.gate != Gate::kOwn && threadIdx.x < kM) {
      const bool given = call.variant.gate == Gate::kDelayed;
      shared.weights[threadIdx.x] = given ? call.pre[Offset(token, kM, threadIdx.x)] : 1.0f / kM;
    }
    hw::SyncBlock();
    if (threadIdx.x < kWorkers) {
      Collapse(call, token, inputs, shared);
    } else if (threadIdx.x == kWorkers && HasSinkhorn(call.variant)) {
      Sinkhorn<kM>::Solve(call, token, shared.logits);
    }
  }

  static MHC_DEVICE void Gates(const Call& call, Token token, const float* partials,
                               Shared& shared) {
    const int rows = RowCount(call.variant, kM), warp = threadIdx.x / kWarp;
    GateRow<kM> gate;
    gate.Load(call, Min<int>(threadIdx.x, rows - 1));
    for (int row = threadIdx.x % kWarp; row <= rows; row += kWarp) {
      float sum = 0;
#pragma unroll 8
      for (int i = 0; i < CeilDiv(D::kSlices, kWarps); ++i) {
        const int slice = i * kWarps + warp;
        if (slice < D::kSlices) sum += partials[PartialsOffset<D>(token, slice, rows) + row];
      }
      shared.sums[warp][row] = sum;
    }
    hw::SyncBlock();
    for (int row = threadIdx.x; row < rows; row += kThreads) {
      if (row >= kThreads) gate.Load(call, row);
      float product = 0, squares = 0;
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        product += shared.sums[i][row];
        squares += shared.sums[i][rows];
      }
      const float z = product * InverseRms(squares, kM * D::kH, call.recipe.rms_eps);
      gate.Emit(call, token, row, z, shared.logits);
      if (row < kM && call.variant.gate == Gate::kOwn) shared.weights[row] = gate.Pre(call, z);
    }
  }

  static MHC_DEVICE void Collapse(const Call& call, Token token, Inputs<D, N, kMayPost>& inputs,
                                  Shared& shared) {
    float weights[kM];
    LoadFloats<1>(shared.weights, weights);
    float squares = 0;
#pragma unroll 1
    for (int column = threadIdx.x * N; column < D::kH; column += kWorkers * N) {
      const Pack<D, N> hidden = inputs.Mixed(call).Collapse(weights);
      if (column + kWorkers * N < D::kH) inputs.Load(call, token, column + kWorkers * N);
      hidden.Store(call.hidden, Offset(token, D::kH, column));
      squares += hidden.SumOfSquares();
    }
    if (!call.variant.norm) return;

    squares = SumOverLanes<kWarp>(squares);
    if (threadIdx.x % kWarp == 0) shared.hidden_squares[threadIdx.x / kWarp] = squares;
    hw::SyncSome<kWorkers>();
    squares = 0;
#pragma unroll
    for (int i = 0; i < kWorkerWarps; ++i) squares += shared.hidden_squares[i];
    const float inverse_rms = InverseRms(squares, D::kH, call.recipe.norm_eps);
    // Each thread reads back what it wrote itself, so no H is too wide to hold.
    for (int column = threadIdx.x * N; column < D::kH; column += kWorkers * N) {
      const uint64_t offset = Offset(token, D::kH, column);
      const auto hidden = Pack<D, N>::Load(call.hidden, offset);
      hidden.Normalised(inverse_rms, call.norm_weight + column).Store(call.hidden, offset);
    }
  }
};

}  // namespace mhc::cuda
