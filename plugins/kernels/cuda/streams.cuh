// A thread's share of one token's streams, and the arithmetic on it: POST, collapse and norm.
#pragma once

#include "kernels/cuda/hardware.cuh"
#include "kernels/cuda/layout.h"
#include "kernels/gates/program.h"

namespace mhc::cuda {

// The low (0) or high (1) half of a word, widened.
MHC_DEVICE float FromBf16Pair(uint32_t pair, int half) {
  return __uint_as_float(half ? pair & 0xffff0000u : pair << 16);
}

// The sum over each group of kLanes neighbouring lanes, with the same bits in all of them.
template <int kLanes>
MHC_DEVICE float SumOverLanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += hw::ShuffleXor(value, step);
  return value;
}

// term(0) + ... + term(kCount - 1), as a tree: its chain of dependent additions is short.
template <int kCount, int kFirst = 0, class Term>
MHC_DEVICE float SumOf(const Term& term) {
  if constexpr (kCount == 1) {
    return term(kFirst);
  } else {
    constexpr int kHalf = kCount / 2;
    return SumOf<kHalf, kFirst>(term) + SumOf<kCount - kHalf, kFirst + kHalf>(term);
  }
}

// Brings one of kParts equal parts of `count` values into L2.
template <int kParts, class T>
MHC_DEVICE void PrefetchShare(const T* values, uint32_t count, uint32_t part) {
  const uint32_t units = count * sizeof(T) / kVectorBytes, share = CeilDiv(units, kParts);
  if (part * share >= units) return;
  hw::Prefetch(reinterpret_cast<const char*>(values) + part * share * kVectorBytes,
               Min(share, units - part * share) * kVectorBytes);
}

// N values of fp32, moved in one access. N is 1, 2 or 4.
template <int N>
struct alignas(N * sizeof(float)) Floats {
  float at[N];
};

// Reads N floats, kUnit at a time.
template <int kUnit, int N>
MHC_DEVICE void LoadFloats(const float* source, float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += kUnit) {
    const Floats<kUnit> unit = *reinterpret_cast<const Floats<kUnit>*>(source + i);
#pragma unroll
    for (int j = 0; j < kUnit; ++j) values[i + j] = unit.at[j];
  }
}

// N neighbouring elements as they are stored, moved in one access. N is 1 or D::kVector.
template <class D, int N>
struct alignas(N * sizeof(typename D::Element)) Pack {
  using Element = typename D::Element;
  static constexpr int kPerWord = N > 1 && sizeof(Element) == 2 ? 2 : 1;
  std::conditional_t<kPerWord == 2, uint32_t, Element> words[N / kPerWord];

  static MHC_DEVICE Pack Load(const void* tensor, uint64_t offset) {
    return *reinterpret_cast<const Pack*>(static_cast<const Element*>(tensor) + offset);
  }

  MHC_DEVICE void Store(void* tensor, uint64_t offset) const {
    Element* place = static_cast<Element*>(tensor) + offset;
    if constexpr (N == 1) {
      *place = words[0];
    } else if constexpr (kPerWord == 2) {
      hw::Store(place, words);
    } else {
      hw::Store(place, {__float_as_uint(words[0]), __float_as_uint(words[1]),
                        __float_as_uint(words[2]), __float_as_uint(words[3])});
    }
  }

  static MHC_DEVICE Pack Round(const float (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N / kPerWord; ++i) {
      const float first = values[i * kPerWord], second = values[i * kPerWord + kPerWord - 1];
      if constexpr (D::kDType == DType::kBf16) {
        pack.words[i] = hw::ToBf16Pair(first, second);
      } else if constexpr (D::kDType == DType::kFp16) {
        pack.words[i] = hw::ToFp16Pair(first, second);
      } else {
        pack.words[i] = first;
      }
    }
    return pack;
  }

  MHC_DEVICE float operator[](int i) const {
    if constexpr (D::kDType == DType::kBf16) {
      return FromBf16Pair(words[i / kPerWord], i % kPerWord);
    } else if constexpr (D::kDType == DType::kFp16) {
      return hw::FromFp16(words[i / kPerWord] >> (i % kPerWord * 16));
    } else {
      return words[i];
    }
  }

  MHC_DEVICE float SumOfSquares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum = fmaf((*this)[i], (*this)[i], sum);
    return sum;
  }

  // The last step of the RMSNorm.
  MHC_DEVICE Pack Normalised(float inverse_rms, const float* norm_weight) const {
    float values[N];
    LoadFloats<Min(N, 4)>(norm_weight, values);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= (*this)[i] * inverse_rms;
    return Round(values);
  }
};

// The same N columns of each stream.
template <class D, int N>
struct Streams {
  Pack<D, N> at[D::kM];

  MHC_DEVICE void Store(void* tensor, Token token, uint32_t column) const {
    auto* first = static_cast<typename D::Element*>(tensor) + Offset(token, D::kM * D::kH, column);
#pragma unroll
    for (int i = 0; i < D::kM; ++i) at[i].Store(first, i * D::kH);
  }

