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

// N numbers, either copied or left where they are.
template <int N, bool kHeld>
class Factors {
 public:
  MHC_INLINE void Take(const float* source) {
    source_ = source;
#pragma GCC unroll 16
    for (int k = 0; k < (kHeld ? N : 0); ++k) held_[k] = source[k];
  }
  MHC_INLINE float operator[](int k) const { return kHeld ? held_[k] : source_[k]; }

 private:
  const float* source_;
  float held_[kHeld ? N : 1];
};

// One token's streams, after the op's POST. With kHeld its gates are copied, which lets the
// compiler keep them in registers; a caller with none to spare has them read at each use.
template <int M, DType kDType, Post kPost, bool kHeld = true>
class Streams {
 public:
  using Stored = Storage<kDType>;
  using Element = typename Stored::Element;

  MHC_INLINE Streams(const Call& call, const void* residual, bool equal, int h, int64_t token)
      : residual_(static_cast<const Element*>(residual) + token * (equal ? h : M * h)),
        stride_(equal ? 0 : h) {
    if constexpr (kPost != Post::kNone) {
      x_ = static_cast<const Element*>(call.x) + token * h;
      post_.Take(call.post + token * M);
    }
    if constexpr (kPost == Post::kComb) comb_.Take(call.comb + token * M * M);
  }

  // Calls use(j, exact, rounded) with a vector of each stream j.
  template <class Use>
  MHC_INLINE void Visit(int64_t column, Use use) const {
    if constexpr (kPost == Post::kComb) {
      Vec in[M];
#pragma GCC unroll 16
      for (int i = 0; i < M; ++i) in[i] = Load(i, column);
      const Vec x = Stored::Load(x_ + column);
#pragma GCC unroll 4
      for (int j = 0; j < M; ++j) {
        Vec mixed = post_[j] * x;
#pragma GCC unroll 16
        for (int i = 0; i < M; ++i) mixed = Fma(Splat(comb_[i * M + j]), in[i], mixed);
        use(j, mixed, Stored::Round(mixed));
      }
    } else if constexpr (kPost == Post::kIdentity) {
      const Vec x = Stored::Load(x_ + column);
#pragma GCC unroll 4
      for (int j = 0; j < M; ++j) {
        const Vec mixed = Fma(Splat(post_[j]), x, Load(j, column));
        use(j, mixed, Stored::Round(mixed));
      }
    } else {
#pragma GCC unroll 4
      for (int j = 0; j < M; ++j) use(j, Load(j, column), Load(j, column));
    }
  }

  // Asks for the inputs at `column` of a later token, whose x begins `offset` elements further on.
  MHC_INLINE void Prefetch(int64_t offset, int64_t column) const {
    if constexpr (kPost != Post::kNone) FetchToL2(x_ + offset + column);
    const Element* first = residual_ + (stride_ ? M * offset : offset) + column;
#pragma GCC unroll 16
    for (int i = 0; i < M; ++i) FetchToL2(first + i * stride_);
  }

 private:
  MHC_INLINE Vec Load(int stream, int64_t column) const {
    return Stored::Load(residual_ + stream * stride_ + column);
  }

  const Element* residual_;
  int64_t stride_;
  const Element* x_;
  Factors<M, kHeld> post_;
  Factors<M * M, kHeld> comb_;
};

// POST alone.
template <int M, DType kDType, Post kPost>
void MixAs(const Call& call, int h, int64_t token) {
  using Stored = Storage<kDType>;
  const Streams<M, kDType, kPost> streams(call, call.residual, call.variant.equal, h, token);
  auto* out = static_cast<typename Stored::Element*>(call.residual_out) + token * M * h;
  for (int64_t next = 0; next < h; next += kLanes) {
    const int64_t column = next < h - kLanes ? next : h - kLanes;
    streams.Visit(column, [&](int64_t j, Vec exact, Vec)
                              MHC_LAMBDA { Stored::Store(out + j * h + column, exact); });
  }
}

template <int M, DType kDType>
void Mix(const Call& call, int h, int64_t token) {
  const auto mix =
      call.variant.has_comb ? MixAs<M, kDType, Post::kComb> : MixAs<M, kDType, Post::kIdentity>;
  mix(call, h, token);
}

// The RMSNorm: one pass for the mean square, and one to scale.
template <DType kDType>
void Normalise(const Call& call, int h, int64_t token) {
  using Stored = Storage<kDType>;
  auto* hidden = static_cast<typename Stored::Element*>(call.hidden) + token * h;
  const int last = h - kLanes;
  const Vec tail = Stored::Load(hidden + last), fresh = DropLanes(tail, -h & (kLanes - 1));
  Vec squares[4] = {fresh * fresh};
  for (int column = 0; column < last; column += 4 * kLanes) {
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) {
      if (column + k * kLanes >= last) break;
      const Vec value = Stored::Load(hidden + column + k * kLanes);
      squares[k] = Fma(value, value, squares[k]);
    }
  }
  const float mean = Sum((squares[0] + squares[1]) + (squares[2] + squares[3])) / h;
  const float inverse_rms = 1 / __builtin_sqrtf(mean + call.recipe.norm_eps);
  const float* weight = call.norm_weight;
  for (int column = 0; column < last; column += kLanes) {
    const Vec value = Stored::Load(hidden + column);
    Stored::Store(hidden + column, value * inverse_rms * Read<Vec>(weight + column));
  }
  Stored::Store(hidden + last, tail * inverse_rms * Read<Vec>(weight + last));
}

// The weighted sum of the streams, over a panel.
template <int M, DType kDType, Post kPost>
void CollapseAs(const Call& call, int h, int64_t token, Panel panel, const float* weights) {
  using Stored = Storage<kDType>;
  const bool written = call.residual_out;
  const Streams<M, kDType, kPost> streams(call, written ? call.residual_out : call.residual,
                                          !written && call.variant.equal, h, token);
  float gate[M];
#pragma GCC unroll 4
  for (int j = 0; j < M; ++j) gate[j] = weights[j];
  auto* hidden = static_cast<typename Stored::Element*>(call.hidden) + token * h;
  for (int64_t next = panel.begin; next < panel.end; next += kLanes) {
    const int64_t column = next < h - kLanes ? next : h - kLanes;
    Vec total{};
    streams.Visit(column, [&](int j, Vec, Vec rounded)
                              MHC_LAMBDA { total = Fma(Splat(gate[j]), rounded, total); });
    Stored::Store(hidden + column, total);
  }
}

// POST + HEAD has nowhere to keep R', so it mixes the inputs again, which are still in the cache.
template <int M, DType kDType>
void Collapse(const Call& call, int h, int64_t token, Panel panel, const float* weights) {
  const bool mix = call.variant.has_post && !call.residual_out;
  const auto collapse = !mix                    ? CollapseAs<M, kDType, Post::kNone>
                        : call.variant.has_comb ? CollapseAs<M, kDType, Post::kComb>
                                                : CollapseAs<M, kDType, Post::kIdentity>;
  collapse(call, h, token, panel, weights);
}

}  // namespace
}  // namespace mhc::cpu
