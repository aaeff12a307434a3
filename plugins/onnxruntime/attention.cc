#include "onnxruntime/attention.h"

#include <algorithm>
#include <initializer_list>

#include "kernels/linear/attention.h"
#include "onnxruntime/session.h"

namespace mhc::ort {
namespace {

enum Input { kQueries, kKeys, kMask, kBias, kInputs };

bool Is(const Dims& dims, std::initializer_list<int64_t> sizes) {
  return std::equal(sizes.begin(), sizes.end(), dims.extents, dims.extents + dims.rank);
}

// One node of a session. Every size comes from its inputs, and is checked on each run.
struct AttentionKernel {
  const OrtApi& api;
  const int isa = cpu::DefaultIsa(), threads = UsableCores();

  OrtStatus* Compute(OrtKernelContext* context) const {
    Dims dims[kInputs] = {};
    const void* data[kInputs];
    for (int i = 0; i < kInputs; ++i) {
      MHC_RETURN_IF_FAILED(ReadInput(api, context, i, &dims[i], &data[i]));
    }
    const auto floats = [&](Input input) { return static_cast<const float*>(data[input]); };
    const int64_t* sizes = dims[kQueries].extents;
    linear::Attention a{sizes[0],      sizes[1],         sizes[2],      dims[kKeys].extents[1],
                        sizes[3],      floats(kQueries), floats(kKeys), floats(kMask),
                        floats(kBias), nullptr};
    if (dims[kQueries].rank != 4 || a.width % linear::kWidthStep || a.key_count == 0 ||
        !Is(dims[kKeys], {a.batch, a.key_count, a.width}) ||
        !Is(dims[kMask], {a.batch, 1, a.tokens, a.key_count}) ||
        !Is(dims[kBias], {a.heads, 1, a.key_count})) {
      return api.CreateStatus(ORT_INVALID_ARGUMENT,
                              "SharedKeyAttention: its inputs' shapes do not fit together.");
    }
    const int64_t shape[] = {a.batch, a.tokens, a.heads, a.width};
    OrtValue* y;
    MHC_RETURN_IF_FAILED(api.KernelContext_GetOutput(context, 0, shape, 4, &y));
    if (!y) return api.CreateStatus(ORT_INVALID_ARGUMENT, "SharedKeyAttention: name its output.");
    MHC_RETURN_IF_FAILED(api.GetTensorMutableData(y, reinterpret_cast<void**>(&a.y)));
    return OnSessionThreads(api, context, threads,
                            [&](const cpu::Pool& pool) { return linear::Launch(a, isa, pool); });
  }
};

struct AttentionOp : OrtCustomOp {
  AttentionOp() : OrtCustomOp{} {
    using Self = const OrtCustomOp*;
    SetCommonFields(this);
    GetName = [](Self) { return "SharedKeyAttention"; };
    GetInputTypeCount = [](Self) -> size_t { return kInputs; };
    GetOutputTypeCount = [](Self) -> size_t { return 1; };
    GetInputType = GetOutputType = [](Self, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; };
    CreateKernelV2 = [](Self, const OrtApi* api, const OrtKernelInfo*,
                        void** created) -> OrtStatus* {
      *created = new AttentionKernel{*api};
      return nullptr;
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return static_cast<const AttentionKernel*>(kernel)->Compute(context);
    };
    KernelDestroy = [](void* kernel) { delete static_cast<AttentionKernel*>(kernel); };
  }
};

}  // namespace

OrtStatus* AddAttentionOp(const OrtApi& api, OrtCustomOpDomain* domain) {
  static AttentionOp op;
  return api.CustomOpDomain_Add(domain, &op);
}

}  // namespace mhc::ort
