// A worker warp's columns: their weights, and their products with a tile of streams.
//
// The lanes are those of ../projector.cuh, but a lane may take several vectors of columns, and
// keeps as many weights as it can in registers. That leaves shared memory, and its bandwidth, to
// the streams.
#pragma once

#include "kernels/cuda/projector.cuh"

namespace mhc::cuda {

// One token's sums over a warp's columns, spread over its lanes as the tensor core leaves them.
template <class D, int kRowTiles>
struct Products {
  float rows[kRowTiles][2];  // lane 4 * g + q has row g of each tile, for tokens 2q and 2q + 1
  float squares[D::kGroups];

  // Leaves `rows` and the squares with the sums of a tile's first token and the next seven.
  template <class T>
  MHC_DEVICE void Store(float (*sums)[4 * T::kQuads], Rows range) const {
    const int g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int row = i / 2 * kTileRows + g;
      if (row < range.count) sums[2 * q + i % 2][range.first + row] = rows[i / 2][i % 2];
    }
#pragma unroll
    for (int i = 0; i < D::kGroups; ++i) {
      if (SquareSums<D>::holds_total()) sums[g][T::kSquares + i] = squares[i];
    }
  }
};

// S gives kBlocks, which divide H; kVectors, for each lane; and kHeld, the most fragments of `fn`
// that a lane keeps in registers.
template <class D, class S, int kRowTiles>
class Worker {
  static constexpr int kFragments = D::kVector / 4;
  static constexpr int kPerVector = D::kM * kFragments * kRowTiles;
  static constexpr int kHeld = Min(S::kHeld, S::kVectors* kPerVector);
  static constexpr int kStored = S::kVectors * kPerVector - kHeld;

 public:
  using Tile = Streams<D, D::kVector>;
  using Sums = Products<D, kRowTiles>;
  static constexpr int kWarps = CeilDiv(D::kH, S::kBlocks* S::kVectors* kWarpColumns<D>);
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kColumns = kWarps * S::kVectors * kWarpColumns<D>;

  struct Shared {
    Fragment weights[Max(kStored * kThreads, 1)];  // each has one reader
    alignas(kVectorBytes) float norm_weight[kColumns];
  };

  // What a lane has summed so far of one tile of tokens.
  struct Accumulators {
    float rows[kRowTiles][4] = {};
    SquareSums<D> squares[D::kGroups];
  };

  MHC_DEVICE Worker(const Call& call, Shared& shared) : call_(call), shared_(shared) {}

  // The block's first column, and how many it has.
  static MHC_DEVICE int first_column() { return blockIdx.x % S::kBlocks * kColumns; }
  static MHC_DEVICE int width() {
    return kExact ? kColumns : Min(Max(D::kH - first_column(), 0), kColumns);
  }
  // Where one of this lane's vectors lies among the block's columns, and in H. One that is past
  // the end stands for the last vector of H, and is never written.
  static MHC_DEVICE int place(int vector) {
    return (threadIdx.x / kWarp * S::kVectors + vector) * kWarpColumns<D> +
           threadIdx.x % 4 * D::kVector;
  }
  static MHC_DEVICE bool has_column(int vector) { return kExact || place(vector) < width(); }
  static MHC_DEVICE int column(int vector) {
    return has_column(vector) ? first_column() + place(vector) : D::kH - D::kVector;
  }
  static MHC_DEVICE int token_in_tile() { return threadIdx.x % kWarp / 4; }

  // Loads and splits this lane's share of these rows of `fn`, and copies the norm's weight. A
  // barrier for the warp must come before Normalised.
  MHC_DEVICE void LoadWeights(Rows rows) {
    Floats<4> norm_weight[S::kVectors] = {};
    const int part = 4 * token_in_tile();
    const bool copies = call_.variant.norm && part < D::kVector;
#pragma unroll
    for (int vector = 0; vector < S::kVectors; ++vector) {
      if (copies) LoadFloats<4>(call_.norm_weight + column(vector) + part, norm_weight[vector].at);
    }
    // Those for shared memory go first, while the registers of the others are free.
#pragma unroll
    for (int first = 0; first < kStored; first += kBatch) {
      Fragment raw[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < kStored) raw[i] = Read(rows, kHeld + first + i);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < kStored) stored(first + i) = raw[i].Split();
      }
    }
    if constexpr (kHeld > 0) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) held_[i] = Read(rows, i);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) held_[i] = held_[i].Split();
    }
#pragma unroll
    for (int vector = 0; vector < S::kVectors; ++vector) {
      float* copy = shared_.norm_weight + place(vector) + part;
      if (copies) *reinterpret_cast<Floats<4>*>(copy) = norm_weight[vector];
    }
  }

  // Adds one vector of a tile to its sums. The whole warp calls this.
  MHC_DEVICE void Project(const Tile& streams, int vector, Accumulators& sums) const {
#pragma unroll
    for (int i = 0; i < D::kM * kFragments; ++i) {
      const StreamParts<D> parts(streams.at[i / kFragments], i % kFragments);
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const int index = vector * kPerVector + i * kRowTiles + tile;
        const Fragment weights = index < kHeld ? held_[index] : stored(index - kHeld);
        parts.Multiply(weights, sums.rows[tile]);
      }
    }
#pragma unroll
    for (int i = 0; i < D::kM; ++i) sums.squares[i % D::kGroups].Add(streams.at[i]);
  }

  // Adds the high and low parts' products. The whole warp calls this.
  static MHC_DEVICE Sums Finish(const Accumulators& sums) {
    Sums finished;
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      finished.rows[i / 2][i % 2] = sums.rows[i / 2][i % 2] + sums.rows[i / 2][i % 2 + 2];
    }
#pragma unroll
    for (int i = 0; i < D::kGroups; ++i) finished.squares[i] = sums.squares[i].Total();
    return finished;
  }

  // The last step of the RMSNorm, for one of this lane's vectors.
  MHC_DEVICE Pack<D, D::kVector> Normalised(const Pack<D, D::kVector>& hidden, int vector,
                                            float inverse_rms) const {
    return hidden.Normalised(inverse_rms, shared_.norm_weight + place(vector));
  }

 private:
  static constexpr bool kExact = S::kBlocks * kColumns == D::kH;
  // How many fragments are on their way to shared memory at once.
  static constexpr int kBatch = Max(kHeld, 12);

  MHC_DEVICE Fragment& stored(int index) const {
    return shared_.weights[index * kThreads + threadIdx.x];
  }

  // A fragment in fp32, or zeros past the last row or column.
  MHC_DEVICE Fragment Read(Rows rows, int index) const {
    const int vector = index / kPerVector, i = index % kPerVector / kRowTiles;
    const int row = index % kRowTiles * kTileRows + token_in_tile();
    if (row >= rows.count || !has_column(vector)) return {};
    const int offset = ((rows.first + row) * D::kM + i / kFragments) * D::kH + column(vector);
    return reinterpret_cast<const Fragment*>(call_.fn + offset)[i % kFragments];
  }

  const Call& call_;
  Shared& shared_;
  Fragment held_[Max(kHeld, 1)];
};

}  // namespace mhc::cuda
