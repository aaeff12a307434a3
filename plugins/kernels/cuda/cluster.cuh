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

// How a launch divides its work.
struct ClusterPlan {
  Runs runs;
  // Whether each run has a second cluster, for C alone. That takes two thirds of `fn` and all of
  // Sinkhorn off the path to the hidden state, at the price of reading the inputs twice.
  bool comb_apart;
  // How many tiles ahead of the one being computed the inputs are brought into L2.
  int prefetch_tiles;
  // The workspace, where a program's totals wait for the end of the run.
  float* totals;
};

// The one-launch kernel. With kPaired, it saves shared memory and registers so that two blocks may
// share a processor.
template <class D, int kBlocks, bool kPaired = false>
class ClusterKernel : public PlainKernel {
  using G = typename D::Gates;
  static constexpr int kM = D::kM;
  static constexpr int kWarps = CeilDiv(D::kH, kBlocks* kWarpColumns<D>);
  static constexpr int kRowTiles = CeilDiv(D::kRows, kTileRows);
  using Block = Projector<D, kWarps, kRowTiles, kBlocks>;
  static constexpr int kPreRows = D::kGenerated ? G::kPreRows : 4;
  using Sums = Exchange<kBlocks, kWarps, Block::kSquares, kPreRows, D::kGroups, kPaired ? 1 : 2>;
  static constexpr int kTotals = D::kRows + D::kGroups;

  // The hand-written gates of this cluster's rows.
  struct GateRows {
    GateRow<kM> at[kPaired ? Block::kSquares : kWarp];
  };

 public:
  // The four lanes of a token compute one pre gate each, and its owner has a lane for each row.
  // Beyond 16 warps, registers run out.
  static constexpr bool kExists =
      D::kVectorises && kM <= 4 && D::kRows <= kWarp && kPreRows <= 8 && kWarps <= 16;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kClusterBlocks = kBlocks;
  static constexpr int kResidentBlocks = kPaired ? 2 : 0;

  // Returns the size of `ClusterPlan::totals`, which has a place for each of a token's clusters.
  static constexpr size_t WorkspaceBytes(int64_t tokens) {
    return D::kGenerated ? tokens * 2 * kTotals * sizeof(float) : 0;
  }

  struct Shared {
    typename Block::Weights weights;
    Sums exchange;
    alignas(kVectorBytes) float norm_weight[Block::kColumns];
    std::conditional_t<D::kGenerated, GateParameters<D>, GateRows> gates;
    float given_weights[2][kWarp];
    float logits[kPaired ? 1 : D::kGenerated ? kTotals : kM * kM];
  };

  static MHC_DEVICE void Main(const Call& call, ClusterPlan plan) {
    if constexpr (hw::kHasClusters) {
      const int cluster = blockIdx.x / kBlocks;
      constexpr Rows kGates{0, G::kGateRows}, kComb{G::kFirstCombRow, D::kRows - G::kFirstCombRow};
      Rows rows{0, RowCount<D>(call.variant)};
      if (plan.comb_apart) rows = cluster % 2 ? kGates : kComb;
      const auto run = plan.runs.At(plan.comb_apart ? cluster / 2 : cluster, call.tokens);
      ClusterKernel(call, plan, rows, run).Walk(plan.prefetch_tiles);
    }
  }

 private:
  MHC_DEVICE ClusterKernel(const Call& call, const ClusterPlan& plan, Rows rows, Run run)
      : call_(call),
        plan_(plan),
        shared_(hw::Shared<Shared>()),
        rows_(rows),
        run_(run),
        block_(call, shared_.weights, rows, run, Sums::rank()) {}

