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

template <class D, int kWarps, int kRowTiles>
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
  MHC_DEVICE int64_t token(int tile) const {
    return run_.first + Min(index(tile), run_.tokens - 1);
  }
  MHC_DEVICE int column() const { return Min(column_, D::kH - D::kVector); }
  MHC_DEVICE bool writes(int tile) const { return index(tile) < run_.tokens && column_ < D::kH; }

  // Starts to load the weights and the first tile.
  MHC_DEVICE void Start() {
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
    inputs_.Load(call_, token(0), column());
  }

  // Waits for the weights, and splits them where they lie. From here on each has one reader.
  MHC_DEVICE void SplitWeights() {
    hw::AwaitCopies();
    hw::SyncWarp();
#pragma unroll 1
    for (int tile = 0; HasRows(tile); ++tile) {
#pragma unroll
      for (int i = 0; i < D::kM * kFragments; ++i) {
        Fragment& place = Place(tile, i / kFragments, i % kFragments, lane());
        const Fragment raw = place;
        float values[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) values[k] = __uint_as_float(raw.words[k]);
        uint32_t high[2], low[2];
        TakeBf16(values, high);
        TakeBf16(values, low);
        place = {{high[0], low[0], high[1], low[1]}};
      }
    }
  }

  // Returns the tile's streams after POST, stores them in `residual_out` unless that is null, and
  // leaves this warp's sums in `sums`. Tiles are taken in order, and the next is loaded meanwhile.
  MHC_DEVICE Tile Step(int tile, void* residual_out, WarpSums* sums) {
    Tile streams = inputs_.Mixed(call_);
    if (tile + 1 < run_.tiles()) inputs_.Load(call_, token(tile + 1), column());
    if (residual_out && writes(tile)) streams.Store(residual_out, token(tile), column());
    if (column_ >= D::kH) streams = {};
    Project(streams, sums);
    return streams;
  }

 private:
  // How many bf16 parts hold a stream's element exactly.
  static constexpr int kParts = D::kDType == DType::kBf16 ? 1 : D::kDType == DType::kFp16 ? 2 : 3;

  MHC_DEVICE int index(int tile) const { return tile * kTileTokens + token_in_tile(); }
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
    float products[kRowTiles][4] = {};
    // The streams times themselves, with the sums of squares on the diagonal. That is one MMA in
    // place of eight other instructions.
    float gram[4] = {};
#pragma unroll
    for (int i = 0; i < D::kM * kFragments; ++i) {
      uint32_t parts[kParts][2];
      Split(streams.at[i / kFragments], i % kFragments, parts);
      uint32_t own[4] = {parts[0][0], 0, parts[0][1], 0};
      if constexpr (kParts > 1) own[1] = parts[1][0], own[3] = parts[1][1];
#pragma unroll
      for (int part = 0; part < kParts; ++part) hw::Mma(gram, own, parts[part]);
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        if (!HasRows(tile)) continue;
        const Fragment weights = Place(tile, i / kFragments, i % kFragments, lane());
#pragma unroll
        for (int part = 0; part < kParts; ++part)
          hw::Mma(products[tile], weights.words, parts[part]);
      }
    }

    // In the results, lane 4 * g + q has row g, for tokens 2q and 2q + 1.
    const int g = lane() / 4, q = lane() % 4;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      const float (&c)[4] = products[tile];
      reinterpret_cast<Floats<2>*>(sums[tile * kTileRows + g])[q] = {{c[0] + c[2], c[1] + c[3]}};
    }
    if (q == g / 2) sums[kSquares][g] = g % 2 ? gram[1] + gram[3] : gram[0] + gram[2];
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
  float total = sums[0][sum][token];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) total += sums[warp][sum][token];
  return total;
}

}  // namespace mhc::cuda
