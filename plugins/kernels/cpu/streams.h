// The steps that run along one token's streams: POST, the collapse and its norm.
//
// Where H is no multiple of the vector length, the last vector is moved back to end at H. Its
// first lanes then repeat columns: stores write the same values again, and sums drop them.
#pragma once

#include "kernels/cpu/routines.h"
#include "kernels/cpu/storage.h"

namespace mhc::cpu {
namespace {

enum class Post { kNone, kIdentity, kComb };

// Columns [begin, end) of every stream.
struct Panel {
  int begin, end;
};

// Calls step(V{}, column) along a panel of a stream of H columns. V is a VecPair as long
// as one fits, and then a Vec.
template <int H, class Step>
MHC_INLINE void Along(Panel panel, Step step) {
  int64_t column = panel.begin;
  for (; column + 2 * kLanes <= panel.end; column += 2 * kLanes) step(VecPair{}, column);
  if constexpr (H % (2 * kLanes) != 0) {
    for (const int64_t last = panel.end - kLanes; column < panel.end; column += kLanes) {
      step(Vec{}, column < last ? column : last);
    }
  }
}

// One token's streams, after the op's POST. Its gates do not fit in registers beside the streams,
// so they are read from memory at each use.
template <int M, int H, DType kDType, Post kPost>
class Streams {
 public:
  using Stored = Storage<kDType>;
  using Element = typename Stored::Element;

  // The caller's room for a copy of the gates, which bf16 passes through Stored::AsFactor.
  struct Gates {
    float post[M], comb[M * M];
  };

  MHC_INLINE Streams(const Call& call, const void* residual, bool equal, int64_t token,
                     Gates* gates)
      : residual_(static_cast<const Element*>(residual) + token * (equal ? H : M * H)),
        stride_(equal ? 0 : H) {
    if constexpr (kPost != Post::kNone) {
      x_ = static_cast<const Element*>(call.x) + token * H;
      post_ = Factors(call.post + token * M, M, gates->post);
    }
    if constexpr (kPost == Post::kComb) {
      comb_ = Factors(call.comb + token * M * M, M * M, gates->comb);
    }
  }

  // Calls use(j, value) with a Vec or a VecPair of each stream j, before it is rounded.
  template <class V, class Use>
  MHC_INLINE void Visit(V kind, int64_t column, Use use) const {
    if constexpr (kPost == Post::kComb) {
      V in[M];
#pragma GCC unroll 16
      for (int i = 0; i < M; ++i) in[i] = Load(kind, residual_ + i * stride_ + column);
      const V x = Load(kind, x_ + column);
#pragma GCC unroll 4
      for (int j = 0; j < M; ++j) {
        V mixed = Splat(post_[j]) * x;
#pragma GCC unroll 16
        for (int i = 0; i < M; ++i) mixed = Fma(Splat(comb_[i * M + j]), in[i], mixed);
        use(j, mixed);
      }
    } else if constexpr (kPost == Post::kIdentity) {
      const V x = Load(kind, x_ + column);
#pragma GCC unroll 4
      for (int j = 0; j < M; ++j) {
        use(j, Fma(Splat(post_[j]), x, Load(kind, residual_ + j * stride_ + column)));
      }
    } else {
#pragma GCC unroll 4
      for (int j = 0; j < M; ++j) use(j, Load(kind, residual_ + j * stride_ + column));
    }
  }

  // Rounds a value from Visit as storing it would, which is how the next stage must see it.
  template <class V>
  static MHC_INLINE V Rounded(V value) {
    return kPost == Post::kNone ? value : Stored::Round(value);
  }

 private:
  static MHC_INLINE Vec Load(Vec, const Element* from) { return Stored::Load(from); }
  static MHC_INLINE VecPair Load(VecPair, const Element* from) { return Stored::LoadPair(from); }

  static MHC_INLINE const float* Factors(const float* given, int count, float* kept) {
    if (kDType != DType::kBf16) return given;
#pragma GCC unroll 16
    for (int k = 0; k < count; ++k) kept[k] = Stored::AsFactor(given[k]);
    return InMemory(kept);
  }

