// A boundary or head in one launch and one pass over memory, by warps that each have one role.
//
// A team of blocks divides H and walks over a run of tokens. Tiles pass through a ring in shared
// memory, and no barrier stops a whole block, so loads, arithmetic and exchanges all overlap:
//
//   loaders  keep the ring full; where warps are short, the relay does while its sums travel
//   workers  in step s: POST tile s in place and project it, collapse tile s - lag, and normalise
//            tile s - 2 lag
//   relays   in round s: add up step s's sums over the team, and make the collapse's weights
//   solver   makes the post gate and C of the tokens that its block owns, off everyone's path
//
// The team is a cluster, or with kClustered off, any blocks of a cooperative launch.
//
// Buffers are safe to use again for these reasons. Step s begins to write its sums only after
// round s - lag has ended, so `lag` buffers of sums and of weights are enough. A block sends round
// s only after it has received s - lag, which each block sent only after it had read s - 2 lag.
#pragma once

#include "kernels/cuda/candidates/links.cuh"
#include "kernels/cuda/candidates/stages.cuh"
#include "kernels/cuda/candidates/worker.cuh"
#include "kernels/cuda/gates.cuh"
#include "kernels/cuda/schedule.h"

namespace mhc::cuda {

// S has the fields of `Ring` in mhc_export/codegen/cuda_candidates.py, and kPost.
template <class D, class S>
class RingKernel : public PlainKernel {
  static constexpr int kM = D::kM;
  static constexpr int kLag = S::kLag;
  // A tile has one or more parts, of the tensor core's eight tokens.
  static constexpr int kParts = S::kTile / kTileTokens;
  using W = Worker<D, S, CeilDiv(D::kRows, kTileRows)>;
  // The extra sum is of the hidden state's squares.
  using T = Tally<D, S::kBlocks, S::kTile, 1>;
  using Link = std::conditional_t<S::kClustered, ClusterLink<T, 2 * kLag>, GridLink<T, 2 * kLag>>;
  using Vector = Pack<D, D::kVector>;

  static constexpr int kFirstRelay = W::kWarps + S::kLoaders;
  static constexpr int kSolver = kFirstRelay + S::kRelays;
  static constexpr int kSolvers = TokenGates<D>::kEmits;
  // The solver takes the owned tokens of so many tiles at once, a lane for each.
  static constexpr int kBatch = Min(8, kWarp / T::kOwned);

  static_assert(S::kTile % kTileTokens == 0 && S::kTile <= kWarp && kLag % S::kRelays == 0);
  static_assert(S::kStages > kLag && S::kStages + kLag <= Events::kTurns);
  static_assert(S::kLoaders > 0 || S::kRelays == 1);
  static_assert(S::kClustered || !S::kEarly, "a cooperative launch does not start early");

  // What a round gives the workers for a token.
  struct Answer {
    alignas(kVectorBytes) float weights[4];
    float inverse_rms;  // of the hidden state, `lag` tiles before
  };

 public:
  static constexpr bool kNeedsSm90 = S::kClustered || S::kFeed != kLanes;
  static constexpr bool kCooperative = !S::kClustered;
  static constexpr int kClusterBlocks = S::kClustered ? S::kBlocks : 1;
  static constexpr int kResidentBlocks = 1;
  static constexpr int kThreads = (kSolver + kSolvers) * kWarp;
  static constexpr int kTeamsPerRun = 1;

  struct Shared {
    Stages<D, S, W> stages;
    typename W::Shared worker;
    typename Link::Shared link;
    typename T::Sums sums[kLag][W::kWarps];
    typename T::Sums totals[S::kRelays];
    Answer answers[kLag][S::kTile];
    Quad queue[2][kBatch * T::kOwned][T::kQuads];
    GateParameters<D> parameters[S::kRelays + kSolvers];
    Events stepped, answered, queued, solved;
  };

  // Makes as many runs as the device has teams, so that each loads its weights once.
  static Runs Divide(int64_t tokens, int teams) {
    return ClusterRuns(tokens, Min(teams, kMostTeams));
  }

  static size_t WorkspaceBytes(int64_t tokens) {
    return Min<int64_t>(CeilDiv(tokens, kTileTokens), kMostTeams) * Link::kTeamBytes;
  }

  static MHC_DEVICE void Main(const Call& call, Runs runs, void* workspace) {
    if constexpr (hw::kHasClusters || !kNeedsSm90) {
      RingKernel(call, runs.At(blockIdx.x / S::kBlocks, call.tokens), workspace).TakeRole();
    }
  }

 private:
  static constexpr int kMostTeams = CeilDiv(512, S::kBlocks);

