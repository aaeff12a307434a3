// The projection by `fn`, where most of the arithmetic is: a block of tokens × rows in registers.
#pragma once

#include "kernels/cpu/routines.h"
#include "kernels/cpu/simd.h"

namespace mhc::cpu {
namespace {

// A block has 1, 2 or 3 times this many rows. The largest fills three quarters of the registers.
constexpr int kRowStep = kRegisters / 16;

template <int kTokens, int kRows>
void ProjectBlock(const float* packed, const float* fn, int rows, int m, int h, Panel panel,
                  float* sums) {
  const float* row[kRows];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) row[r] = fn + int64_t{r < rows ? r : 0} * m * h;
  Vec total[kRows][kGroup] = {};
  for (int64_t start = 0; start < m * h; start += h) {
    const int64_t last = start + h - kLanes;
    for (int64_t next = start + panel.begin; next < start + panel.end; next += kLanes) {
      const int64_t column = next < last ? next : last;
      Vec weight[kRows];
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) weight[r] = InRegister(Read<Vec>(row[r] + column));
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) {
        const Vec value = InRegister(Read<Vec>(packed + t * kLanes));
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) total[r][t] = Fma(weight[r], value, total[r][t]);
      }
      packed += kGroup * kLanes;
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    if (r >= rows) break;
    const Four these = Sums(total[r][0], total[r][1], total[r][2], total[r][3]);
    Write(sums + r * kTile, Read<Four>(sums + r * kTile) + these);
  }
}

using Block = decltype(&ProjectBlock<1, 1>);
template <int kTokens>
constexpr Block kBlocks[] = {ProjectBlock<kTokens, kRowStep>, ProjectBlock<kTokens, 2 * kRowStep>,
                             ProjectBlock<kTokens, 3 * kRowStep>};

void Project(const float* packed, int tokens, const float* fn, int rows, int m, int h, Panel panel,
             float* sums) {
  static constexpr const Block* kByTokens[kGroup] = {kBlocks<1>, kBlocks<2>, kBlocks<3>,
                                                     kBlocks<4>};
  for (int row = 0; row < rows;) {
    const int left = (rows - row + kRowStep - 1) / kRowStep;
    const int steps = left == 4 ? 2 : left < 3 ? left : 3;
    kByTokens[tokens - 1][steps - 1](packed, fn + int64_t{row} * m * h, rows - row, m, h, panel,
                                     sums + row * kTile);
    row += steps * kRowStep;
  }
}

}  // namespace
}  // namespace mhc::cpu
