// The piece of a product that one thread computes at a time.
#pragma once

#include "kernels/linear/launch.h"

namespace mhc::linear {

constexpr int kBand = 4;           // outputs that are computed together
constexpr int kTaskRows = 96;      // the most rows of a task
constexpr int kTaskOutputs = 512;  // the most outputs of a task
constexpr int kChunk = 512;        // columns of a band that are widened at a time

// A thread's working memory.
struct alignas(64) Scratch {
  float x[kTaskRows * kChunk];           // stays in the second cache
  float band[kBand * kChunk];            // stays in the first
  float sums[kTaskRows * kTaskOutputs];  // [band, row, output in the band]
};

// Some rows that share a matrix, times consecutive outputs of that matrix.
struct Task {
  int64_t matrix;
  const int64_t* rows;
  int row_count;
  int64_t first_output;
  int output_count;
};

using Routine = void(const Product& product, const Task& task, Scratch* scratch);

// product.cc, as compiled for each instruction set.
Routine Run_baseline, Run_avx2, Run_avx512, Run_neon;

}  // namespace mhc::linear
