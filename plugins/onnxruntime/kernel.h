// One node of a session. It holds no state that a run changes, so runs may overlap.
#pragma once

#include "onnxruntime/session.h"

namespace mhc::ort {

enum class Provider { kCpu, kCuda };

class Kernel {
 public:
  Kernel(const OrtApi& api, const Op& op, Provider provider)
      : api_(api), op_(op), provider_(provider) {}

  // Reads the node's attributes, and refuses a size or a GPU that the library cannot serve.
  // `dtype` is that of its streams.
  OrtStatus* Configure(const OrtKernelInfo* info, DType dtype);
  OrtStatus* Compute(OrtKernelContext* context) const;

 private:
  OrtStatus* Refuse(const Error& error) const;
  OrtStatus* ConfigureForCuda(const OrtKernelInfo* info);
  OrtStatus* BindTensors(OrtKernelContext* context, Call* call) const;
  OrtStatus* LaunchOnCpu(OrtKernelContext* context, const Call& call) const;
  OrtStatus* LaunchOnCuda(OrtKernelContext* context, const Call& call) const;

  const OrtApi& api_;
  const Op& op_;
  const Provider provider_;
  size_t size_index_ = 0;
  Recipe recipe_ = kDefaultRecipe;
  bool constant_weights_ = false;
  int isa_ = 0;
  int threads_ = 1;
};

}  // namespace mhc::ort
