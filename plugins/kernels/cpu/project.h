// The projection by `fn`, where most of the arithmetic is. A *block* of rows × tokens keeps its
// sums in registers while it runs along a *slice*: one panel of one stream of a few tokens.
//
// The first block reads the slice from the streams, sums its squares, and copies it in fp32, as
// [vectors in the panel, tokens, kLanes]. That dense copy stays in L1 for the other blocks.
#pragma once

#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/routines.h"
#include "kernels/cpu/storage.h"

namespace mhc::cpu {
namespace {

// The most tokens in a slice. With 64-byte vectors, L2 cannot deliver `fn` as fast as one group
// multiplies it, so two groups share each load.
constexpr int kSliceTokens = kLanes == 16 ? 2 * kGroup : kGroup;

// A block has 1, 2 or 3 times this many rows. The largest fills three quarters of the registers.
// One or two tokens wait for `fn`, which comes sooner if more rows are read at once.
constexpr int RowStep(int tokens) {
  return tokens <= 2 ? 2 : kRegisters / 4 / RoundUp(tokens, kGroup);
}

// Some rows of `fn`, and where their sums go.
struct Block {
  const float* fn;
  int64_t stride;  // from one row to the next
  int rows;        // all that are left, which can be more or fewer than the block takes
  Table sums;

  void Skip(int count) {
    rows -= count;
    fn += count * stride;
    sums.data += count * sums.stride;
  }
};

// A running sum for each of some tokens. Each lane adds up its own columns until AddTo.
template <int kTokens>
struct Totals {
  Vec token[RoundUp(kTokens, kGroup)] = {};

  // Adds the sum of token t's lanes to sums[t], for whole groups.
  MHC_INLINE void AddTo(float* sums) const {
#pragma GCC unroll 2
    for (int t = 0; t < kTokens; t += kGroup) {
      const Four group = Sums(token[t], token[t + 1], token[t + 2], token[t + 3]);
      Write(sums + t, Read<Four>(sums + t) + group);
    }
  }
};

// The running sums of a block.
template <int kTokens, int kRows>
class Products {
 public:
  MHC_INLINE explicit Products(const Block& block) {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) row_[r] = block.fn + (r < block.rows ? r : 0) * block.stride;
  }

  // Multiplies a vector of each row by value(t), for each token t.
  template <class Value>
  MHC_INLINE void Add(int64_t column, Value value) {
    // The shorter side of the block is held, and the other passes through one register.
    const auto weight = [&](int r) MHC_LAMBDA { return InRegister(Read<Vec>(row_[r] + column)); };
    constexpr bool kHoldsRows = kRows < kTokens;
    Vec held[kHoldsRows ? kRows : kTokens];
#pragma GCC unroll 4
    for (int k = 0; k < (kHoldsRows ? kRows : kTokens); ++k) {
      held[k] = kHoldsRows ? weight(k) : InRegister(value(k));
    }
#pragma GCC unroll 8
    for (int n = 0; n < (kHoldsRows ? kTokens : kRows); ++n) {
      const Vec passing = kHoldsRows ? InRegister(value(n)) : weight(n);
#pragma GCC unroll 4
      for (int k = 0; k < (kHoldsRows ? kRows : kTokens); ++k) {
        Vec& total = kHoldsRows ? totals_[k].token[n] : totals_[n].token[k];
        total = Fma(held[k], passing, total);
      }
    }
  }

  MHC_INLINE void Flush(const Block& block) const {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      if (r < block.rows) totals_[r].AddTo(block.sums.data + r * block.sums.stride);
    }
  }

 private:
  const float* row_[kRows];
  Totals<kTokens> totals_[kRows];
};

// Where a slice lies, and what its first block does with it.
template <class Element>
struct Slice {
  const Element* from;  // the first token's values
  int64_t stride;       // from one token to the next
  int length;
  const float* pivots;  // pivots[t] is subtracted from token t, if the library centres any op
  float* squares;       // the sum of token t's squares is added to squares[t]
  float* copy;
};

// Multiplies a slice by its first block, sums its squares, and fills its copy.
template <int kTokens, int kRows, DType kDType, bool kCentred,
          class Element = typename Storage<kDType>::Element>
