// The product of fp32 rows and matrices that stay in memory as a checkpoint stores them.
#pragma once

#include <cstdint>

#include "kernels/cpu/launch.h"

namespace mhc::linear {

// How a matrix is stored. The last four have a scale for each block: an fp32 number, or with Mx a
// byte s that stands for 2^(s - 127). FP8 is e4m3. FP4 is e2m1, with a byte's low half first.
enum class Format : int32_t { kFp32, kBf16, kFp16, kFp8, kMxFp8, kFp4, kMxFp4 };

// A stack of matrices [count, outputs, depth]. Blocks of scales divide each matrix evenly.
struct Matrices {
  Format format;
  const void* codes;
  const void* scales;  // [count, outputs / block_rows, depth / block_columns], or null
  int64_t count, outputs, depth;
  int64_t block_rows, block_columns;
};

// y[i] = x[i] · transpose(matrix owners[i]). Sums are taken in fp32.
struct Product {
  Matrices matrices;
  int64_t rows;
  const float* x;         // [rows, depth]
  const int64_t* owners;  // [rows], in any order; null if there is one matrix
  float* y;               // [rows, outputs]
};

// Returns null, or a static message that says why nothing was computed.
const char* Launch(const Product& product, int isa, const cpu::Pool& pool);

}  // namespace mhc::linear
