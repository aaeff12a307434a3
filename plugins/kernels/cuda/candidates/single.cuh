// A boundary or head for the few tokens of decoding, where only latency counts. From sm_90 on.
//
// A cluster takes a single tile, so there is no loop, and `fn` goes straight into registers. Three
// choices each shorten the path from the previous kernel's end to this one's:
//
//   kEarly   The weights are loaded and split while the previous kernel still runs.
//   kGram    The streams' products with each other cross the cluster along with the other sums.
//            They give the hidden state's norm, which then needs no exchange of its own.
//   kApart   A second cluster makes C, so that the first loads and multiplies a third of `fn`.
//
// Sinkhorn has a warp of its own, and runs beside the collapse.
#pragma once

#include "kernels/cuda/candidates/links.cuh"
#include "kernels/cuda/candidates/worker.cuh"
#include "kernels/cuda/gates.cuh"

namespace mhc::cuda {

// S has the fields of `Single` in mhc_export/codegen/cuda_candidates.py, and kPost.
template <class D, class S>
class SingleKernel : public PlainKernel {
  using G = typename D::Gates;
  static constexpr int kM = D::kM;
  static constexpr int kCombRows = D::kRows - G::kFirstCombRow;
  using W =
      Worker<D, S, CeilDiv(S::kApart ? Max(Max(G::kGateRows, kCombRows), 1) : D::kRows, kTileRows)>;
  // The upper triangle of the Gram matrix, row by row.
  static constexpr int kPairs = S::kGram ? kM * (kM + 1) / 2 : 0;
  using T = Tally<D, S::kBlocks, kTileTokens, kPairs>;
  using Link = ClusterLink<T, 1>;
  using Vector = Pack<D, D::kVector>;

  // The norm is a sum of products of both signs, each rounded in fp32. If it has cancelled to
  // less than this share of its diagonal, the second exchange is made after all. Above it, the
  // inverse RMS is off by less than 2^-13, which is a quarter of the rounding of fp16.
  static constexpr float kLeastShare = 1.0f / 16;
  static_assert(!S::kGram || D::kDType != DType::kFp32);

 public:
  static constexpr bool kNeedsSm90 = true;
  static constexpr int kClusterBlocks = S::kBlocks;
  static constexpr int kResidentBlocks = 1;
  static constexpr int kThreads = W::kThreads + kWarp;
  static constexpr int kTeamsPerRun = S::kApart ? 2 : 1;

  struct Shared {
    typename W::Shared worker;
    typename Link::Shared link;
    typename T::Sums sums[W::kWarps], totals;
    GateParameters<D> parameters;
    // The second exchange, of the hidden state's squares.
    float warp_squares[W::kWarps][kTileTokens], block_squares[S::kBlocks][kTileTokens];
    hw::Mailbox mailbox;
  };

  static Runs Divide(int64_t tokens, int) { return Runs::Of(tokens, CeilDiv(tokens, kTileTokens)); }
  static size_t WorkspaceBytes(int64_t) { return 0; }

  static MHC_DEVICE void Main(const Call& call, Runs runs, void*) {
    if constexpr (hw::kHasClusters) {
      const int team = blockIdx.x / S::kBlocks;
      SingleKernel(call, runs.At(team / kTeamsPerRun, call.tokens), !S::kApart || team % 2)
          .TakeRole();
    }
  }

 private:
  MHC_DEVICE SingleKernel(const Call& call, Run run, bool leads)
      : call_(call),
        shared_(hw::Shared<Shared>()),
        link_(shared_.link, nullptr),
        run_(run),
        leads_(leads) {}

  // This cluster's rows of `fn`.
  MHC_DEVICE Rows rows() const {
    if (!S::kApart) return {0, D::kRows};
    return leads_ ? Rows{0, G::kGateRows} : Rows{G::kFirstCombRow, kCombRows};
  }

