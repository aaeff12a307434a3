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

// A `Size`, as a type.
template <int M, int H, DType D>
struct Dims {
  using Element = std::conditional_t<D == DType::kFp32, float, uint16_t>;
  static constexpr int kM = M;
  static constexpr int kH = H;
  static constexpr DType kDType = D;
  static constexpr int kRows = 2 * M + M * M;
  static constexpr int kVector = kVectorBytes / sizeof(Element);
  // Above 8 streams, a vector of each and their mixing weights overflow a thread's registers.
  static constexpr bool kVectorises = H % kVector == 0 && M <= 8;
  static constexpr int kSlices = CeilDiv(H, kSliceColumns);
};

// How many rows of `fn` the op has.
MHC_SHARED int RowCount(const Variant& variant, int m) {
  if (variant.stage == Stage::kPre) return 2 * m + (variant.has_comb ? m * m : 0);
  return variant.stage == Stage::kHead && variant.gate == Gate::kOwn ? m : 0;
}

MHC_SHARED bool HasSinkhorn(const Variant& variant) {
  return variant.stage == Stage::kPre && variant.has_comb;
}

// The workspace of the two-launch schedules: [T, slices, rows + 1], for the products with each row
// of `fn`, and then the sum of squares.
template <class D>
MHC_SHARED uint64_t PartialsOffset(Token token, int slice, int rows) {
  return Offset(token, D::kSlices * (rows + 1), slice * (rows + 1));
}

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
