// POST and the tensor-core projection, for a block that keeps its columns of `fn` in shared memory
// and walks over tiles of tokens.
//
// Lane 4 * g + q of a warp holds token g of the tile, and vector q of the warp's columns, in every
// stream. A product may sum over k in any order, so these registers are the MMA's B operand as they
// stand: streams never pass through shared memory. `fn` is the A operand. Its eight rows are split
// into high and low bf16 parts, which fill the MMA's sixteen and keep 16 bits of each weight.
#pragma once

#include "kernels/cuda/streams.cuh"

namespace mhc::cuda {

template <class D>
constexpr int kWarpColumns = 4 * D::kVector;

// Takes the leading bf16 part off four values, and leaves the remainders, which are exact.
MHC_DEVICE void TakeBf16(float (&values)[4], uint32_t (&pairs)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) pairs[i] = hw::ToBf16Pair(values[2 * i], values[2 * i + 1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] -= FromBf16Pair(pairs[i / 2], i % 2);
}

// A warp's sums of squares, one for each token of the tile.
template <class D>
class SquareSums {
 public:
  MHC_DEVICE void Add(const Pack<D, D::kVector>& pack) {
    if constexpr (kOnTensorCores) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        hw::Mma(gram_[i % 2], {pack.words[i / 2 * 2], pack.words[i / 2 * 2 + 1]}, pack.words[i]);
      }
    } else {
      sum_ += pack.SumOfSquares();
    }
  }

  MHC_DEVICE void Store(float (&sums)[kTileTokens]) const {
    const unsigned g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
    const float sum = !kOnTensorCores ? SumOverLanes<4>(sum_)
                      : g % 2         ? gram_[0][1] + gram_[1][3]
                                      : gram_[0][0] + gram_[1][2];
    if (q == g / 2) sums[g] = sum;
  }

 private:
  // The tile times itself has the sums on its diagonal, for a quarter of the instructions. Two
  // neighbouring registers are an A operand as they stand: even words give the upper half of one
  // product, and odd words the lower half of another.
  static constexpr bool kOnTensorCores = D::kDType == DType::kBf16;
  float gram_[2][4] = {};
  float sum_ = 0;
};

template <class D, int kWarps, int kRowTiles, int kSlices>
class Projector {
 public:
  using Tile = Streams<D, D::kVector>;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kColumns = kWarps * kWarpColumns<D>;
  // Sums are indexed by the block's rows, and then by this.
  static constexpr int kSquares = kRowTiles * kTileRows;
  // An MMA takes four columns from each lane.
  static constexpr int kFragments = D::kVector / 4;

  struct alignas(16) Fragment {
    uint32_t words[4];
  };
  struct Weights {
    Fragment at[kWarps][kRowTiles][D::kM][kFragments][kWarp];
  };
  using WarpSums = float[kTileTokens];

  MHC_DEVICE Projector(const Call& call, Weights& weights, Rows rows, Run run, int slice)
      : call_(call),
        weights_(weights),
        rows_(rows),
        run_(run),
        column_(slice * kColumns + warp() * kWarpColumns<D> + lane() % 4 * D::kVector) {}

  static MHC_DEVICE int warp() { return threadIdx.x / kWarp; }
  static MHC_DEVICE int lane() { return threadIdx.x % kWarp; }
  static MHC_DEVICE int token_in_tile() { return lane() / 4; }

  // Lanes past the last token or column read the last one, and write nothing.
  MHC_DEVICE Token token(int tile) const { return run_.first + Min(index(tile), run_.tokens - 1); }
  MHC_DEVICE int column() const { return has_column() ? column_ : D::kH - D::kVector; }
  MHC_DEVICE bool writes(int tile) const { return index(tile) < run_.tokens && has_column(); }

