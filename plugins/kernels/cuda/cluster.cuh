// A whole boundary in one launch and one pass over memory, for sm_90 and later.
//
// The blocks of a cluster divide H, and keep their columns of `fn` in shared memory for a whole run
// of tokens. A tile's streams stay in registers from POST to the collapse. Three tiles are under
// way at once, so that the sums of one cross the cluster while the next is computed:
//
//   step s:  POST and project tile s | receive | normalise tile s - 2 | collapse tile s - 1 | send
#pragma once

#include "kernels/cuda/exchange.cuh"
#include "kernels/cuda/gates.cuh"

namespace mhc::cuda {

struct ClusterPlan {
  Runs runs;
  // Whether each run has a second cluster, for C alone. That takes two thirds of `fn` and all of
  // Sinkhorn off the path to the hidden state, at the price of reading the inputs twice.
  bool comb_apart;
  // How many tiles ahead of the one being computed the inputs are brought into L2.
  int prefetch_tiles;
};

template <class D, int kBlocks>
class ClusterKernel {
  static constexpr int kM = D::kM;
  static constexpr int kWarps = CeilDiv(D::kH, kBlocks* kWarpColumns<D>);
  static constexpr int kRowTiles = CeilDiv(D::kRows, kTileRows);
  using Block = Projector<D, kWarps, kRowTiles, kBlocks>;
  using Sums = Exchange<kBlocks, kWarps, Block::kSquares>;

 public:
  // The four lanes of a token compute one pre gate each. Beyond 16 warps, registers run out.
  static constexpr bool kExists = D::kVectorises && kM <= 4 && kWarps <= 16;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kClusterBlocks = kBlocks;

  struct Shared {
    typename Block::Weights weights;
    Sums exchange;
    alignas(kVectorBytes) float norm_weight[Block::kColumns];
    GateRow<kM> gate_rows[kWarp];  // of this cluster's rows
    float given_weights[2][kWarp];
    float logits[kM * kM];
  };

  static MHC_DEVICE void Main(const Call& call, ClusterPlan plan) {
    if constexpr (hw::kHasClusters) {
      const int cluster = blockIdx.x / kBlocks;
      Rows rows{0, RowCount(call.variant, kM)};
      if (plan.comb_apart) rows = cluster % 2 ? Rows{0, 2 * kM} : Rows{2 * kM, kM * kM};
      const auto run = plan.runs.At(plan.comb_apart ? cluster / 2 : cluster, call.tokens);
      ClusterKernel(call, rows, run).Walk(plan.prefetch_tiles);
    }
  }

 private:
  MHC_DEVICE ClusterKernel(const Call& call, Rows rows, Run run)
      : call_(call),
        shared_(hw::Shared<Shared>()),
        rows_(rows),
        run_(run),
        block_(call, shared_.weights, rows, run, Sums::rank()) {}

  // Whether this cluster writes the streams and the hidden state.
  MHC_DEVICE bool leads() const { return rows_.first == 0; }
  MHC_DEVICE bool normalises() const { return leads() && call_.variant.norm; }
  MHC_DEVICE bool copies_given_weights() const {
    return call_.variant.gate == Gate::kDelayed && Block::warp() == 0;
  }
  // The last warp has the least to do in an exchange, so it makes the gates of the owned tokens.
  static MHC_DEVICE bool makes_gates() {
    return Block::warp() == kWarps - 1 && Sums::rank() < kTileTokens;
  }

  MHC_DEVICE void Walk(int prefetch_tiles) {
    Sums& exchange = shared_.exchange;
    Begin(prefetch_tiles);
    const int tiles = run_.tiles(), rounds = tiles + normalises();
    typename Block::Tile previous = {}, current = {};
    Pack<D, D::kVector> hidden = {};
    for (int step = 0;; ++step) {
      const int round = step - 1;
      auto* sums = exchange.sums(step)[Block::warp()];
      if (step < tiles) {
        PrefetchTile(step + prefetch_tiles);
        if (copies_given_weights()) CopyGivenWeights(step);
        current = block_.Step(step, leads() ? call_.residual_out : nullptr, sums);
      }
      if (step > 0) exchange.Await(round);
      if (step > 1 && normalises()) Normalise(step - 2, hidden, exchange.HiddenSquares(round));
      if (step > 0 && step <= tiles) {
        const float inverse_rms =
            InverseRms(exchange.Squares(round), kM * D::kH, call_.recipe.rms_eps);
        if (leads()) hidden = Collapse(round, previous, inverse_rms, sums);
        if (makes_gates()) EmitGates(round, inverse_rms);
      }
      if (step == rounds) break;
      if (copies_given_weights()) hw::AwaitCopies();
      exchange.Send(step, step < tiles ? rows_.count : 0);
      previous = current;
    }
    // No block leaves while another may still be writing to it, or it to another.
    hw::ArriveAtCluster();
    if (rows_.first + rows_.count > 2 * kM && Sums::rank() < kTileTokens) SolveSinkhorn();
    hw::AwaitCluster();
  }

  MHC_DEVICE void Begin(int prefetch_tiles) {
    shared_.exchange.Open();
    hw::ArriveAtCluster();
    if (Block::lane() == 0 && run_.first == 0) {
      PrefetchShare<kBlocks * kWarps>(call_.fn + rows_.first * kM * D::kH, rows_.count * kM * D::kH,
                                      Sums::rank() * kWarps + Block::warp());
    }
    hw::AwaitPreviousKernel();
    GateRow<kM> gate_row;
    gate_row.Load(call_, rows_.first + Min(Block::lane(), rows_.count - 1));
    if (normalises() && Block::token_in_tile() < Block::kFragments) {
      const int part = 4 * Block::token_in_tile();
      hw::CopyAsync(norm_weight() + part, call_.norm_weight + block_.column() + part, true);
    }
    block_.Start();
#pragma unroll 1
    for (int tile = 1; tile < prefetch_tiles; ++tile) PrefetchTile(tile);
    block_.SplitWeights();
    if (Block::warp() == 0) shared_.gate_rows[Block::lane()] = gate_row;
    hw::AwaitCluster();
  }

