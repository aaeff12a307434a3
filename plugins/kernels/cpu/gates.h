// Computes the gates and C from the projection's sums. Each lane of a vector is a token.
#pragma once

#include "kernels/cpu/functions.h"
#include "kernels/cpu/routines.h"
#include "kernels/gates/cpu_math.h"
#include "kernels/gates/program.h"

namespace mhc::cpu {
namespace {

// The strides that walk the rows, or the columns, of an M × M matrix.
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

// Computes exp(c) / (Σ exp(c) + eps) + offset along each line, with no overflow.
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

// With no eps a sum can be so small that its reciprocal overflows, so each cell is divided.
template <int M>
void DivideByTinySums(Vec* c, Lines lines, float eps) {
  for (Vec* line = c; line != c + M * lines.between; line += lines.between) {
    Vec sum = line[0];
    for (int k = 1; k < M; ++k) sum += line[k * lines.along];
    for (int k = 0; k < M; ++k) line[k * lines.along] /= sum + eps;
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
  // Once rows and columns have both been normalised, no sum is tiny.
  for (int done = 0; eps < __FLT_MIN__ && done < 2 && steps > 0; ++done, --steps, rows = !rows) {
    DivideByTinySums<M>(c, rows ? kRows : kColumns, eps);
  }
  for (; steps > 0; --steps, rows = !rows) {
    rows ? DivideBySums<M, M, 1>(c, eps) : DivideBySums<M, 1, M>(c, eps);
  }
}

// Reads the sums of a vector of tokens, and stores their gates.
template <int M>
class Lanes {
 public:
  Lanes(const Call& call, Tile tile, int done, Table sums, float* pre)
      : call_(call),
        first_(tile.first + done),
        count_(Clamp(tile.count - done, 1, kLanes)),
        sums_{sums.data + done, sums.stride},
        pre_(pre + done * M) {}

  int count() const { return count_; }
  Vec Row(int row) const { return Read<Vec>(sums_.data + row * sums_.stride); }

  void StorePre(const Vec* gates) const {
    Scatter(gates, M, pre_);
    if (call_.pre_out) Scatter(gates, M, call_.pre_out + first_ * M);
  }
  void StorePost(const Vec* gates) const { Scatter(gates, M, call_.post_out + first_ * M); }
  void StoreComb(const Vec* c) const { Scatter(c, M * M, call_.comb_out + first_ * M * M); }

 private:
  void Scatter(const Vec* values, int each, float* out) const {
    for (int t = 0; t < count_; ++t) {
      for (int k = 0; k < each; ++k) *out++ = values[k][t];
    }
  }

  const Call& call_;
  const int64_t first_;
  const int count_;
  const Table sums_;
  float* const pre_;
};

// Computes the gates of a named op.
template <int M>
void NamedGates(const Call& call, int h, const Lanes<M>& lanes) {
  const Recipe& recipe = call.recipe;
  const Vec squares = lanes.Row(call.comb_out ? M * (M + 2) : call.post_out ? 2 * M : M);
  Vec inverse_rms{};
  for (int t = 0; t < lanes.count(); ++t) {
    inverse_rms[t] = 1 / __builtin_sqrtf(squares[t] / (M * h) + recipe.rms_eps);
  }
  const auto logit = [&](int row, int group) {
    return Fma(lanes.Row(row) * inverse_rms, Splat(call.scale[group]), Splat(call.base[row]));
  };

  Vec out[M * M];
  for (int i = 0; i < M; ++i) out[i] = Sigmoid(logit(i, 0)) + recipe.pre_eps;
  lanes.StorePre(out);
  if (!call.post_out) return;
  for (int i = 0; i < M; ++i) {
    out[i] = Sigmoid(logit(M + i, 1)) * recipe.post_mult + recipe.post_eps;
  }
  lanes.StorePost(out);
  if (!call.comb_out) return;
  for (int k = 0; k < M * M; ++k) out[k] = logit(2 * M + k, 2);
  Sinkhorn<M>(call.variant, recipe, out);
  for (int i = 0; recipe.transpose_comb && i < M; ++i) {
    for (int j = 0; j < i; ++j) {
      const Vec lower = out[i * M + j];
      out[i * M + j] = out[j * M + i], out[j * M + i] = lower;
    }
  }
  lanes.StoreComb(out);
}

// Computes the gates of a generated op.
template <int M, class Program>
void ProgramGates(const Call& call, const Lanes<M>& lanes) {
  const auto z = [&](int row) { return lanes.Row(row); };
  const auto squares = [&](int group) { return lanes.Row(Program::kRows + group); };
  Vec out[M * M];
  Program::template Pre<gates::CpuMath>(z, squares, call.base, out);
  lanes.StorePre(out);
  if constexpr (Program::kHasPost) {
    if (!call.post_out) return;
    Program::template Post<gates::CpuMath>(z, squares, call.base, out);
    lanes.StorePost(out);
  }
  if constexpr (Program::kHasComb) {
    if (!call.comb_out) return;
    Program::template Comb<gates::CpuMath>(z, squares, call.base, out);
    lanes.StoreComb(out);
  }
}

// Routines::gates.
template <int M, class Programs>
void Gates(const Call& call, int h, Tile tile, Table sums, float* pre) {
  for (int done = 0; done < tile.count; done += kLanes) {
    const Lanes<M> lanes(call, tile, done, sums, pre);
    if (!call.variant.program) NamedGates(call, h, lanes);
    gates::With<M>(Programs{}, call.variant.program,
                   [&](auto program) { ProgramGates<M, decltype(program)>(call, lanes); });
  }
}

}  // namespace
}  // namespace mhc::cpu
