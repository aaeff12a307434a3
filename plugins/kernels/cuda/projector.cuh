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

// The columns that a warp takes at once.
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
template <class D, bool kCentred = false>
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

  // The same, with `pivot` taken off each value. Only for kCentred.
  MHC_DEVICE void Add(const Pack<D, D::kVector>& pack, float pivot) {
#pragma unroll
    for (int i = 0; i < D::kVector; ++i) sum_ = fmaf(pack[i] - pivot, pack[i] - pivot, sum_);
  }

  // The sum for this lane's token, if `holds_total`. The whole warp calls this.
  MHC_DEVICE float Total() const {
    return !kOnTensorCores               ? SumOverLanes<4>(sum_)
           : threadIdx.x % kWarp / 4 % 2 ? gram_[0][1] + gram_[1][3]
                                         : gram_[0][0] + gram_[1][2];
  }
  static MHC_DEVICE bool holds_total() { return threadIdx.x % 4 == threadIdx.x % kWarp / 4 / 2; }

  MHC_DEVICE void Store(float (&sums)[kTileTokens]) const {
    const float sum = Total();
    if (holds_total()) sums[threadIdx.x % kWarp / 4] = sum;
  }

 private:
  // The tile times itself has the sums on its diagonal, for a quarter of the instructions. Two
  // neighbouring registers are an A operand as they stand: even words give the upper half of one
  // product, and odd words the lower half of another.
  static constexpr bool kOnTensorCores = D::kDType == DType::kBf16 && !kCentred;
  float gram_[2][4] = {};
  float sum_ = 0;
};

// One lane's share of the A operand: four columns of a row of `fn`.
struct alignas(16) Fragment {
  uint32_t words[4];

  // Turns four weights in fp32 into their high and low bf16 parts.
  MHC_DEVICE Fragment Split() const {
    float values[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) values[k] = __uint_as_float(words[k]);
    uint32_t high[2], low[2];
    TakeBf16(values, high);
    TakeBf16(values, low);
    return {{high[0], low[0], high[1], low[1]}};
  }
};

// One lane's share of the B operand: four columns of a stream, as the bf16 parts that hold them.
template <class D>
class StreamParts {
 public:
  // `pivot` is subtracted only for gates with a LayerNorm.
  MHC_DEVICE StreamParts(const Pack<D, D::kVector>& pack, int fragment, float pivot = 0) {
    if constexpr (kParts == 1) {
      parts_[0][0] = pack.words[2 * fragment];
      parts_[0][1] = pack.words[2 * fragment + 1];
    } else {
      float values[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        values[k] = kCentred ? pack[4 * fragment + k] - pivot : pack[4 * fragment + k];
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part) TakeBf16(values, parts_[part]);
    }
  }

  // Adds the products with `weights` to a tile's sums.
  MHC_DEVICE void Multiply(const Fragment& weights, float (&sums)[4]) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) hw::Mma(sums, weights.words, parts_[part]);
  }

 private:
  static constexpr bool kCentred = D::Gates::kCentred;
  // As many as hold an element exactly. A difference from the pivot keeps 16 bits, as `fn` does.
  static constexpr int kParts = D::kDType == DType::kFp32               ? 3
                                : D::kDType == DType::kFp16 || kCentred ? 2
                                                                        : 1;
  uint32_t parts_[kParts][2];
};

// A block's walk over one of kSlices slices of the columns.
template <class D, int kWarps, int kRowTiles, int kSlices>
class Projector {
 public:
  using Tile = Streams<D, D::kVector>;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kColumns = kWarps * kWarpColumns<D>;
  // Sums are indexed by the block's rows. The sums of squares follow, from this index on.
  static constexpr int kSquares = kRowTiles * kTileRows;
  // An MMA takes four columns from each lane.
  static constexpr int kFragments = D::kVector / 4;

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
        Place(tile, i / kFragments, i % kFragments, lane()) = raw[i].Split();
      }
    }
  }

  // Returns the tile's streams after POST, stores them in `residual_out` unless that is null, and
  // leaves this warp's sums in `sums`. Tiles are taken in order, and the next is loaded meanwhile.
  MHC_DEVICE Tile Step(int tile, void* residual_out, WarpSums* sums) {
    Tile streams = inputs_.Mixed(call_);
    float pivots[D::kM] = {};
    if constexpr (kCentred) inputs_.Pivots(call_, pivots);
    if (tile + 1 < run_.tiles()) inputs_.Load(call_, token(tile + 1), column());
    if (residual_out && writes(tile)) streams.Store(residual_out, token(tile), column());
    if (!has_column()) streams = {};
#pragma unroll
    for (int i = 0; i < D::kM; ++i) pivots[i] = has_column() ? pivots[i] : 0;
    Project(streams, pivots, sums);
    return streams;
  }

 private:
  static constexpr bool kCentred = D::Gates::kCentred;

  MHC_DEVICE int index(int tile) const { return tile * kTileTokens + token_in_tile(); }
  MHC_DEVICE bool has_column() const { return kSlices * kColumns == D::kH || column_ < D::kH; }
  MHC_DEVICE bool HasRows(int tile) const { return tile == 0 || tile * kTileRows < rows_.count; }

  // Swapping places in the second fragment spreads a copied row over all the banks.
  MHC_DEVICE Fragment& Place(int tile, int stream, int fragment, int owner) const {
    return weights_.at[warp()][tile][stream][fragment][owner ^ (4 * fragment)];
  }

  MHC_DEVICE void Project(const Tile& streams, const float (&pivots)[D::kM], WarpSums* sums) const {
    SquareSums<D, kCentred> squares;
#pragma unroll
    for (int i = 0; i < D::kM; ++i) {
      if constexpr (kCentred) {
        squares.Add(streams.at[i], pivots[i]);
      } else {
        squares.Add(streams.at[i]);
      }
      // Each stream's own sum is stored at once, which frees its registers.
      if (i + 1 < D::kGroups) {
        squares.Store(sums[kSquares + i]);
        squares = {};
      }
    }
    // A head has one tile of rows, and jumps over the others.
    if (kRowTiles > 1 && HasRows(1)) {
      Multiply<kRowTiles>(streams, pivots, sums);
    } else {
      Multiply<1>(streams, pivots, sums);
    }
    squares.Store(sums[kSquares + D::kGroups - 1]);
  }

  template <int kTiles>
  MHC_DEVICE void Multiply(const Tile& streams, const float (&pivots)[D::kM],
                           WarpSums* sums) const {
    float products[kTiles][4] = {};
#pragma unroll
    for (int i = 0; i < D::kM * kFragments; ++i) {
      const int stream = i / kFragments, fragment = i % kFragments;
      const StreamParts<D> parts(streams.at[stream], fragment, pivots[stream]);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (tile > 1 && !HasRows(tile)) continue;
        const Fragment weights = Place(tile, stream, fragment, lane());
        parts.Multiply(weights, products[tile]);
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
