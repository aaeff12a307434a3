// The projection by `fn`, where most of the arithmetic is: a block of tokens × rows in registers.
//
// It reads a *packed* panel: a group's R' in fp32, as [M, vectors in the panel, kGroup, kLanes].
// Being dense, that stays in L1 while every row of `fn` passes by, whatever H is.
#pragma once

#include "kernels/cpu/routines.h"
#include "kernels/cpu/storage.h"

namespace mhc::cpu {
namespace {

// A block has 1, 2 or 3 times this many rows. The largest fills three quarters of the registers.
constexpr int kRowStep = kRegisters / 16;

// Some rows of `fn` over one panel, and where their sums go.
struct Block {
  const float* fn;
  int rows;  // those left in `fn`, which can be fewer than the block takes
  int m, h;
  Panel panel;
  Table sums;
};

// The running sums of a block. Each lane adds up its own columns until Flush.
template <int kTokens, int kRows>
class Products {
 public:
  MHC_INLINE explicit Products(const Block& block) {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      row_[r] = block.fn + int64_t{r < block.rows ? r : 0} * block.m * block.h;
    }
  }

  // Multiplies a vector of each row by value(t), for each token t.
  template <class Value>
  MHC_INLINE void Add(int64_t column, Value value) {
    Vec weight[kRows];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) weight[r] = InRegister(Read<Vec>(row_[r] + column));
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t) {
      const Vec own = InRegister(value(t));
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) total_[r][t] = Fma(weight[r], own, total_[r][t]);
    }
  }

  MHC_INLINE void Flush(const Block& block) const {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      if (r < block.rows) AddLanes(total_[r], block.sums.data + r * block.sums.stride);
    }
  }

  // sums[t] += the sum of the lanes of totals[t], for a whole group.
  static MHC_INLINE void AddLanes(const Vec (&totals)[kGroup], float* sums) {
    Write(sums, Read<Four>(sums) + Sums(totals[0], totals[1], totals[2], totals[3]));
  }

 private:
  const float* row_[kRows];
  Vec total_[kRows][kGroup] = {};
};

// Projects a packed panel, and calls aside() after each vector. The multiply-adds leave the units
// that load, store and convert idle, so work done aside costs much less than it would afterwards.
// With kWhole, the panel is a whole number of vectors.
template <int kTokens, int kRows, bool kWhole, class Aside>
MHC_INLINE void ProjectPacked(const Block& block, const float* packed, Aside aside) {
  Products<kTokens, kRows> products(block);
  const int64_t h = block.h, length = block.m * h;
  const Panel panel = block.panel;
  for (int64_t start = 0; start < length; start += h) {
    const int64_t last = start + panel.end - kLanes;
    for (int64_t next = start + panel.begin; next < last + kLanes; next += kLanes) {
      products.Add(kWhole || next < last ? next : last,
                   [&](int t) MHC_LAMBDA { return Read<Vec>(packed + t * kLanes); });
      packed += kGroup * kLanes;
      aside();
    }
  }
  products.Flush(block);
}

template <int kTokens, int kRows>
void ProjectAlone(const Block& block, const float* packed) {
  ProjectPacked<kTokens, kRows, false>(block, packed, [] {});
}

// Projects a packed panel of `tokens` tokens by `steps` · kRowStep rows.
void Project(const Block& block, int steps, const float* packed, int tokens) {
  constexpr int k = kRowStep;
  static constexpr decltype(&ProjectAlone<1, 1>) kBlocks[kGroup][3] = {
      {ProjectAlone<1, k>, ProjectAlone<1, 2 * k>, ProjectAlone<1, 3 * k>},
      {ProjectAlone<2, k>, ProjectAlone<2, 2 * k>, ProjectAlone<2, 3 * k>},
      {ProjectAlone<3, k>, ProjectAlone<3, 2 * k>, ProjectAlone<3, 3 * k>},
      {ProjectAlone<4, k>, ProjectAlone<4, 2 * k>, ProjectAlone<4, 3 * k>}};
  kBlocks[tokens - 1][steps - 1](block, packed);
}

template <int kTokens>
void AddSquaresOf(const float* packed, int vectors, float* sums) {
  Vec even[kGroup] = {}, odd[kGroup] = {};
  const auto step = [&](Vec* total) MHC_LAMBDA {
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t) {
      const Vec value = Read<Vec>(packed + t * kLanes);
      total[t] = Fma(value, value, total[t]);
    }
    packed += kGroup * kLanes;
  };
  for (; vectors > 1; vectors -= 2) step(even), step(odd);
  if (vectors) step(even);
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) even[t] += odd[t];
  Products<1, 1>::AddLanes(even, sums);
}

// sums[t] += the squares of token t's next `vectors` packed vectors.
void AddSquares(const float* packed, int tokens, int vectors, float* sums) {
  static constexpr decltype(&AddSquaresOf<1>) kByTokens[kGroup] = {
      AddSquaresOf<1>, AddSquaresOf<2>, AddSquaresOf<3>, AddSquaresOf<4>};
  kByTokens[tokens - 1](packed, vectors, sums);
}

// A block of this size fits the registers beside its sums of squares.
constexpr int kDirectRows = 4, kDirectTokens = kRegisters / 8;

// All the sums of a HEAD, straight from the tokens' `streams`: one block has no use for packing.
template <int kTokens, DType kDType>
void ProjectDirect(const Block& block, const typename Storage<kDType>::Element* streams) {
  Products<kTokens, kDirectRows> products(block);
  Vec squares[kGroup] = {};
  const int64_t h = block.h, length = block.m * h;
  const auto step = [&](int64_t column, int repeated) MHC_LAMBDA {
    products.Add(column, [&](int t) MHC_LAMBDA {
      Vec value = Storage<kDType>::Load(streams + t * length + column);
      if (repeated) value = DropLanes(value, repeated);
      squares[t] = Fma(value, value, squares[t]);
      return value;
    });
  };
  for (int64_t start = 0; start < length; start += h) {
    const int64_t end = start + block.panel.end;
    int64_t column = start + block.panel.begin;
    for (; column + kLanes <= end; column += kLanes) step(column, 0);
    if (column < end) step(end - kLanes, column + kLanes - end);
  }
  products.Flush(block);
  products.AddLanes(squares, block.sums.data + block.rows * block.sums.stride);
}

}  // namespace
}  // namespace mhc::cpu
