// From a token's products with `fn` to its gates and C. `TokenGates` is the one place where a
// kernel meets a generated program. The standard schedules also spread the hand-written gates over
// a lane for each row, with `GateRow`.
#pragma once

#include "kernels/cuda/hardware.cuh"
#include "kernels/cuda/layout.h"
#include "kernels/gates/cuda_math.cuh"

namespace mhc::cuda {

// The factor that normalises `count` values.
MHC_DEVICE float InverseRms(float sum_of_squares, int count, float eps) {
  return rsqrtf(fmaf(sum_of_squares, 1.0f / count, eps));
}

// One row of `fn`: what turns its normalised product into a logit, and that into an output.
template <int M>
class alignas(8) GateRow {
 public:
  MHC_DEVICE void Load(const float* scale, const float* base, int row) {
    scale_ = scale[Min(row / M, 2)];
    base_ = base[row];
  }
  MHC_DEVICE void Load(const Call& call, int row) { Load(call.scale, call.base, row); }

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
    if (first) Normalise<kColumn, true>(recipe.sinkhorn_eps, 0);
    int round = first;
    // Only the first step along each axis can meet an extreme sum, and a softmax takes the rows'.
    if (!(softmax && first) && round < end / 2) {
      Normalise<kRow, true>(recipe.sinkhorn_eps, 0);
      Normalise<kColumn, true>(recipe.sinkhorn_eps, 0);
      ++round;
    }
#pragma unroll 1
    for (; round < end / 2; ++round) {
      Normalise<kRow>(recipe.sinkhorn_eps, 0);
      Normalise<kColumn>(recipe.sinkhorn_eps, 0);
    }
    if (end % 2) Normalise<kRow, true>(recipe.sinkhorn_eps, 0);
  }

  MHC_DEVICE void Exponentiate() {
#pragma unroll kUnroll
    for (int i = 0; i < M * M; ++i) c_[i] = expf(c_[i]);
  }