  // POST: the streams mixed by C, plus the sublayer's output `x`, rounded to their dtype.
  MHC_DEVICE Streams Mixed(const Pack<D, N>& x, const float (&post)[D::kM],
                           const float (&comb)[D::kM * D::kM]) const {
    Streams mixed;
#pragma unroll
    for (int j = 0; j < D::kM; ++j) {
      float sums[N];
#pragma unroll
      for (int n = 0; n < N; ++n) {
        sums[n] = post[j] * x[n];
#pragma unroll
        for (int i = 0; i < D::kM; ++i) sums[n] = fmaf(comb[i * D::kM + j], at[i][n], sums[n]);
      }
      mixed.at[j] = Pack<D, N>::Round(sums);
    }
    return mixed;
  }

  // The weighted sum of the streams.
  MHC_DEVICE Pack<D, N> Collapse(const float (&weights)[D::kM]) const {
    float sums[N] = {};
#pragma unroll
    for (int i = 0; i < D::kM; ++i) {
#pragma unroll
      for (int n = 0; n < N; ++n) sums[n] = fmaf(weights[i], at[i][n], sums[n]);
    }
    return Pack<D, N>::Round(sums);
  }
};

// What a thread reads of an op's inputs. Loading is apart from use, so that it can be done early.
// A kernel that is never given a POST saves half of the registers by saying so.
template <class D, int N, bool kMayPost = true>
class Inputs {
 public:
  // C is the identity unless it is loaded.
  MHC_DEVICE Inputs() {
#pragma unroll
    for (int i = 0; i < kM * kM; ++i) comb_[i] = i / kM == i % kM;
  }

  MHC_DEVICE void Load(const Call& call, Token token, uint32_t column) {
    const uint32_t stride = call.variant.equal ? 0 : D::kH;
    const auto* first = static_cast<const typename D::Element*>(call.residual) +
                        Offset(token, (kM - 1) * stride + D::kH, column);
#pragma unroll
    for (int i = 0; i < kM; ++i) residual_.at[i] = Pack<D, N>::Load(first, Offset(i, stride));
    if constexpr (D::Gates::kCentred) LoadPivotColumn(call, token, first - column, stride);
    if (!kMayPost || !call.variant.has_post) return;
    x_ = Pack<D, N>::Load(call.x, Offset(token, D::kH, column));
    LoadFloats<kUnit>(call.post + Offset(token, kM), post_);
    if (call.variant.has_comb) LoadFloats<kUnit>(call.comb + Offset(token, kM * kM), comb_);
  }

  // The streams after the op's POST, if it has one, rounded to their dtype.
  MHC_DEVICE Streams<D, N> Mixed(const Call& call) const {
    return kMayPost && call.variant.has_post ? Post(residual_, x_) : residual_;
  }

  // For gates with a LayerNorm: what is subtracted from each stream before it is projected, so
  // that its variance does not cancel. The whole warp calls this, with a token for each four lanes.
  MHC_DEVICE void Pivots(const Call& call, float (&pivots)[D::kM]) const {
    const Streams<D, 1> mixed = call.variant.has_post ? Post(edge_, edge_x_) : edge_;
#pragma unroll
    for (int i = 0; i < D::kGroups; ++i) {
      const float value = mixed.at[i][0];
      pivots[i] = gates::Pivot(hw::Shuffle<4>(value, 0), hw::Shuffle<4>(value, 1),
                               hw::Shuffle<4>(value, 2));
    }
#pragma unroll
    for (int i = D::kGroups; i < kM; ++i) pivots[i] = pivots[0];
  }

 private:
  static constexpr int kM = D::kM;
  static constexpr int kUnit = N == 1 || kM % 2 ? 1 : kM % 4 ? 2 : 4;

  template <int K>
  MHC_DEVICE Streams<D, K> Post(const Streams<D, K>& residual, const Pack<D, K>& x) const {
    return residual.Mixed(x, post_, comb_);
  }

  // Each of a token's four lanes reads one of its first columns.
  MHC_DEVICE void LoadPivotColumn(const Call& call, Token token, const void* residual,
                                  uint32_t stride) {
    const uint32_t column = Min<uint32_t>(threadIdx.x % 4, D::kH - 1);
#pragma unroll
    for (int i = 0; i < kM; ++i)
      edge_.at[i] = Pack<D, 1>::Load(residual, Offset(i, stride, column));
    if (call.variant.has_post) edge_x_ = Pack<D, 1>::Load(call.x, Offset(token, D::kH, column));
  }

  Streams<D, N> residual_;
  Pack<D, N> x_;
  float post_[kM];
  float comb_[kM * kM];
  Streams<D, 1> edge_;
  Pack<D, 1> edge_x_;
};

}  // namespace mhc::cuda