  const Element* residual_;
  int64_t stride_;
  const Element* x_ = nullptr;
  const float *post_ = nullptr, *comb_ = nullptr;
};

// Applies POST to a panel of one token. Its part of stream j goes to `out` + j · `stride`.
template <int M, int H, DType kDType, Post kPost>
void MixAs(const Call& call, int64_t token, Panel panel, typename Storage<kDType>::Element* out,
           int64_t stride) {
  using Source = Streams<M, H, kDType, kPost>;
  typename Source::Gates gates;
  const Source streams(call, call.residual, call.variant.equal, token, &gates);
  Along<H>(panel, [&](auto kind, int64_t column) MHC_LAMBDA {
    streams.Visit(kind, column, [&](int64_t j, auto value) MHC_LAMBDA {
      Source::Stored::Store(out + j * stride + (column - panel.begin), value);
    });
  });
}

template <int M, int H, DType kDType>
void MixPanel(const Call& call, int64_t token, Panel panel, typename Storage<kDType>::Element* out,
              int64_t stride) {
  const auto mix = call.variant.has_comb ? MixAs<M, H, kDType, Post::kComb>
                                         : MixAs<M, H, kDType, Post::kIdentity>;
  mix(call, token, panel, out, stride);
}

// Routines::mix.
template <int M, int H, DType kDType>
void Mix(const Call& call, int64_t token) {
  auto* out = static_cast<typename Storage<kDType>::Element*>(call.residual_out);
  MixPanel<M, H, kDType>(call, token, {0, H}, out + token * M * H, H);
}

// Routines::normalise. One pass takes the mean square, and another scales.
template <int H, DType kDType>
void Normalise(const Call& call, int64_t token) {
  using Stored = Storage<kDType>;
  auto* hidden = static_cast<typename Stored::Element*>(call.hidden) + token * H;
  const int last = H - kLanes;
  const Vec tail = Stored::Load(hidden + last), fresh = DropLanes(tail, -H & (kLanes - 1));
  Vec squares[8] = {fresh * fresh};
  for (int column = 0; column < last; column += 8 * kLanes) {
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) {
      if (column + k * kLanes >= last) break;
      const Vec value = Stored::Load(hidden + column + k * kLanes);
      squares[k] = Fma(value, value, squares[k]);
    }
  }
#pragma GCC unroll 4
  for (int k = 0; k < 4; ++k) squares[k] += squares[k + 4];
  const float mean = Sum((squares[0] + squares[1]) + (squares[2] + squares[3])) / H;
  const float inverse_rms = 1 / __builtin_sqrtf(mean + call.recipe.norm_eps);
  const float* weight = call.norm_weight;
  for (int column = 0; column < last; column += kLanes) {
    const Vec value = Stored::Load(hidden + column);
    Stored::Store(hidden + column, value * inverse_rms * Read<Vec>(weight + column));
  }
  Stored::Store(hidden + last, tail * inverse_rms * Read<Vec>(weight + last));
}

// Writes the weighted sum of the streams after kPost. With kWrites it also writes those streams.
template <int M, int H, DType kDType, Post kPost, bool kWrites = false>
void CollapseAs(const Call& call, int64_t token, const float* weights) {
  using Source = Streams<M, H, kDType, kPost>;
  using Stored = Storage<kDType>;
  const bool written = !kWrites && call.residual_out;
  typename Source::Gates gates;
  const Source streams(call, written ? call.residual_out : call.residual,
                       !written && call.variant.equal, token, &gates);
  float gate[M];
#pragma GCC unroll 4
  for (int j = 0; j < M; ++j) gate[j] = Stored::AsFactor(weights[j]);
  auto* hidden = static_cast<typename Stored::Element*>(call.hidden) + token * H;
  auto* out = static_cast<typename Stored::Element*>(call.residual_out);
  Along<H>({0, H}, [&](auto kind, int64_t column) MHC_LAMBDA {
    auto total = kind;
    streams.Visit(kind, column, [&](int j, auto value) MHC_LAMBDA {
      if constexpr (kWrites) Stored::Store(out + (token * M + j) * H + column, value);
      total = Fma(Splat(gate[j]), Source::Rounded(value), total);
    });
    Stored::Store(hidden + column, total);
  });
}

// Routines::collapse. POST + HEAD has nowhere to keep R', so it mixes its cached inputs again.
template <int M, int H, DType kDType>
void Collapse(const Call& call, int64_t token, const float* weights) {
  const bool mix = call.variant.has_post && !call.residual_out;
  const auto collapse = !mix                    ? CollapseAs<M, H, kDType, Post::kNone>
                        : call.variant.has_comb ? CollapseAs<M, H, kDType, Post::kComb>
                                                : CollapseAs<M, H, kDType, Post::kIdentity>;
  collapse(call, token, weights);
}

// Routines::mix_and_collapse. Static gates need no sums between POST and the collapse.
template <int M, int H, DType kDType>
void MixAndCollapse(const Call& call, int64_t token, const float* weights) {
  const auto run = call.variant.has_comb ? CollapseAs<M, H, kDType, Post::kComb, true>
                                         : CollapseAs<M, H, kDType, Post::kIdentity, true>;
  run(call, token, weights);
}

}  // namespace
}  // namespace mhc::cpu