  // Brings one of kParts equal parts of `count` values into L2.
  template <int kParts, class T>
  static MHC_DEVICE void PrefetchShare(const T* values, uint32_t count, uint32_t part) {
    const uint32_t units = count * sizeof(T) / kVectorBytes, share = CeilDiv(units, kParts);
    if (part * share >= units) return;
    hw::Prefetch(reinterpret_cast<const char*>(values) + part * share * kVectorBytes,
                 Min(share, units - part * share) * kVectorBytes);
  }

  // Blocks ask for whole tokens, so DRAM sees long reads, and the loads into registers wait only
  // for L2. The warp that asks has no other task of its own.
  MHC_DEVICE void PrefetchTile(int tile) const {
    const int index = tile * kTileTokens + Sums::rank() % kTileTokens;
    if (threadIdx.x != Max(kWarps - 2, 0) * kWarp || index >= run_.tokens) return;
    const auto prefetch = [&](const void* tensor, uint32_t width) {
      const auto* values = static_cast<const typename D::Element*>(tensor);
      PrefetchShare<kBlocks / kTileTokens>(values + Offset(run_.first + index, width), width,
                                           Sums::rank() / kTileTokens);
    };
    prefetch(call_.residual, call_.variant.equal ? D::kH : kM * D::kH);
    if (call_.variant.has_post) prefetch(call_.x, D::kH);
  }

  // Not a load into a register: a warp that waits for one of those waits for the next tile too.
  MHC_DEVICE void CopyGivenWeights(unsigned tile) const {
    const int stream = Min(Block::lane() % 4, kM - 1);
    hw::CopyAsync(&shared_.given_weights[tile % 2][Block::lane()],
                  call_.pre + Offset(block_.token(tile), kM, stream));
  }

  // This thread's columns of the norm's weight.
  MHC_DEVICE float* norm_weight() const {
    return shared_.norm_weight + Block::warp() * kWarpColumns<D> + Block::lane() % 4 * D::kVector;
  }

  // The hidden state before the norm. It is stored if there is none; else its squares go to `sums`.
  MHC_DEVICE Pack<D, D::kVector> Collapse(unsigned tile, const typename Block::Tile& streams,
                                          float inverse_rms, typename Block::WarpSums* sums) const {
    const int token = Block::token_in_tile(), stream = Block::lane() % 4;
    float weight;
    if (call_.variant.gate == Gate::kDelayed) {
      weight = shared_.given_weights[tile % 2][Block::lane()];
    } else {
      const float product = shared_.exchange.PreProduct(tile, stream, token);
      weight = shared_.gate_rows[stream].Pre(call_, product * inverse_rms);
    }
    float weights[kM];
#pragma unroll
    for (int i = 0; i < kM; ++i) weights[i] = hw::Shuffle<4>(weight, i);
    const auto hidden = streams.Collapse(weights);
    if (call_.variant.norm) {
      SquareSums<D> squares;
      squares.Add(hidden);
      squares.Store(sums[Sums::kHiddenSquares]);
    } else {
      StoreHidden(tile, hidden);
    }
    return hidden;
  }

  MHC_DEVICE void Normalise(int tile, const Pack<D, D::kVector>& hidden, float squares) const {
    const float inverse_rms = InverseRms(squares, D::kH, call_.recipe.norm_eps);
    StoreHidden(tile, hidden.Normalised(inverse_rms, norm_weight()));
  }

  MHC_DEVICE void StoreHidden(int tile, const Pack<D, D::kVector>& hidden) const {
    if (!block_.writes(tile)) return;
    hidden.Store(call_.hidden, Offset(block_.token(tile), D::kH, block_.column()));
  }

  // A lane for each row of the token that this block owns.
  MHC_DEVICE void EmitGates(int tile, float inverse_rms) const {
    inverse_rms = hw::Shuffle<kWarp>(inverse_rms, 4 * Sums::rank());
    const int token = tile * kTileTokens + Sums::rank(), row = Block::lane();
    if (token >= run_.tokens || row >= rows_.count) return;
    const float z = shared_.exchange.OwnedProduct(tile, row) * inverse_rms;
    shared_.gate_rows[row].Emit(call_, run_.first + token, rows_.first + row, z, logits(token));
  }

  // Where an owned token's logits wait for Sinkhorn: in C's own place, unless there is only one.
  MHC_DEVICE float* logits(int token) const {
    return run_.tiles() == 1 ? shared_.logits
                             : call_.comb_out + Offset(run_.first + token, kM * kM);
  }

  // Sinkhorn is a long serial chain, so it is done once, at the end, with a thread for each token.
  MHC_DEVICE void SolveSinkhorn() const {
    hw::SyncBlock();
    const int first = threadIdx.x * kTileTokens + Sums::rank();
    for (int token = first; token < run_.tokens; token += kThreads * kTileTokens) {
      Sinkhorn<kM>::Solve(call_, run_.first + token, logits(token));
    }
  }

  const Call& call_;
  Shared& shared_;
  const Rows rows_;
  const Run run_;
  Block block_;
};

}  // namespace mhc::cuda
