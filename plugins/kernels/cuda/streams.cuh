// A thread's share of one token's streams, and the arithmetic on it: POST, collapse and norm.
#pragma once

#include "kernels/cuda/hardware.cuh"
#include "kernels/cuda/layout.h"

namespace mhc::cuda {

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
    if (!kMayPost || !call.variant.has_post) return;
    x_ = Pack<D, N>::Load(call.x, Offset(token, D::kH, column));
    LoadFloats<kUnit>(call.post + Offset(token, kM), post_);
    if (call.variant.has_comb) LoadFloats<kUnit>(call.comb + Offset(token, kM * kM), comb_);
  }

  // The streams after the op's POST, if it has one, rounded to their dtype.
  MHC_DEVICE Streams<D, N> Mixed(const Call& call) const {
    return kMayPost && call.variant.has_post ? Post() : residual_;
  }

 private:
  static constexpr int kM = D::kM;
  static constexpr int kUnit = N == 1 || kM % 2 ? 1 : kM % 4 ? 2 : 4;

  MHC_DEVICE Streams<D, N> Post() const {
    Streams<D, N> mixed;
#pragma unroll
    for (int j = 0; j < kM; ++j) {
      float sums[N];
#pragma unroll
      for (int n = 0; n < N; ++n) {
        sums[n] = post_[j] * x_[n];
#pragma unroll
        for (int i = 0; i < kM; ++i) sums[n] = fmaf(comb_[i * kM + j], residual_.at[i][n], sums[n]);
      }
      mixed.at[j] = Pack<D, N>::Round(sums);
    }
    return mixed;
  }

  Streams<D, N> residual_;
  Pack<D, N> x_;
  float post_[kM];
  float comb_[kM * kM];
};

}  // namespace mhc::cuda
