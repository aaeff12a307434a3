// From a token's products with `fn` to its gates and C.
#pragma once

#include "kernels/cuda/hardware.cuh"
#include "kernels/cuda/layout.h"

namespace mhc::cuda {

MHC_DEVICE float InverseRms(float sum_of_squares, int count, float eps) {
  return rsqrtf(fmaf(sum_of_squares, 1.0f / count, eps));
}

// One row of `fn`: what turns its normalised product into a logit, and that into an output.
template <int M>
class alignas(8) GateRow {
 public:
  MHC_DEVICE void Load(const Call& call, int row) {
    scale_ = call.scale[Min(row / M, 2)];
    base_ = call.base[row];
  }

  MHC_DEVICE float Pre(const Call& call, float z) const { return Sigmoid(z) + call.recipe.pre_eps; }

  // Stores the row's gate if it is an output. A logit of C goes to `logits`, for Sinkhorn.
  MHC_DEVICE void Emit(const Call& call, Token token, int row, float z, float* logits) const {
    if (row >= 2 * M) {
      logits[row - 2 * M] = fmaf(z, scale_, base_);
    } else if (row >= M) {
      call.post_out[Offset(token, M, row - M)] =
          fmaf(Sigmoid(z), call.recipe.post_mult, call.recipe.post_eps);
    } else if (call.pre_out) {
      call.pre_out[Offset(token, M, row)] = Pre(call, z);
    }
  }

 private:
  MHC_DEVICE float Sigmoid(float z) const {
    return hw::Reciprocal(1 + expf(-fmaf(z, scale_, base_)));
  }

  float scale_;
  float base_;
};

// One token's Sinkhorn in one thread. Its steps are a serial chain, and a step in registers is
// shorter than one that waits for shuffles.
template <int M>
class Sinkhorn {
 public:
  static MHC_DEVICE void Solve(const Call& call, Token token, const float* logits) {
    Sinkhorn state;
#pragma unroll kUnroll
    for (int i = 0; i < M * M; ++i) state.c_[i] = logits[i];
    state.Iterate(call.variant, call.recipe);
    float* out = call.comb_out + Offset(token, M * M);
#pragma unroll kUnroll
    for (int i = 0; i < M * M; ++i) {
      out[call.recipe.transpose_comb ? i % M * M + i / M : i] = state.c_[i];
    }
  }

 private:
  // A larger C does not fit in registers, so its loops stay loops.
  static constexpr int kUnroll = M <= 8 ? M * M : 1;
  enum Axis { kRow, kColumn };

  template <Axis kAxis>
  MHC_DEVICE float& At(int line, int i) {
    return c_[kAxis == kRow ? line * M + i : i * M + line];
  }

  MHC_DEVICE void Iterate(const Variant& variant, const Recipe& recipe) {
    // Steps are numbered so that even ones are by rows.
    const int first = variant.rows_first ? 0 : 1;
    const int end = first + 2 * recipe.sinkhorn_iters - variant.skipped_steps;
    if (variant.start == SinkhornStart::kLog) {
#pragma unroll 1
      for (int step = first; step < end; ++step) {
        step % 2 ? LogNormalise<kColumn>() : LogNormalise<kRow>();
      }
      Exponentiate();
      return;
    }
    const bool softmax = variant.start == SinkhornStart::kSoftmax;
    if (softmax) SubtractLargest<kRow>();
    Exponentiate();
    if (softmax) Normalise<kRow>(0, recipe.softmax_eps);
    // Odd steps at either end stay outside the loop: branches inside it would cost a quarter more.
    if (first) Normalise<kColumn>(recipe.sinkhorn_eps, 0);
#pragma unroll 1
    for (int round = first; round < end / 2; ++round) {
      Normalise<kRow>(recipe.sinkhorn_eps, 0);
      Normalise<kColumn>(recipe.sinkhorn_eps, 0);
    }
    if (end % 2) Normalise<kRow>(recipe.sinkhorn_eps, 0);
  }

  MHC_DEVICE void Exponentiate() {
#pragma unroll kUnroll
    for (int i = 0; i < M * M; ++i) c_[i] = expf(c_[i]);
  }

  // c / (sum + eps) + offset
  template <Axis kAxis>
  MHC_DEVICE void Normalise(float eps, float offset) {
#pragma unroll kUnroll
    for (int line = 0; line < M; ++line) {
      float sum = eps;
#pragma unroll
      for (int i = 0; i < M; ++i) sum += At<kAxis>(line, i);
      const float factor = hw::Reciprocal(sum);
#pragma unroll
      for (int i = 0; i < M; ++i) At<kAxis>(line, i) = fmaf(At<kAxis>(line, i), factor, offset);
    }
  }

  template <Axis kAxis>
  MHC_DEVICE void SubtractLargest() {
#pragma unroll kUnroll
    for (int line = 0; line < M; ++line) {
      float largest = At<kAxis>(line, 0);
#pragma unroll
      for (int i = 1; i < M; ++i) largest = fmaxf(largest, At<kAxis>(line, i));
#pragma unroll
      for (int i = 0; i < M; ++i) At<kAxis>(line, i) -= largest;
    }
  }

  template <Axis kAxis>
  MHC_DEVICE void LogNormalise() {
    SubtractLargest<kAxis>();
#pragma unroll kUnroll
    for (int line = 0; line < M; ++line) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < M; ++i) sum += expf(At<kAxis>(line, i));
      const float shift = logf(sum);
#pragma unroll
      for (int i = 0; i < M; ++i) At<kAxis>(line, i) -= shift;
    }
  }

  float c_[M * M];
};

}  // namespace mhc::cuda