  MHC_DEVICE RingKernel(const Call& call, Run run, void* workspace)
      : call_(call),
        shared_(hw::Shared<Shared>()),
        link_(shared_.link, workspace),
        run_(run),
        tiles_(CeilDiv(run.tokens, S::kTile)),
        rounds_(tiles_ + (call.variant.norm ? kLag : 0)) {}

  static MHC_DEVICE int warp() { return threadIdx.x / kWarp; }
  static MHC_DEVICE int lane() { return threadIdx.x % kWarp; }
  static MHC_DEVICE bool owns_tokens() { return kSolvers && T::rank() < S::kTile; }

  MHC_DEVICE void TakeRole() {
    const bool loads = warp() >= W::kWarps && warp() < W::kWarps + Max(S::kLoaders, 1);
    shared_.stages.Open(call_);
    shared_.stepped.Open(W::kWarps);
    shared_.answered.Open(1);
    shared_.queued.Open(kBatch);
    shared_.solved.Open(1);
    link_.Open();
    if (lane() == 0 && run_.first == 0 && warp() < W::kWarps) {
      PrefetchShare<S::kBlocks * W::kWarps>(call_.fn, D::kRows * kM * D::kH,
                                            T::rank() * W::kWarps + warp());
    }
    // Wait until the events are open.
    hw::SyncBlock();
    // The first tiles are on their way while the team meets and the weights load.
    if (loads) StartLoading();
    link_.Connect();
    if (warp() < W::kWarps) {
      Work();
    } else if (warp() < kFirstRelay) {
      KeepLoading();
    } else if (warp() < kSolver) {
      Relay(warp() - kFirstRelay);
    } else {
      Solve();
    }
    link_.Close();
  }

  // Reads weights, and waits for the previous kernel: in this order only if they are constant.
  template <class Read>
  static MHC_DEVICE void ReadWeights(const Read& read) {
    if constexpr (S::kEarly) read();
    hw::AwaitPreviousKernel();
    if constexpr (!S::kEarly) read();
    hw::SyncWarp();
  }

  // The loaders.

  MHC_DEVICE void StartLoading() {
    hw::AwaitPreviousKernel();
#pragma unroll 1
    for (int tile = 0; tile < Min(tiles_, S::kStages); ++tile) {
      shared_.stages.Fill(call_, run_, tile, threadIdx.x - W::kThreads);
    }
#pragma unroll 1
    for (int tile = 0; tile != S::kPrefetch; ++tile) Prefetch(S::kStages + tile);
  }

  MHC_DEVICE void KeepLoading() {
#pragma unroll 1
    for (int step = 0; step < tiles_; ++step) {
      // Wait until the workers have written R' of tile `step`, and are done with `step - lag`.
      shared_.stepped.Await(step);
      Refill(step);
    }
  }

  // Stores the tile of a step that has ended, and loads another into the stage that it freed.
  MHC_DEVICE void Refill(int step) {
    constexpr bool kStores = S::kFeed == kBulkBoth && S::kPost;
    const int thread = threadIdx.x - W::kThreads, next = step - kLag + S::kStages;
    if constexpr (kStores) shared_.stages.Drain(call_, run_, step, thread);
    if (step >= kLag && next < tiles_) {
      // Wait until the freed stage has been stored.
      if constexpr (kStores) hw::AwaitStoreReads<kLag>();
      shared_.stages.Fill(call_, run_, next, thread);
      if (S::kPrefetch > 0) Prefetch(next + S::kPrefetch);
    }
    if (kStores && step == tiles_ - 1) hw::AwaitStores();
  }

  // Brings this block's part of a tile into L2. A tile is one piece, so DRAM sees long reads.
  MHC_DEVICE void Prefetch(int tile) const {
    if (threadIdx.x != W::kThreads || tile >= tiles_) return;
    const int tokens = Min(S::kTile, run_.tokens - tile * S::kTile);
    const auto prefetch = [&](const void* tensor, uint32_t width) {
      const auto* values = static_cast<const typename D::Element*>(tensor);
      PrefetchShare<S::kBlocks>(values + Offset(run_.first + tile * S::kTile, width),
                                tokens * width, T::rank());
    };
    prefetch(call_.residual, call_.variant.equal ? D::kH : kM * D::kH);
    if (S::kPost) prefetch(call_.x, D::kH);
  }

  // The workers.

  // A lane's columns of a tile's hidden state, before the norm.
  struct Hidden {
    Vector at[kParts][S::kVectors];
  };