  // Starts to load the first tile and the weights.
  MHC_DEVICE void Start() {
    inputs_.Load(call_, token(0), column());
    // Neighbouring lanes copy neighbouring bytes, each into the place of the lane that needs them.
#pragma unroll
    for (int pass = 0; pass < kFragments; ++pass) {
      const int piece = pass * kWarp + lane();
      const int row = piece / (4 * kFragments), fragment = piece % kFragments;
      const int column = column_ - lane() % 4 * D::kVector + piece % (4 * kFragments) * 4;
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        if (!HasRows(tile)) break;
        const bool wanted = tile * kTileRows + row < rows_.count && column < D::kH;
        const int first_row = rows_.first + tile * kTileRows;
        const float* source = call_.fn + (wanted ? (first_row + row) * D::kM * D::kH + column : 0);
#pragma unroll
        for (int i = 0; i < D::kM; ++i) {
          hw::CopyAsync(&Place(tile, i, fragment, piece / kFragments), source + i * D::kH, wanted);
        }
      }
    }
  }

  // Waits for the weights, and splits them where they lie. From here on each has one reader.
  MHC_DEVICE void SplitWeights() {
    hw::AwaitCopies();
    hw::SyncWarp();
#pragma unroll 1
    for (int tile = 0; HasRows(tile); ++tile) {
      // All are read before any is written, or each read would wait for the write before it.
      Fragment raw[D::kM * kFragments];
#pragma unroll
      for (int i = 0; i < D::kM * kFragments; ++i) {
        raw[i] = Place(tile, i / kFragments, i % kFragments, lane());
      }
#pragma unroll
      for (int i = 0; i < D::kM * kFragments; ++i) {
        float values[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) values[k] = __uint_as_float(raw[i].words[k]);
        uint32_t high[2], low[2];
        TakeBf16(values, high);
        TakeBf16(values, low);
        Place(tile, i / kFragments, i % kFragments, lane()) = {{high[0], low[0], high[1], low[1]}};
      }
    }
  }

  // Returns the tile's streams after POST, stores them in `residual_out` unless that is null, and
  // leaves this warp's sums in `sums`. Tiles are taken in order, and the next is loaded meanwhile.
  MHC_DEVICE Tile Step(int tile, void* residual_out, WarpSums* sums) {
    Tile streams = inputs_.Mixed(call_);
    if (tile + 1 < run_.tiles()) inputs_.Load(call_, token(tile + 1), column());
    if (residual_out && writes(tile)) streams.Store(residual_out, token(tile), column());
    if (!has_column()) streams = {};
    Project(streams, sums);
    return streams;
  }

 private:
  // How many bf16 parts hold a stream's element exactly.
  static constexpr int kParts = D::kDType == DType::kBf16 ? 1 : D::kDType == DType::kFp16 ? 2 : 3;

  MHC_DEVICE int index(int tile) const { return tile * kTileTokens + token_in_tile(); }
  MHC_DEVICE bool has_column() const { return kSlices * kColumns == D::kH || column_ < D::kH; }
  MHC_DEVICE bool HasRows(int tile) const { return tile == 0 || tile * kTileRows < rows_.count; }

  // Swapping places in the second fragment spreads a copied row over all the banks.
  MHC_DEVICE Fragment& Place(int tile, int stream, int fragment, int owner) const {
    return weights_.at[warp()][tile][stream][fragment][owner ^ (4 * fragment)];
  }

  static MHC_DEVICE void Split(const Pack<D, D::kVector>& pack, int fragment,
                               uint32_t (&parts)[kParts][2]) {
    if constexpr (kParts == 1) {
      parts[0][0] = pack.words[2 * fragment];
      parts[0][1] = pack.words[2 * fragment + 1];
    } else {
      float values[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) values[k] = pack[4 * fragment + k];
#pragma unroll
      for (int part = 0; part < kParts; ++part) TakeBf16(values, parts[part]);
    }
  }

  MHC_DEVICE void Project(const Tile& streams, WarpSums* sums) const {
    SquareSums<D> squares;
#pragma unroll
    for (int i = 0; i < D::kM; ++i) squares.Add(streams.at[i]);
    // A head has one tile of rows, and jumps over the others.
    if (kRowTiles > 1 && HasRows(1)) {
      Multiply<kRowTiles>(streams, sums);
    } else {
      Multiply<1>(streams, sums);
    }
    squares.Store(sums[kSquares]);
  }

  template <int kTiles>
  MHC_DEVICE void Multiply(const Tile& streams, WarpSums* sums) const {
    float products[kTiles][4] = {};
#pragma unroll
    for (int i = 0; i < D::kM * kFragments; ++i) {
      uint32_t parts[kParts][2];
      Split(streams.at[i / kFragments], i % kFragments, parts);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (tile > 1 && !HasRows(tile)) continue;
        const Fragment weights = Place(tile, i / kFragments, i % kFragments, lane());
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          hw::Mma(products[tile], weights.words, parts[part]);
        }
      }
    }
    // In the results, lane 4 * g + q has row g, for tokens 2q and 2q + 1.
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float (&c)[4] = products[tile];
      reinterpret_cast<Floats<2>*>(sums + tile * kTileRows)[lane()] = {{c[0] + c[2], c[1] + c[3]}};
    }
  }

  const Call& call_;
  Weights& weights_;
  const Rows rows_;
  const Run run_;
  const int column_;
  Inputs<D, D::kVector> inputs_;
};

// Adds up one sum of each warp, always in the same order.
template <int kWarps, int kSums>
MHC_DEVICE float SumOverWarps(const float (&sums)[kWarps][kSums][kTileTokens], int sum, int token) {
  return SumOf<kWarps>([&](int warp) { return sums[warp][sum][token]; });
}

}  // namespace mhc::cuda