  // Computes c / (sum + eps) + offset. The fast reciprocal overflows on a subnormal sum, and gives
  // 0 for a huge one, so kAnySum first scales such a line by a power of two.
  template <Axis kAxis, bool kAnySum = false>
  MHC_DEVICE void Normalise(float eps, float offset) {
#pragma unroll kUnroll
    for (int line = 0; line < M; ++line) {
      float sum = eps;
#pragma unroll
      for (int i = 0; i < M; ++i) sum += At<kAxis>(line, i);
      const float scale = kAnySum ? gates::CudaMath::DivisorScale(sum) : 1.0f;
      const float factor = hw::Reciprocal(sum * scale);
#pragma unroll
      for (int i = 0; i < M; ++i) {
        At<kAxis>(line, i) = fmaf(At<kAxis>(line, i) * scale, factor, offset);
      }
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

// One token's gates in one thread, hand-written or generated. `scale` and `base` are the call's,
// or copies of them.
template <class D>
class TokenGates {
 public:
  // Whether EmitGates and EmitComb have anything to store, which for a head they have not.
  static constexpr bool kEmits = D::Gates::kHasPost;

  // `totals` holds the products with each row of `fn`, and from `squares` on the sums of squares.
  MHC_DEVICE TokenGates(const Call& call, const float* scale, const float* base,
                        const float* totals, int squares = D::kRows)
      : call_(call), scale_(scale), base_(base), z_{totals}, squares_{totals + squares} {}

  // The pre gate, from `z(row)` for the first kPreRows rows and from `squares(group)`.
  template <class Z, class S>
  static MHC_DEVICE void Pre(const Call& call, const float* scale, const float* base, Z z,
                             S squares, float* out) {
    if constexpr (D::kGenerated) {
      D::Gates::template Pre<gates::CudaMath>(z, squares, base, out);
    } else {
      const float inverse_rms = InverseRms(squares(0), kM * D::kH, call.recipe.rms_eps);
#pragma unroll
      for (int row = 0; row < kM; ++row) {
        GateRow<kM> gate;
        gate.Load(scale, base, row);
        out[row] = gate.Pre(call, z(row) * inverse_rms);
      }
    }
  }

  MHC_DEVICE void Pre(float* out) const { Pre(call_, scale_, base_, z_, squares_, out); }

  // Stores those of the pre and post gates that the op returns. It reads the first kGateRows rows.
  MHC_DEVICE void EmitGates(Token token) const {
    if (call_.variant.stage != Stage::kPre) return;
    if constexpr (D::kGenerated) {
      if (call_.pre_out) Store<kM>(call_.pre_out, token, [&](float* out) { Pre(out); });
      if constexpr (D::Gates::kHasPost) {
        Store<kM>(call_.post_out, token, [&](float* out) {
          D::Gates::template Post<gates::CudaMath>(z_, squares_, base_, out);
        });
      }
    } else {
      EmitRows<0, D::Gates::kGateRows>(token, nullptr);
    }
  }

  // Stores C, if the op returns one. It reads the rows from kFirstCombRow on.
  MHC_DEVICE void EmitComb(Token token) const {
    if (!HasSinkhorn(call_.variant)) return;
    if constexpr (D::kGenerated) {
      if constexpr (D::Gates::kHasComb) {
        Store<kM * kM>(call_.comb_out, token, [&](float* out) {
          D::Gates::template Comb<gates::CudaMath>(z_, squares_, base_, out);
        });
      }
    } else if constexpr (D::kRows > 2 * kM) {
      float logits[kM * kM];
      EmitRows<2 * kM, D::kRows>(token, logits);
      Sinkhorn<kM>::Solve(call_, token, logits);
    }
  }

 private:
  static constexpr int kM = D::kM;

  struct Reader {
    const float* values;
    MHC_DEVICE float operator()(int index) const { return values[index]; }
  };

  // Values are made in registers first: a store might alias what is still to be read.
  template <int kCount, class Make>
  static MHC_DEVICE void Store(float* tensor, Token token, const Make& make) {
    float values[kCount];
    make(values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) tensor[Offset(token, kCount) + i] = values[i];
  }

  template <int kFirst, int kEnd>
  MHC_DEVICE void EmitRows(Token token, float* logits) const {
    const float inverse_rms = InverseRms(squares_(0), kM * D::kH, call_.recipe.rms_eps);
    GateRow<kM> rows[kEnd];
    float z[kEnd];
#pragma unroll
    for (int row = kFirst; row < kEnd; ++row) {
      rows[row].Load(scale_, base_, row);
      z[row] = z_(row) * inverse_rms;
    }
#pragma unroll
    for (int row = kFirst; row < kEnd; ++row) rows[row].Emit(call_, token, row, z[row], logits);
  }

  const Call& call_;
  const float* scale_;
  const float* base_;
  const Reader z_, squares_;
};

// A block's copy of `scale` and `base`, so that no gate waits for global memory.
template <class D>
class GateParameters {
 public:
  // kThreads threads call this, and a barrier must follow.
  template <int kThreads>
  MHC_DEVICE void Load(const Call& call, int thread) {
    const int count = D::kGenerated ? kValues : RowCount<D>(call.variant);
    for (int i = thread; kCopied && i < count; i += kThreads) {
      // A row's group is its place in `scale`.
      if (!D::kGenerated && i % D::kM == 0 && i <= 2 * D::kM) {
        scale_[i / D::kM] = call.scale[i / D::kM];
      }
      base_[i] = call.base[i];
    }
  }

  MHC_DEVICE const float* scale() const { return scale_; }
  MHC_DEVICE const float* base(const Call& call) const { return kCopied ? base_ : call.base; }

 private:
  static constexpr int kValues = D::Gates::kValues;
  static constexpr bool kCopied = kValues <= 256;
  float scale_[3];
  float base_[kCopied ? kValues : 1];
};

}  // namespace mhc::cuda
