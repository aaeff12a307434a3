// From the projection's sums to the gates and C. Each lane of a vector is a token.
#pragma once

#include "kernels/cpu/functions.h"
#include "kernels/cpu/routines.h"

namespace mhc::cpu {
namespace {

// The rows or the columns of an M × M matrix.
struct Lines {
  int between, along;
};

// Subtracts the line's largest value, and returns that.
template <int M>
MHC_INLINE Vec ShiftToZero(Vec* line, int along) {
  Vec largest = line[0];
  for (int k = 1; k < M; ++k) largest = Max(largest, line[k * along]);
  for (int k = 0; k < M; ++k) line[k * along] -= largest;
  return largest;
}

// exp(c) / (Σ exp(c) + eps) + offset along each line, with no overflow.
template <int M>
void Softmax(Vec* c, Lines lines, float eps, float offset) {
  for (Vec* line = c; line != c + M * lines.between; line += lines.between) {
    Vec sum = eps * Exp(-ShiftToZero<M>(line, lines.along));
    for (int k = 0; k < M; ++k) sum += line[k * lines.along] = Exp(line[k * lines.along]);
    const Vec inverse = 1 / sum;
    for (int k = 0; k < M; ++k) line[k * lines.along] = line[k * lines.along] * inverse + offset;
  }
}

template <int M>
void LogSoftmax(Vec* c, Lines lines) {
  for (Vec* line = c; line != c + M * lines.between; line += lines.between) {
    ShiftToZero<M>(line, lines.along);
    Vec sum{};
    for (int k = 0; k < M; ++k) sum += Exp(line[k * lines.along]);
    const Vec log_sum = Log(sum);
    for (int k = 0; k < M; ++k) line[k * lines.along] -= log_sum;
  }
}

template <int M, int kBetween, int kAlong>
MHC_INLINE void DivideBySums(Vec* c, float eps) {
#pragma GCC unroll 4
  for (int n = 0; n < M; ++n) {
    Vec* line = c + n * kBetween;
    Vec sum = line[0];
#pragma GCC unroll 8
    for (int k = 1; k < M; ++k) sum += line[k * kAlong];
    const Vec inverse = 1 / (sum + eps);
#pragma GCC unroll 8
    for (int k = 0; k < M; ++k) line[k * kAlong] *= inverse;
  }
}

// Turns the logits `c`, [M, M], into C.
template <int M>
void Sinkhorn(const Variant& variant, const Recipe& recipe, Vec* c) {
  constexpr Lines kRows{M, 1}, kColumns{1, M};
  int steps = 2 * recipe.sinkhorn_iters - variant.skipped_steps;
  bool rows = variant.rows_first;
  switch (variant.start) {
    case SinkhornStart::kLog:
      for (; steps > 0; --steps, rows = !rows) LogSoftmax<M>(c, rows ? kRows : kColumns);
      for (int k = 0; k < M * M; ++k) c[k] = Exp(c[k]);
      return;
    case SinkhornStart::kExp:  // together with the first normalisation
      Softmax<M>(c, rows ? kRows : kColumns, recipe.sinkhorn_eps, 0);
      --steps, rows = !rows;
      break;
    case SinkhornStart::kSoftmax:
      Softmax<M>(c, kRows, 0, recipe.softmax_eps);
  }
  const float eps = recipe.sinkhorn_eps;
  for (; steps > 0; --steps, rows = !rows) {
    rows ? DivideBySums<M, M, 1>(c, eps) : DivideBySums<M, 1, M>(c, eps);
  }
}

template <int M>
void Gates(const Call& call, int h, int64_t first, int count, const TileRow* sums, float* pre) {
  const Recipe& recipe = call.recipe;
  const int rows = RowsOf(call.variant, M);
  for (int done = 0; done < count; done += kLanes) {
    const int tokens = count - done < kLanes ? count - done : kLanes;
    Vec inverse_rms{};
    for (int t = 0; t < tokens; ++t) {
      inverse_rms[t] = 1 / __builtin_sqrtf(sums[rows][done + t] / (M * h) + recipe.rms_eps);
    }
    const auto logit = [&](int row, int group) {
      const Vec z = Read<Vec>(sums[row] + done) * inverse_rms;
      return Fma(z, Splat(call.scale[group]), Splat(call.base[row]));
    };
    const auto scatter = [&](Vec values, float* out, int stride) {
      for (int t = 0; t < tokens; ++t) out[(done + t) * stride] = values[t];
    };

    for (int i = 0; i < M; ++i) {
      const Vec gate = Sigmoid(logit(i, 0)) + recipe.pre_eps;
      scatter(gate, pre + i, M);
      if (call.pre_out) scatter(gate, call.pre_out + first * M + i, M);
      if (!call.post_out) continue;
      const Vec post = Sigmoid(logit(M + i, 1)) * recipe.post_mult + recipe.post_eps;
      scatter(post, call.post_out + first * M + i, M);
    }
    if (!call.comb_out) continue;
    Vec c[M * M];
    for (int k = 0; k < M * M; ++k) c[k] = logit(2 * M + k, 2);
    Sinkhorn<M>(call.variant, recipe, c);
    for (int k = 0; k < M * M; ++k) {
      const Vec values = c[recipe.transpose_comb ? k % M * M + k / M : k];
      scatter(values, call.comb_out + first * M * M + k, M * M);
    }
  }
}

}  // namespace
}  // namespace mhc::cpu
