// The op that refuses a model for which this library lacks a kernel.
#pragma once

#include "onnxruntime/session.h"

namespace mhc::ort {

// A session meets `MhcMissingKernel` only inside the function body of a generated op, and it uses
// that body only if the library lacks the op. See mhc_export/onnx/missing_kernel.py.
struct MissingKernel : OrtCustomOp {
  MissingKernel() : OrtCustomOp{} {
    using Self = const OrtCustomOp*;
    SetCommonFields(this);
    GetName = [](Self) { return "MhcMissingKernel"; };
    GetInputTypeCount = GetOutputTypeCount = [](Self) -> size_t { return 1; };
    GetInputType =
        GetOutputType = [](Self, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; };
    CreateKernelV2 = Refuse;
    KernelComputeV2 = [](void*, OrtKernelContext*) -> OrtStatus* { return nullptr; };
    KernelDestroy = [](void*) {};
  }

  static OrtStatus* Refuse(const OrtCustomOp*, const OrtApi* api, const OrtKernelInfo* info,
                           void** created) {
    *created = nullptr;
    char op[128];
    size_t length = sizeof op;
    MHC_RETURN_IF_FAILED(api->KernelInfoGetAttribute_string(info, "op", op, &length));
    const std::string message = "This kernel library has no kernel for " + std::string(op) +
                                ", which the model uses. Build a library for this model with "
                                "`mhc-export kernels MODEL.onnx`.";
    return api->CreateStatus(ORT_FAIL, message.c_str());
  }
};

}  // namespace mhc::ort
