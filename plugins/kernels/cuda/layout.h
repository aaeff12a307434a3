// The shapes and divisions of work that kernels and their launcher agree on.
#pragma once

#include <type_traits>

#include "kernels/call.h"

#ifdef __CUDACC__
#define MHC_SHARED __host__ __device__ constexpr
#else
#define MHC_SHARED constexpr
#endif

namespace mhc::cuda {

constexpr int kWarp = 32;
// A thread's widest access to memory, and the alignment that it needs.
constexpr int kVectorBytes = 16;
// One tensor-core instruction projects a tile of tokens onto a tile of rows of `fn`.
constexpr int kTileTokens = 8;
constexpr int kTileRows = 8;
// The columns for which a block of a two-launch schedule leaves partial sums.
constexpr int kSliceColumns = 128;

template <class T>
MHC_SHARED T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MHC_SHARED T Max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
MHC_SHARED T CeilDiv(T amount, int unit) {
  return (amount + unit - 1) / unit;
}

// A token's number fits in 32 bits, so an offset is one wide multiplication. Offsets do not.
using Token = uint32_t;

MHC_SHARED uint64_t Offset(Token token, uint32_t width, uint32_t column = 0) {
  return uint64_t{token} * width + column;
}

// Describes the hand-written gates as a generated program describes itself; see
// kernels/gates/program.h. An op may have fewer rows of `fn` than kMostRows.
template <int M, int kMostRows = 2 * M + M * M>
struct NamedGates {
  static constexpr int kRows = kMostRows;
  static constexpr int kValues = kRows;
  static constexpr int kGroups = 1;
  static constexpr bool kCentred = false;
  static constexpr bool kHasPost = kRows > M;
  static constexpr int kPreRows = M;
  static constexpr int kGateRows = Min(2 * M, kRows);
  static constexpr int kFirstCombRow = kGateRows;
};

// What a kernel is compiled for: a `Size`, and the gates, which are hand-written or a program.
template <int M, int H, DType D, class G = NamedGates<M>>
struct Dims {
  using Element = std::conditional_t<D == DType::kFp32, float, uint16_t>;
  using Gates = G;
  static constexpr bool kGenerated = !std::is_same_v<G, NamedGates<M, G::kRows>>;
  static constexpr int kM = M;
  static constexpr int kH = H;
  static constexpr DType kDType = D;
  static constexpr int kRows = G::kRows;
  // A token has one sum of squares, or one for each stream.
  static constexpr int kGroups = G::kGroups;
  static constexpr int kVector = kVectorBytes / sizeof(Element);
  // Above 8 streams, a vector of each and their mixing weights overflow a thread's registers.
  static constexpr bool kVectorises = H % kVector == 0 && M <= 8;
  static constexpr int kSlices = CeilDiv(H, kSliceColumns);
};

// How many rows of `fn` the op has.
template <class D>
MHC_SHARED int RowCount(const Variant& variant) {
  constexpr int m = D::kM;
  if (D::kGenerated) return D::kRows;
  if (variant.stage == Stage::kPre) return 2 * m + (variant.has_comb ? m * m : 0);
  return variant.stage == Stage::kHead && variant.gate == Gate::kOwn ? m : 0;
}

// Whether the op computes a new C.
MHC_SHARED bool HasSinkhorn(const Variant& variant) {
  return variant.stage == Stage::kPre && variant.has_comb;
}

// The workspace of the two-launch schedules: [T, slices, rows + groups], for the products with each
// row of `fn`, and then the sums of squares.
template <class D>
MHC_SHARED uint64_t PartialsOffset(Token token, int slice, int rows) {
  return Offset(token, D::kSlices * (rows + D::kGroups), slice * (rows + D::kGroups));
}

// What a kernel asks of its launch, unless it says otherwise.
struct PlainKernel {
  static constexpr int kClusterBlocks = 1;
  // How many blocks must fit on a processor, which limits their registers. 0 leaves that to nvcc.
  static constexpr int kResidentBlocks = 0;
  // Whether blocks wait for each other across the grid, so that all must run at once.
  static constexpr bool kCooperative = false;
};

// Consecutive rows of `fn`.
struct Rows {
  int first;
  int count;
};

// Consecutive tokens, in whole tiles but for the call's last.
struct Run {
  Token first;
  int tokens;

  MHC_SHARED int tiles() const { return CeilDiv(tokens, kTileTokens); }
};

// A call's tiles, dealt out evenly into runs. The first `longer` runs have one more.
struct Runs {
  int count;
  int tiles;
  int longer;

  static constexpr Runs Of(int64_t tokens, int count) {
    const int64_t all = CeilDiv(tokens, kTileTokens);
    return {count, static_cast<int>(all / count), static_cast<int>(all % count)};
  }

  MHC_SHARED Run At(int index, int tokens) const {
    const int first = (index * tiles + Min(index, longer)) * kTileTokens;
    const int length = (tiles + (index < longer)) * kTileTokens;
    return {static_cast<Token>(first), Min(length, tokens - first)};
  }
};

}  // namespace mhc::cuda
