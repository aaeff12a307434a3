// The ops of the domain mhc.linear. See mhc_export/onnx/linear_ops.py.
#pragma once

#include "onnxruntime_c_api.h"

namespace mhc::ort {

// Adds all of them to `domain`. They live as long as the library.
OrtStatus* AddLinearOps(const OrtApi& api, OrtCustomOpDomain* domain);

}  // namespace mhc::ort
