// The projection by `fn`, where most of the arithmetic is: a block of tokens × rows in registers.
//
// It reads a *slice*: one panel of one stream of a group of tokens, in fp32, as [vectors in the
// panel, kGroup, kLanes]. Being dense, that stays in L1 while the rows of `fn` pass by.
#pragma once

#include "kernels/cpu/routines.h"
#include "kernels/cpu/streams.h"

namespace mhc::cpu {
namespace {

// A block has 1, 2 or 3 times this many rows. A whole group's largest fills three quarters of the
// registers. One or two tokens wait for `fn`, which comes sooner if more rows are read at once.
constexpr int RowStep(int tokens) { return tokens <= 2 ? 2 : kRegisters / 16; }

// Some rows of `fn`, and where their sums go.
struct Block {
  const float* fn;
  int64_t stride;  // from one row to the next
  int rows;        // those that are left, which can be fewer than the block takes
  Table sums;
};

// sums[t] += the sum of the lanes of totals[t], for a whole group.
MHC_INLINE void AddLanes(const Vec (&totals)[kGroup], float* sums) {
  Write(sums, Read<Four>(sums) + Sums(totals[0], totals[1], totals[2], totals[3]));
}

// The running sums of a block. Each lane adds up its own columns until Flush.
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
#pragma GCC unroll 6
    for (int n = 0; n < (kHoldsRows ? kTokens : kRows); ++n) {
      const Vec passing = kHoldsRows ? InRegister(value(n)) : weight(n);
#pragma GCC unroll 4
      for (int k = 0; k < (kHoldsRows ? kRows : kTokens); ++k) {
        Vec& total = kHoldsRows ? total_[k][n] : total_[n][k];
        total = Fma(held[k], passing, total);
      }
    }
  }

  MHC_INLINE void Flush(const Block& block) const {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      if (r < block.rows) AddLanes(total_[r], block.sums.data + r * block.sums.stride);
    }
  }

 private:
  const float* row_[kRows];
  Vec total_[kRows][kGroup] = {};
};

// Fills a slice with the `length` values at `from` + t · `stride`, less pivots[t], for each token
// t. Adds their squares to squares[t].
template <int kTokens, int H, DType kDType>
void FillSlice(const typename Storage<kDType>::Element* from, int64_t stride, int length,
               const float* pivots, float* slice, float* squares) {
  Vec pivot[kTokens], even[kGroup] = {}, odd[kGroup] = {};
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) pivot[t] = Splat(pivots[t]);
  const auto take = [&](int64_t column, int repeated, Vec* total) MHC_LAMBDA {
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t) {
      Vec value = Storage<kDType>::Load(from + t * stride + column) - pivot[t];
      if (repeated) value = DropLanes(value, repeated);
      Write(slice + t * kLanes, value);
      total[t] = Fma(value, value, total[t]);
    }
    slice += kGroup * kLanes;
  };
  Along<H>({0, length}, [&](auto kind, int64_t column, int repeated) MHC_LAMBDA {
    take(column, repeated, even);
    if constexpr (sizeof kind > sizeof(Vec)) take(column + kLanes, 0, odd);
  });
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) even[t] += odd[t];
  AddLanes(even, squares);
}

// Multiplies a slice of `length` columns by one block.
template <int kTokens, int kRows>
void ProjectBlock(const Block& block, const float* slice, int length) {
  Products<kTokens, kRows> products(block);
  const auto value = [&](int t) MHC_LAMBDA { return Read<Vec>(slice + t * kLanes); };
  const int64_t last = length - kLanes;
  for (int64_t column = 0; column < last; column += kLanes, slice += kGroup * kLanes) {
    products.Add(column, value);
  }
  products.Add(last, value);
  products.Flush(block);
}

// Multiplies a slice by all the rows, block by block.
template <int kTokens>
void Project(Block block, const float* slice, int length) {
  constexpr int kStep = RowStep(kTokens);
  static constexpr decltype(&ProjectBlock<1, 1>) kBySteps[] = {ProjectBlock<kTokens, kStep>,
                                                               ProjectBlock<kTokens, 2 * kStep>,
                                                               ProjectBlock<kTokens, 3 * kStep>};
  for (;;) {
    // The largest block, unless that would leave a tiny last one.
    const int left = CeilDiv(block.rows, kStep), steps = left == 4 ? 2 : Clamp(left, 1, 3);
    kBySteps[steps - 1](block, slice, length);
    if (steps == left) return;
    block.rows -= steps * kStep;
    block.fn += steps * kStep * block.stride;
    block.sums.data += steps * kStep * block.sums.stride;
  }
}

// A block of this size fits the registers beside its sums of squares.
constexpr int kDirectRows = 4, kDirectTokens = kRegisters / 8;

// All the sums of a HEAD, straight from the tokens' `streams`: one block has no use for a slice.
template <int kTokens, int M, int H, DType kDType>
void ProjectDirect(const Block& block, Panel panel,
                   const typename Storage<kDType>::Element* streams) {
  Products<kTokens, kDirectRows> products(block);
  Vec squares[kGroup] = {};
  const auto step = [&](int64_t column, int repeated) MHC_LAMBDA {
    products.Add(column, [&](int t) MHC_LAMBDA {
      Vec value = Storage<kDType>::Load(streams + t * M * H + column);
      if (repeated) value = DropLanes(value, repeated);
      squares[t] = Fma(value, value, squares[t]);
      return value;
    });
  };
  for (int64_t start = 0; start < M * H; start += H) {
    const int64_t end = start + panel.end;
    int64_t column = start + panel.begin;
    for (; column + kLanes <= end; column += kLanes) step(column, 0);
    if (column < end) step(end - kLanes, column + kLanes - end);
  }
  products.Flush(block);
  AddLanes(squares, block.sums.data + block.rows * block.sums.stride);
}

}  // namespace
}  // namespace mhc::cpu
