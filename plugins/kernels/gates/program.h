// What kernels need to run the generated gate programs of a library (generated/gate_programs.h).
//
// A program is a struct of constants and static functions:
//
//   kM, kRows       streams, and rows of `fn`
//   kValues         the length of `base`
//   kGroups         sums of squares: 1, over all streams, or kM, one for each
//   kCentred        subtract each group's Pivot from the streams before taking any of the sums
//   kDiagonal       row r of `fn` is 0 outside stream r % kM
//   kStatic         no function reads a sum
//   kHasPost, kHasComb
//   kPreRows        Pre reads only the rows below this,
//   kGateRows       Pre and Post only those below this,
//   kFirstCombRow   and Comb only those from this one on
//   Pre<Math>(z, squares, base, out), and likewise Post and Comb
//
// z(row) and squares(group) give one token's sums as a Math::V, which is a float or a vector of
// tokens. `base` has the stored numbers. `out` takes M values, or M * M in row-major order.
//
// Math has a function for each elementwise step, which follows PyTorch for subnormals, infinities
// and NaN. It also has two for cells that share a divisor x:
//
//   DivisorScale(x)   a power of two s, such that s * x and its reciprocal are normal numbers
//   Reciprocal(x)     1 / x, for such a number, 0, an infinity or NaN
#pragma once

#include "kernels/call.h"

#ifdef __CUDACC__
#define MHC_GATES __device__ __forceinline__
#define MHC_GATES_ANYWHERE __host__ __device__
#define MHC_GATES_LOOP _Pragma("unroll 1")
#else
#define MHC_GATES inline __attribute__((always_inline))
#define MHC_GATES_ANYWHERE
#define MHC_GATES_LOOP _Pragma("GCC unroll 1")
#endif

namespace mhc::gates {

constexpr int kMaxRows = 320;

// The programs of a library. `Variant::program` counts them from 1.
template <class... Programs>
struct List {};

template <int M, class Program, class Use>
static inline bool UseIfFits([[maybe_unused]] Use& use) {
  if constexpr (Program::kM == M) use(Program{});
  return Program::kM == M;
}

// Calls use(Program{}) with the program of this number. False if there is none for M streams.
template <int M, class... Programs, class Use>
static inline bool With(List<Programs...>, [[maybe_unused]] int number, [[maybe_unused]] Use use) {
  return (... || (--number == 0 && UseIfFits<M, Programs>(use)));
}

template <int M, class... Programs>
static constexpr int MostRows(List<Programs...>) {
  int most = 0;
  ((most = Programs::kM == M && Programs::kRows > most ? Programs::kRows : most), ...);
  return most;
}

// The most rows of any program for M streams; 0 if there is none.
template <int M, class Programs>
constexpr int kMostRows = MostRows<M>(Programs{});

// The median of a group's first three values. A variance is the difference of two sums, which
// cancel if the mean is far from 0. Less this, it is near 0, even if one column is an outlier.
MHC_GATES_ANYWHERE static inline float Pivot(float a, float b, float c) {
  const float low = a < b ? a : b, high = a < b ? b : a;
  return c < low ? low : c < high ? c : high;
}

}  // namespace mhc::gates