  MHC_DEVICE void Work() {
    W worker(call_, shared_.worker);
    ReadWeights([&] { worker.LoadWeights({0, D::kRows}); });
    Hidden waiting[kLag] = {};  // for their norms, the oldest first
#pragma unroll 1
    for (int step = 0; step < rounds_ + kLag; ++step) {
      const int round = step - kLag;
      typename W::Sums products[kParts] = {};
      if (step < tiles_) {
        // Wait for the tile, then POST and project it.
        shared_.stages.AwaitTile(step);
#pragma unroll
        for (int part = 0; part < kParts; ++part) products[part] = Project(worker, step, part);
        // Here, since it also waits for stores to global memory, and the hidden state's follow.
        if constexpr (S::kFeed != kLanes && S::kPost) hw::FenceForBulk();
      }
      // Wait for the team's answer to step `round`. It also frees that step's buffer of sums.
      if (round >= 0) shared_.answered.Await(round);
      auto& sums = shared_.sums[unsigned(step) % kLag][warp()];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        products[part].template Store<T>(sums.at + part * kTileTokens, {0, D::kRows});
      }
      // Normalise the oldest waiting tile, and collapse tile `round` into the freed place.
      if (call_.variant.norm && round >= kLag) Normalise(worker, round - kLag, waiting[0]);
#pragma unroll
      for (int i = 1; i < kLag; ++i) waiting[i - 1] = waiting[i];
      if (round >= 0 && round < tiles_) waiting[kLag - 1] = Collapse(round, sums);
      // Hand the sums to a relay, and the stages to the loaders.
      if (step < rounds_) shared_.stepped.Announce(step);
    }
  }

  MHC_DEVICE typename W::Tile Read(int tile, int index, int vector) const {
    typename W::Tile streams;
#pragma unroll
    for (int i = 0; i < kM; ++i)
      streams.at[i] = shared_.stages.at(tile, index, i, W::place(vector));
    return streams;
  }

  MHC_DEVICE bool writes(int tile, int index, int vector) const {
    return tile * S::kTile + index < run_.tokens && W::has_column(vector);
  }
  MHC_DEVICE Token token(int tile, int index) const { return run_.first + tile * S::kTile + index; }

  MHC_DEVICE typename W::Sums Project(const W& worker, int tile, int part) const {
    const int index = part * kTileTokens + W::token_in_tile();
    typename W::Accumulators sums;
#pragma unroll
    for (int vector = 0; vector < S::kVectors; ++vector) {
      typename W::Tile streams = Read(tile, index, vector);
      if constexpr (S::kPost) streams = Post(streams, tile, index, vector);
      if (!W::has_column(vector)) streams = {};
      worker.Project(streams, vector, sums);
    }
    return W::Finish(sums);
  }

  // Returns R', and leaves it in the place of R for the collapse.
  MHC_DEVICE typename W::Tile Post(const typename W::Tile& residual, int tile, int index,
                                   int vector) const {
    constexpr int kUnit = kM == 4 ? 4 : 1;
    auto& stages = shared_.stages;
    float post[kM], comb[kM * kM];
    LoadFloats<kUnit>(stages.factors(tile, index).post, post);
    LoadFloats<kUnit>(stages.factors(tile, index).comb, comb);
    const Vector x = stages.at(tile, index, kM, W::place(vector));
    const typename W::Tile streams = residual.Mixed(x, post, comb);
#pragma unroll
    for (int i = 0; i < kM; ++i) stages.at(tile, index, i, W::place(vector)) = streams.at[i];
    if (S::kFeed != kBulkBoth && call_.residual_out && writes(tile, index, vector)) {
      streams.Store(call_.residual_out, token(tile, index), W::column(vector));
    }
    return streams;
  }

