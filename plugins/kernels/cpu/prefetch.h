// Prefetching from inside the projection, whose arithmetic then hides the wait for memory.
//
// Only AVX-512 does it. With AVX2 it speeds up a cold `fn`, slows down a cached one, and gains
// nothing on the streams.
#pragma once

#include "kernels/call.h"
#include "kernels/cpu/simd.h"

namespace mhc::cpu {
namespace {

constexpr bool kPrefetches = kLanes == 16;

// The runs of memory, each as long as a slice, that one block fetches into L2. The fetches keep
// pace with its columns, since a CPU drops those that come in a burst.
struct Ahead {
  const void* runs[2];
  int64_t element_bytes;

  MHC_INLINE void Fetch(int64_t column) const {
    if constexpr (kPrefetches) {
      FetchToL2(static_cast<const char*>(runs[0]) + column * element_bytes);
      FetchToL2(static_cast<const char*>(runs[1]) + column * element_bytes);
    }
  }
};

// Deals out to the blocks what will be needed next: rows of `fn`, or a panel of some tokens.
template <int M, int H, class Element>
class Lookahead {
 public:
  // With nothing else to fetch, blocks get `cached`, which costs no traffic.
  Lookahead(const Call& call, const void* cached) : call_(call), cached_(cached) {}

  void ExpectWeights(const float* first_row, int64_t stride, int rows) {
    row_ = first_row, row_stride_ = stride, rows_ = rows;
  }

  // Expects all that POST reads and writes for tokens [first, end), from `column` on.
  void ExpectStreams(int64_t first, int64_t end, int column) {
    token_ = first, end_ = end, column_ = column, run_ = 0;
  }

  MHC_INLINE Ahead Next() {
    if (!kPrefetches) return {};
    if (rows_ > 0) return {{NextRow(), NextRow()}, sizeof(float)};
    return {{NextStream(), NextStream()}, sizeof(Element)};
  }

 private:
  const void* NextRow() {
    const float* row = row_;
    if (--rows_ > 0) row_ += row_stride_;
    return row;
  }

  // A token's runs are its M streams, and then x and the M streams of R', if the op has them.
  const void* NextStream() {
    if (token_ >= end_) return cached_;
    const void* tensor = run_ < M ? call_.residual : run_ == M ? call_.x : call_.residual_out;
    const int64_t row = run_ == M ? token_ : token_ * M + run_ % (M + 1);
    if (++run_ == (call_.residual_out ? 2 * M + 1 : call_.x ? M + 1 : M)) run_ = 0, ++token_;
    return static_cast<const Element*>(tensor) + row * H + column_;
  }

  const Call& call_;
  const void* const cached_;
  const float* row_ = nullptr;
  int64_t row_stride_ = 0, token_ = 0, end_ = 0;
  int rows_ = 0, column_ = 0, run_ = 0;
};

}  // namespace
}  // namespace mhc::cpu