  // Whether this cluster writes the streams and the hidden state.
  MHC_DEVICE bool leads() const {
    return G::kFirstCombRow > 0 ? rows_.first == 0 : !plan_.comb_apart || blockIdx.x / kBlocks % 2;
  }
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
      // POST and project tile `step`, while the sums of the tile before cross the cluster.
      if (step < tiles) {
        PrefetchTile(step + prefetch_tiles);
        if (copies_given_weights()) CopyGivenWeights(step);
        current = block_.Step(step, leads() ? call_.residual_out : nullptr, sums);
      }
      // Wait for those sums. They came with the hidden state's squares of the tile before that.
      if (step > 0) exchange.Await(round);
      if (step > 1 && normalises()) Normalise(step - 2, hidden, exchange.HiddenSquares(round));
      // Make the gates of tile `round`, and collapse it.
      if (step > 0 && step <= tiles) {
        float norms[D::kGroups];
        Norms(round, norms);
        if (leads()) hidden = Collapse(round, previous, norms, sums);
        if (makes_gates()) EmitGates(round, norms);
      }
      if (step == rounds) break;
      // Wait for this tile's given weights, which the barrier in Send shows to the block.
      if (copies_given_weights()) hw::AwaitCopies();
      exchange.Send(step, step < tiles ? rows_.count : 0);
      previous = current;
    }
    // No block leaves while another may still be writing to it, or it to another.
    hw::ArriveAtCluster();
    const bool unfinished = D::kGenerated || rows_.first + rows_.count > 2 * kM;
    if (unfinished && Sums::rank() < kTileTokens) FinishGates();
    hw::AwaitCluster();
  }

  // Loads the weights and the first tile, and waits until every block can receive.
  MHC_DEVICE void Begin(int prefetch_tiles) {
    shared_.exchange.Open();
    hw::ArriveAtCluster();
    if (Block::lane() == 0 && run_.first == 0) {
      PrefetchShare<kBlocks * kWarps>(call_.fn + rows_.first * kM * D::kH, rows_.count * kM * D::kH,
                                      Sums::rank() * kWarps + Block::warp());
    }
    hw::AwaitPreviousKernel();
    GateRow<kM> gate_row;
    if constexpr (!D::kGenerated) {
      gate_row.Load(call_, rows_.first + Min(Block::lane(), rows_.count - 1));
    }
    if (normalises() && Block::token_in_tile() < Block::kFragments) {
      const int part = 4 * Block::token_in_tile();
      hw::CopyAsync(norm_weight() + part, call_.norm_weight + block_.column() + part, true);
    }
    block_.Start();
#pragma unroll 1
    for (int tile = 1; tile < prefetch_tiles; ++tile) PrefetchTile(tile);
    if constexpr (D::kGenerated) shared_.gates.template Load<kThreads>(call_, threadIdx.x);
    block_.SplitWeights();
    if constexpr (!D::kGenerated) {
      const bool has_place = !kPaired || Block::lane() < Block::kSquares;
      if (Block::warp() == 0 && has_place) shared_.gates.at[Block::lane()] = gate_row;
    }
    hw::AwaitCluster();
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

  // Copies a delayed gate's weights into shared memory. A warp that loaded them into registers
  // would wait for the next tile too.
  MHC_DEVICE void CopyGivenWeights(unsigned tile) const {
    const int stream = Min(Block::lane() % 4, kM - 1);
    hw::CopyAsync(&shared_.given_weights[tile % 2][Block::lane()],
                  call_.pre + Offset(block_.token(tile), kM, stream));
  }

  // This thread's columns of the norm's weight.
  MHC_DEVICE float* norm_weight() const {
    return shared_.norm_weight + Block::warp() * kWarpColumns<D> + Block::lane() % 4 * D::kVector;
  }

  // Reads the sums of squares of this lane's token. Hand-written gates get the inverse RMS instead.
  MHC_DEVICE void Norms(unsigned tile, float (&norms)[D::kGroups]) const {
#pragma unroll
    for (int i = 0; i < D::kGroups; ++i) norms[i] = shared_.exchange.Squares(tile, i);
    if (!D::kGenerated) norms[0] = InverseRms(norms[0], kM * D::kH, call_.recipe.rms_eps);
  }

  // Computes the weights of the collapse, for this lane's token.
  MHC_DEVICE void PreGate(unsigned tile, const float (&norms)[D::kGroups],
                          float (&weights)[kM]) const {
    const int token = Block::token_in_tile(), stream = Block::lane() % 4;
    float weight;
    if (call_.variant.gate == Gate::kDelayed) {
      weight = shared_.given_weights[tile % 2][Block::lane()];
    } else if constexpr (D::kGenerated) {
      float z[kPreRows + 1] = {};
#pragma unroll
      for (int row = 0; row < kPreRows; ++row) z[row] = shared_.exchange.Product(tile, row);
      return TokenGates<D>::Pre(
          call_, nullptr, shared_.gates.base(call_), [&](int row) { return z[row]; },
          [&](int group) { return norms[group]; }, weights);
    } else {
      const float product = shared_.exchange.PreProduct(tile, stream, token);
      weight = shared_.gates.at[stream].Pre(call_, product * norms[0]);
    }
#pragma unroll
    for (int i = 0; i < kM; ++i) weights[i] = hw::Shuffle<4>(weight, i);
  }

  // Returns the hidden state. With no norm it is stored, and with one its squares go to `sums`.
  MHC_DEVICE Pack<D, D::kVector> Collapse(unsigned tile, const typename Block::Tile& streams,
                                          const float (&norms)[D::kGroups],
                                          typename Block::WarpSums* sums) const {
    float weights[kM];
    PreGate(tile, norms, weights);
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

  // Makes the gates of the token that this block owns, a row in each lane. For a program it only
  // keeps the totals, for FinishGates.
  MHC_DEVICE void EmitGates(int tile, const float (&norms)[D::kGroups]) const {
    float owned[D::kGroups];
#pragma unroll
    for (int i = 0; i < D::kGroups; ++i) owned[i] = hw::Shuffle<kWarp>(norms[i], 4 * Sums::rank());
    const int token = tile * kTileTokens + Sums::rank(), row = Block::lane();
    if constexpr (D::kGenerated) {
#pragma unroll
      for (int i = 0; i < D::kGroups; ++i) {
        if (row == 0 && token < run_.tokens) logits(token)[D::kRows + i] = owned[i];
      }
    }
    if (token >= run_.tokens || row >= rows_.count) return;
    const float product = shared_.exchange.OwnedProduct(tile, row);
    if constexpr (D::kGenerated) {
      logits(token)[rows_.first + row] = product;
    } else {
      const float z = product * owned[0];
      shared_.gates.at[row].Emit(call_, run_.first + token, rows_.first + row, z, logits(token));
    }
  }

  // Where an owned token's logits wait for Sinkhorn: in C's own place, unless there is only one.
  // A program's totals wait in the workspace.
  MHC_DEVICE float* logits(int token) const {
    if (!kPaired && run_.tiles() == 1) return shared_.logits;
    return D::kGenerated ? plan_.totals + Offset(run_.first + token, 2 * kTotals, leads() * kTotals)
                         : call_.comb_out + Offset(run_.first + token, kM * kM);
  }

  // Sinkhorn is a long serial chain, so it is done once, at the end, with a thread for each token.
  // So is all of a program but its pre gate.
  MHC_DEVICE void FinishGates() const {
    // Wait for the last tile's logits.
    hw::SyncBlock();
    const int first = threadIdx.x * kTileTokens + Sums::rank();
    for (int token = first; token < run_.tokens; token += kThreads * kTileTokens) {
      if constexpr (D::kGenerated) {
        const TokenGates<D> gates(call_, nullptr, shared_.gates.base(call_), logits(token));
        if (leads()) gates.EmitGates(run_.first + token);
        if (!leads() || !plan_.comb_apart) gates.EmitComb(run_.first + token);
      } else {
        Sinkhorn<kM>::Solve(call_, run_.first + token, logits(token));
      }
    }
  }

  const Call& call_;
  const ClusterPlan& plan_;
  Shared& shared_;
  const Rows rows_;
  const Run run_;
  Block block_;
};

}  // namespace mhc::cuda