  // Returns the hidden state. With no norm it is stored, and with one its squares go to `sums`.
  MHC_DEVICE Hidden Collapse(unsigned tile, typename T::Sums& sums) const {
    Hidden hidden;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int index = part * kTileTokens + W::token_in_tile();
      const bool given = call_.variant.gate == Gate::kDelayed;
      float weights[kM];
      LoadFloats<kM == 4 ? 4 : 1>(given ? shared_.stages.factors(tile, index).pre
                                        : shared_.answers[tile % kLag][index].weights,
                                  weights);
      SquareSums<D> squares;
#pragma unroll
      for (int vector = 0; vector < S::kVectors; ++vector) {
        Vector& pack = hidden.at[part][vector];
        pack = Read(tile, index, vector).Collapse(weights);
        if (!W::has_column(vector)) pack = {};
        if (call_.variant.norm) {
          squares.Add(pack);
        } else {
          StoreHidden(tile, index, vector, pack);
        }
      }
      const float total = squares.Total();
      if (squares.holds_total()) sums.at[index][T::kExtras] = total;
    }
    return hidden;
  }

  MHC_DEVICE void Normalise(const W& worker, unsigned tile, const Hidden& hidden) const {
#pragma unroll
    for (int i = 0; i < kParts * S::kVectors; ++i) {
      const int part = i / S::kVectors, vector = i % S::kVectors;
      const int index = part * kTileTokens + W::token_in_tile();
      const float inverse_rms = shared_.answers[tile % kLag][index].inverse_rms;
      StoreHidden(tile, index, vector,
                  worker.Normalised(hidden.at[part][vector], vector, inverse_rms));
    }
  }

  MHC_DEVICE void StoreHidden(int tile, int index, int vector, const Vector& hidden) const {
    if (!writes(tile, index, vector)) return;
    hidden.Store(call_.hidden, Offset(token(tile, index), D::kH, W::column(vector)));
  }

  // The relays, which take turns.

  MHC_DEVICE void Relay(int relay) {
    GateParameters<D>& parameters = shared_.parameters[relay];
    ReadWeights([&] { parameters.template Load<kWarp>(call_, lane()); });
    typename T::Sums& totals = shared_.totals[relay];
#pragma unroll 1
    for (unsigned round = relay; int(round) < rounds_; round += S::kRelays) {
      // Wait for this block's sums, and send them.
      shared_.stepped.Await(round);
      T::template Send<kWarp>(link_, round, shared_.sums[round % kLag], lane(), S::kTile);
      if (S::kLoaders == 0 && int(round) < tiles_) Refill(round);
      // Wait for every block's, and add them up.
      T::template Receive<kWarp>(link_, round, totals, lane(), S::kTile);
      hw::SyncWarp();
      // Answer the workers, a lane for each token.
      if (lane() < S::kTile) {
        const float* sums = totals.at[lane()];
        Answer answer = {{}, InverseRms(sums[T::kExtras], D::kH, call_.recipe.norm_eps)};
        Gates(parameters, sums).Pre(answer.weights);
        shared_.answers[round % kLag][lane()] = answer;
      }
      shared_.answered.Announce(round);
      if (owns_tokens() && int(round) < tiles_) Enqueue(round, totals);
    }
  }

  MHC_DEVICE TokenGates<D> Gates(const GateParameters<D>& parameters, const float* totals) const {
    return {call_, parameters.scale(), parameters.base(call_), totals, T::kSquares};
  }

  // Passes the totals of a tile's owned tokens to the solver.
  MHC_DEVICE void Enqueue(unsigned tile, typename T::Sums& totals) {
    const unsigned batch = tile / kBatch;
    // Wait until the solver is done with this half of the queue.
    if (batch >= 2) shared_.solved.Await(batch - 2);
    for (int i = lane(); i < T::kOwned * T::kQuads; i += kWarp) {
      const int own = i / T::kQuads, index = own * S::kBlocks + T::rank();
      if (index >= S::kTile) break;
      shared_.queue[batch % 2][tile % kBatch * T::kOwned + own][i % T::kQuads] =
          totals.quad(index, i % T::kQuads);
    }
    // The run's last tile also stands for those that its batch lacks.
    const int arrivals = int(tile) == tiles_ - 1 ? kBatch - tile % kBatch : 1;
    for (int i = 0; i < arrivals; ++i) shared_.queued.Announce(batch);
  }

  // The solver.

  MHC_DEVICE void Solve() {
    GateParameters<D>& parameters = shared_.parameters[S::kRelays + kSolvers - 1];
    ReadWeights([&] { parameters.template Load<kWarp>(call_, lane()); });
#pragma unroll 1
    for (int batch = 0; owns_tokens() && batch * kBatch < tiles_; ++batch) {
      // Wait for a batch of totals, and finish a token in each lane.
      shared_.queued.Await(batch);
      const int tile = batch * kBatch + lane() / T::kOwned;
      const int index = lane() % T::kOwned * S::kBlocks + T::rank();
      if (lane() < kBatch * T::kOwned && index < S::kTile &&
          tile * S::kTile + index < run_.tokens) {
        const TokenGates<D> gates = Gates(parameters, shared_.queue[batch % 2][lane()][0].at);
        gates.EmitGates(token(tile, index));
        gates.EmitComb(token(tile, index));
      }
      shared_.solved.Announce(batch);
    }
  }

  const Call& call_;
  Shared& shared_;
  Link link_;
  const Run run_;
  const int tiles_;
  const int rounds_;
};

}  // namespace mhc::cuda
