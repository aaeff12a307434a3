// The op SharedKeyAttention. See mhc_export/onnx/linear_ops.py.
#pragma once

#include "onnxruntime_c_api.h"

namespace mhc::ort {

// Adds the op to `domain`. It lives as long as the library.
OrtStatus* AddAttentionOp(const OrtApi& api, OrtCustomOpDomain* domain);

}  // namespace mhc::ort
