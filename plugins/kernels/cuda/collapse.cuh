// The second launch of the two-launch schedules, and the only one for a head that has no `fn`.
// A block takes one token: it adds up the partial sums, then collapses the streams and normalises
// the result, while its last warp does Sinkhorn.
#pragma once

#include "kernels/cuda/gates.cuh"
#include "kernels/cuda/streams.cuh"

namespace mhc::cuda {

// A thread takes N columns at a time. Without kMayPost, the call must have no POST.
template <class D, int N, bool kMayPost>
struct CollapseKernel : PlainKernel {
  static constexpr int kM = D::kM;
  static constexpr int kWorkerWarps = Min(CeilDiv(D::kH / N, kWarp), 8);
  static constexpr int kWorkers = kWorkerWarps * kWarp;
  static constexpr int kWarps = kWorkerWarps + 1;
  static constexpr int kThreads = kWarps * kWarp;

  struct Shared {
    float sums[kWarps][D::kRows + D::kGroups];
    float weights[kM];
    // What the last warp finishes: C's logits, or all of a program's totals.
    float logits[D::kGenerated ? D::kRows + D::kGroups : kM * kM];
    float hidden_squares[kWorkerWarps];
  };

  // Finishes one token. It computes the call's POST again, and does not write `residual_out`.
  static MHC_DEVICE void Main(const Call& call, const float* partials) {
    hw::AwaitPreviousKernel();
    Shared& shared = hw::Shared<Shared>();
    // The last tokens go first: what the first launch wrote last is still in L2.
    const Token token = gridDim.x - 1 - blockIdx.x;
    // The first streams are on their way while the gates are made.
    Inputs<D, N, kMayPost> inputs;
    inputs.Load(call, token, Min<int>(threadIdx.x % kWorkers * N, D::kH - N));
    if (RowCount<D>(call.variant)) MakeGates(call, token, partials, shared);
    if (call.variant.gate != Gate::kOwn && threadIdx.x < kM) {
      const bool given = call.variant.gate == Gate::kDelayed;
      shared.weights[threadIdx.x] = given ? call.pre[Offset(token, kM, threadIdx.x)] : 1.0f / kM;
    }
    // Wait for the collapse's weights and for the logits.
    hw::SyncBlock();
    if (threadIdx.x < kWorkers) {
      Collapse(call, token, inputs, shared);
    } else if constexpr (D::kGenerated) {
      if (threadIdx.x != kWorkers) return;
      const TokenGates<D> gates(call, call.scale, call.base, shared.logits);
      gates.EmitGates(token);
      gates.EmitComb(token);
    } else if (threadIdx.x == kWorkers && HasSinkhorn(call.variant)) {
      Sinkhorn<kM>::Solve(call, token, shared.logits);
    }
  }

  // Adds up the token's partial sums, and leaves the collapse's weights and the logits in `shared`.
  static MHC_DEVICE void MakeGates(const Call& call, Token token, const float* partials,
                                   Shared& shared) {
    const int rows = RowCount<D>(call.variant), warp = threadIdx.x / kWarp;
    GateRow<kM> gate;
    if constexpr (!D::kGenerated) gate.Load(call, Min<int>(threadIdx.x, rows - 1));
    // Each warp adds up its share of the slices, a lane for each row.
    for (int row = threadIdx.x % kWarp; row <= rows + D::kGroups - 1; row += kWarp) {
      float sum = 0;
#pragma unroll 8
      for (int i = 0; i < CeilDiv(D::kSlices, kWarps); ++i) {
        const int slice = i * kWarps + warp;
        if (slice < D::kSlices) sum += partials[PartialsOffset<D>(token, slice, rows) + row];
      }
      shared.sums[warp][row] = sum;
    }
    // Wait for every warp's share. Then a thread finishes each row.
    hw::SyncBlock();
    if constexpr (D::kGenerated) {
      RunProgram(call, shared);
    } else {
      FinishRows(call, token, rows, gate, shared);
    }
  }

  // Turns each row's sums into its gate. `gate` has been loaded for this thread's first row.
  static MHC_DEVICE void FinishRows(const Call& call, Token token, int rows, GateRow<kM> gate,
                                    Shared& shared) {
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

  // One thread makes the pre gate, while the others leave the totals for the last warp.
  static MHC_DEVICE void RunProgram(const Call& call, Shared& shared) {
    const auto total = [&](int row) {
      return SumOf<kWarps>([&](int warp) { return shared.sums[warp][row]; });
    };
    for (int row = threadIdx.x; row < D::kRows + D::kGroups; row += kThreads) {
      shared.logits[row] = total(row);
    }
    if (threadIdx.x != kWorkers || call.variant.gate != Gate::kOwn) return;
    const auto squares = [&](int group) { return total(D::kRows + group); };
    TokenGates<D>::Pre(call, call.scale, call.base, total, squares, shared.weights);
  }

  // Writes the hidden state.
  static MHC_DEVICE void Collapse(const Call& call, Token token, Inputs<D, N, kMayPost>& inputs,
                                  Shared& shared) {
    float weights[kM];
    LoadFloats<1>(shared.weights, weights);
    float squares = 0;
    // Collapse and store each pack, while the next is loaded.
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
    // Wait for every worker's squares, but not for Sinkhorn.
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