  // Lanes past the last token read the last one, and write nothing.
  MHC_DEVICE int index() const { return Min(W::token_in_tile(), run_.tokens - 1); }
  MHC_DEVICE bool writes(int vector) const {
    return leads_ && W::token_in_tile() < run_.tokens && W::has_column(vector);
  }

  MHC_DEVICE void TakeRole() {
    const bool works = threadIdx.x < W::kThreads;
    if (threadIdx.x == 0) shared_.mailbox.Open();
    link_.Open();
    W worker(call_, shared_.worker);
    const auto read_weights = [&] {
      if (works) {
        worker.LoadWeights(rows());
      } else {
        shared_.parameters.template Load<kWarp>(call_, threadIdx.x % kWarp);
      }
    };
    if constexpr (S::kEarly) {
      read_weights();
    } else if (threadIdx.x % kWarp == 0 && run_.first == 0) {
      PrefetchShare<S::kBlocks*(W::kWarps + 1)>(call_.fn + rows().first * kM * D::kH,
                                                rows().count * kM * D::kH,
                                                T::rank() * (W::kWarps + 1) + threadIdx.x / kWarp);
    }
    // Wait for the cluster, and for the kernel that makes the inputs.
    link_.Connect();
    hw::AwaitPreviousKernel();

    // Load the tile, POST it and project it.
    Inputs<D, D::kVector, S::kPost> inputs[S::kVectors];
    float weights[kM] = {};
    typename W::Tile streams[S::kVectors] = {};
#pragma unroll
    for (int vector = 0; vector < S::kVectors; ++vector) {
      if (works) inputs[vector].Load(call_, run_.first + index(), W::column(vector));
    }
    if (call_.variant.gate == Gate::kDelayed) {
      LoadFloats<1>(call_.pre + Offset(run_.first + index(), kM), weights);
    }
    if constexpr (!S::kEarly) read_weights();
    if (works) Project(worker, inputs, streams);

    // Wait for every warp's sums, and send them. Then wait for every block's, and add them up.
    hw::SyncBlock();
    T::template Send<kThreads>(link_, 0, shared_.sums, threadIdx.x, run_.tokens);
    T::template Receive<kThreads>(link_, 0, shared_.totals, threadIdx.x, run_.tokens);
    hw::SyncBlock();
    if (!works) {
      Solve();
    } else if (leads_) {
      Collapse(worker, streams, weights);
    }
    link_.Close();
  }

  MHC_DEVICE void Project(const W& worker,
                          const Inputs<D, D::kVector, S::kPost> (&inputs)[S::kVectors],
                          typename W::Tile (&streams)[S::kVectors]) const {
    typename W::Accumulators products;
#pragma unroll
    for (int vector = 0; vector < S::kVectors; ++vector) {
      streams[vector] = inputs[vector].Mixed(call_);
      if (S::kPost && call_.residual_out && writes(vector)) {
        streams[vector].Store(call_.residual_out, run_.first + index(), W::column(vector));
      }
      if (!W::has_column(vector)) streams[vector] = {};
      worker.Project(streams[vector], vector, products);
    }
    auto& sums = shared_.sums[threadIdx.x / kWarp];
    W::Finish(products).template Store<T>(sums.at, rows());
    if (!S::kGram || !leads_ || !call_.variant.norm) return;
    ForPairs([&](int pair, int i, int j) {
      float sum = 0;
#pragma unroll
      for (int n = 0; n < S::kVectors * D::kVector; ++n) {
        const typename W::Tile& tile = streams[n / D::kVector];
        sum = fmaf(tile.at[i][n % D::kVector], tile.at[j][n % D::kVector], sum);
      }
      sum = SumOverLanes<4>(sum);
      if (int(threadIdx.x % 4) == pair % 4) sums.at[W::token_in_tile()][T::kExtras + pair] = sum;
    });
  }

  template <class Use>
  static MHC_DEVICE void ForPairs(const Use& use) {
#pragma unroll
    for (int i = 0; i < kM * kM; ++i) {
      const int row = i / kM, column = i % kM;
      if (S::kGram && row <= column) use(i - row * (row + 1) / 2, row, column);
    }
  }

