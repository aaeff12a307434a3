// The launch interface between adapters (ONNX Runtime, TensorRT, C) and kernels (CPU, CUDA).
// It mirrors mhc_export/spec.py, from which the table of ops is generated.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mhc {

enum class DType : int32_t { kFp32, kBf16, kFp16 };

// All that is compiled into a kernel.
struct Size {
  int32_t m;
  int32_t h;
  DType dtype;
};

// What follows the optional POST.
enum class Stage : int32_t { kNone, kPre, kHead };
// What weighs the streams in the collapse: this op's pre gate, the input `pre`, or 1 / M.
enum class Gate : int32_t { kOwn, kDelayed, kMean };
enum class SinkhornStart : int32_t { kSoftmax, kExp, kLog };

// What an op computes. Kernels read it at run time.
struct Variant {
  bool has_post;
  Stage stage;
  Gate gate;
  bool has_comb;  // false: C is the identity, neither read nor computed
  bool equal;     // `residual` is [T, H] and stands for M equal streams
  bool norm;      // an RMSNorm of `hidden` is fused
  // Sinkhorn is the start, then 2 * sinkhorn_iters - skipped_steps alternating normalisations.
  SinkhornStart start;
  bool rows_first;
  int32_t skipped_steps;
  // A generated op's gates are this program of the library, counted from 1 (gates/program.h), and
  // its `fn` has this many rows. Both are 0 for hand-written gates.
  int32_t program;
  int32_t rows;
};

// The op's attributes.
struct Recipe {
  float rms_eps;
  float pre_eps;
  float post_mult;
  float post_eps;
  float softmax_eps;
  float sinkhorn_eps;
  int32_t sinkhorn_iters;
  int32_t transpose_comb;
  float norm_eps;
};

// One launch. Tensors are dense, aligned at least to their element, and do not overlap outputs.
// Those that the op lacks are null. `void` pointers have the streams' dtype.
struct Call {
  Variant variant;
  Recipe recipe;
  int64_t tokens;

  const void* x;             // [T, H]
  const void* residual;      // [T, M, H]
  const float* post;         // [T, M]
  const float* comb;         // [T, M, M]
  const float* pre;          // [T, M]
  const float* fn;           // [rows, M * H], rows: pre | post | comb
  const float* scale;        // one for each group of rows; a generated op has none
  const float* base;         // [rows], or the stored numbers of a generated op
  const float* norm_weight;  // [H]

  void* residual_out;  // [T, M, H]; null for POST + HEAD
  float* post_out;     // [T, M]
  float* comb_out;     // [T, M, M]
  float* pre_out;      // [T, M]
  void* hidden;        // [T, H]: layer_input or hidden

  // The caller promises that no work still under way writes `fn`, `scale`, `base` or `norm_weight`,
  // as for a file's initialisers. A kernel may then read them before the previous one has ended.
  bool constant_weights;
};

}  // namespace mhc