void ProjectFirst(const Block& block, const Slice<Element>& given, const Ahead& next) {
  const Slice<Element> slice = given;  // in registers, where no store can change it
  const Ahead ahead = next;
  Products<kTokens, kRows> products(block);
  Totals<kTokens> squares;
  float* copy = slice.copy;
  const auto step = [&](int64_t column, int repeated) MHC_LAMBDA {
    products.Add(column, [&](int t) MHC_LAMBDA {
      Vec value = Storage<kDType>::Load(slice.from + t * slice.stride + column);
      if constexpr (kCentred) value -= slice.pivots[t];
      value = InRegister(repeated ? DropLanes(value, repeated) : value);
      Write(copy + t * kLanes, value);
      squares.token[t] = Fma(value, value, squares.token[t]);
      return value;
    });
    ahead.Fetch(column);
    copy += kTokens * kLanes;
  };
  int64_t column = 0;
  for (; column + kLanes <= slice.length; column += kLanes) step(column, 0);
  if (column < slice.length) step(slice.length - kLanes, column + kLanes - slice.length);
  products.Flush(block);
  squares.AddTo(slice.squares);
}

// Multiplies the copy of a slice by one block.
template <int kTokens, int kRows>
void ProjectCopy(const Block& block, const float* copy, int length, const Ahead& next) {
  const Ahead ahead = next;
  Products<kTokens, kRows> products(block);
  const auto step = [&](int64_t column) MHC_LAMBDA {
    products.Add(column, [&](int t) MHC_LAMBDA { return Read<Vec>(copy + t * kLanes); });
    ahead.Fetch(column);
    copy += kTokens * kLanes;
  };
  const int64_t last = length - kLanes;
  for (int64_t column = 0; column < last; column += kLanes) step(column);
  step(last);
  products.Flush(block);
}

// Multiplies a slice by all the rows, block by block.
template <int kTokens, int M, int H, DType kDType, bool kCentred,
          class Element = typename Storage<kDType>::Element>
void Project(Block block, const Slice<Element>& slice, Lookahead<M, H, Element>& lookahead) {
  constexpr int kStep = RowStep(kTokens);
  static constexpr decltype(&ProjectCopy<1, 1>) kBySteps[] = {ProjectCopy<kTokens, kStep>,
                                                              ProjectCopy<kTokens, 2 * kStep>,
                                                              ProjectCopy<kTokens, 3 * kStep>};
  // The squares take the registers of the first block's third step, unless there are enough.
  constexpr int kFirstSteps = kTokens * (3 * kStep + 2) < kRegisters ? 3 : 2;
  ProjectFirst<kTokens, kFirstSteps * kStep, kDType, kCentred>(block, slice, lookahead.Next());
  for (int steps = kFirstSteps; block.rows > steps * kStep;) {
    block.Skip(steps * kStep);
    // Take the largest block, unless that would leave a tiny last one.
    const int left = CeilDiv(block.rows, kStep);
    steps = left == 4 ? 2 : Clamp(left, 1, 3);
    kBySteps[steps - 1](block, slice.copy, slice.length, lookahead.Next());
  }
}

// A block of this size fits the registers beside its sums of squares.
constexpr int kDirectRows = 4, kDirectTokens = kRegisters / 8;
// It starts new sums after this many columns, which keeps their rounding errors small.
constexpr int kDirectColumns = 8192;

// Takes all the sums of a HEAD from the tokens' `streams`. Its one block has no use for a copy.
template <int kTokens, int M, int H, DType kDType>
void ProjectDirect(const Block& block, const typename Storage<kDType>::Element* streams) {
  constexpr int64_t kLength = M * H;
  for (int64_t begin = 0, end; begin < kLength; begin = end) {
    end = Clamp(begin + kDirectColumns, 0, kLength);
    Products<kTokens, kDirectRows> products(block);
    Totals<kTokens> squares;
    const auto step = [&](int64_t column, int repeated) MHC_LAMBDA {
      products.Add(column, [&](int t) MHC_LAMBDA {
        Vec value = Storage<kDType>::Load(streams + t * kLength + column);
        if (repeated) value = DropLanes(value, repeated);
        squares.token[t] = Fma(value, value, squares.token[t]);
        return value;
      });
    };
    int64_t column = begin;
    for (; column + kLanes <= end; column += kLanes) step(column, 0);
    if (column < end) step(end - kLanes, column + kLanes - end);
    products.Flush(block);
    squares.AddTo(block.sums.data + block.rows * block.sums.stride);
  }
}

}  // namespace
}  // namespace mhc::cpu