  MHC_DEVICE TokenGates<D> Gates(int index) const {
    const GateParameters<D>& parameters = shared_.parameters;
    return {call_, parameters.scale(), parameters.base(call_), shared_.totals.at[index],
            T::kSquares};
  }

  // Stores the gates and C of the tokens that this block owns, one in each lane.
  MHC_DEVICE void Solve() const {
    const int index = threadIdx.x % kWarp * S::kBlocks + T::rank();
    if (index >= run_.tokens) return;
    if (!leads_ || !S::kApart) Gates(index).EmitComb(run_.first + index);
    if (leads_) Gates(index).EmitGates(run_.first + index);
  }

  // Writes the hidden state. `weights` are the given ones, if the op has any.
  MHC_DEVICE void Collapse(const W& worker, const typename W::Tile (&streams)[S::kVectors],
                           float (&weights)[kM]) const {
    if (call_.variant.gate != Gate::kDelayed) Gates(index()).Pre(weights);
    Vector hidden[S::kVectors];
#pragma unroll
    for (int vector = 0; vector < S::kVectors; ++vector) {
      hidden[vector] = streams[vector].Collapse(weights);
    }
    if (call_.variant.norm) {
      const float squares = HiddenSquares(hidden, weights);
      const float inverse_rms = InverseRms(squares, D::kH, call_.recipe.norm_eps);
#pragma unroll
      for (int vector = 0; vector < S::kVectors; ++vector) {
        hidden[vector] = worker.Normalised(hidden[vector], vector, inverse_rms);
      }
    }
#pragma unroll
    for (int vector = 0; vector < S::kVectors; ++vector) {
      const uint64_t offset = Offset(run_.first + index(), D::kH, W::column(vector));
      if (writes(vector)) hidden[vector].Store(call_.hidden, offset);
    }
  }

  // The sum of the hidden state's squares over all of H, for this lane's token.
  MHC_DEVICE float HiddenSquares(const Vector (&hidden)[S::kVectors],
                                 const float (&weights)[kM]) const {
    float diagonal = 0, rest = 0;
    ForPairs([&](int pair, int i, int j) {
      float& sum = i == j ? diagonal : rest;
      sum = fmaf(weights[i] * weights[j], shared_.totals.at[index()][T::kExtras + pair], sum);
    });
    const float quick = fmaf(2.0f, rest, diagonal);
    const bool sound = S::kGram && quick >= kLeastShare * diagonal;
    // Every warp of the cluster has the same totals, so all of them go the same way.
    if (S::kGram && hw::AllLanes(sound)) return quick;
    const float exchanged = ExchangeSquares(hidden);
    return sound ? quick : exchanged;
  }

  MHC_DEVICE float ExchangeSquares(const Vector (&hidden)[S::kVectors]) const {
    SquareSums<D> squares;
#pragma unroll
    for (int vector = 0; vector < S::kVectors; ++vector) squares.Add(hidden[vector]);
    squares.Store(shared_.warp_squares[threadIdx.x / kWarp]);
    // Wait for every worker's squares, and send them to every block.
    hw::SyncSome<W::kThreads>();
    hw::Mailbox& mailbox = shared_.mailbox;
    if (threadIdx.x == 0) mailbox.Expect(sizeof shared_.block_squares);
    for (int i = threadIdx.x; i < S::kBlocks * kTileTokens; i += W::kThreads) {
      const int token = i % kTileTokens;
      const float sum =
          SumOf<W::kWarps>([&](int warp) { return shared_.warp_squares[warp][token]; });
      mailbox.Send(i / kTileTokens, &shared_.block_squares[T::rank()][token], sum);
    }
    // Wait for every block's.
    mailbox.Await(0);
    return SumOf<S::kBlocks>([&](int block) { return shared_.block_squares[block][index()]; });
  }

  const Call& call_;
  Shared& shared_;
  Link link_;
  const Run run_;
  const bool leads_;  // whether this cluster writes the streams and the hidden state
};

}  // namespace mhc::cuda
