#include "onnxruntime/linear.h"

#include <forward_list>
#include <string>
#include <vector>

#include "kernels/linear/launch.h"
#include "onnxruntime/attention.h"
#include "onnxruntime/session.h"

namespace mhc::ort {
namespace {

using Type = ONNXTensorElementDataType;
constexpr Type kNone = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
constexpr Type kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr Type kByte = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;

struct Storage {
  const char* name;
  linear::Format format;
  Type codes, scales;
  int per_code;  // numbers in one element of `codes`
};

constexpr Storage kStorages[] = {
    {"Fp32", linear::Format::kFp32, kFloat, kNone, 1},
    {"Bf16", linear::Format::kBf16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, kNone, 1},
    {"Fp16", linear::Format::kFp16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, kNone, 1},
    {"Fp8", linear::Format::kFp8, kByte, kFloat, 1},
    {"MxFp8", linear::Format::kMxFp8, kByte, kByte, 1},
    {"Fp4", linear::Format::kFp4, kByte, kFloat, 2},
    {"MxFp4", linear::Format::kMxFp4, kByte, kByte, 2},
};

// Its inputs are x, the codes, their scales if they have any, and for experts each row's owner.
struct LinearOp : OrtCustomOp {
  const Storage& storage;
  const bool experts;
  const std::string name = std::string(storage.name) + (experts ? "Experts" : "Linear");
  std::vector<Type> inputs = {kFloat, storage.codes};

  LinearOp(const Storage& stored, bool stacked);
  static const LinearOp& Of(const OrtCustomOp* self) { return *static_cast<const LinearOp*>(self); }
};

// One node of a session. Every size comes from its inputs, and is checked on each run.
struct LinearKernel {
  const OrtApi& api;
  const LinearOp& op;
  const int isa = cpu::DefaultIsa(), threads = UsableCores();

  OrtStatus* Refuse(const char* what) const {
    return api.CreateStatus(ORT_INVALID_ARGUMENT, (op.name + ": " + what).c_str());
  }

  OrtStatus* Describe(const Dims& codes, const Dims& scales, linear::Matrices* m) const {
    const size_t first = op.experts;
    if (codes.rank != first + 2 || CountTokens(codes.shape()) == 0) {
      return Refuse("its matrices are empty, or have the wrong number of axes.");
    }
    m->count = op.experts ? codes.extents[0] : 1;
    m->block_rows = m->outputs = codes.extents[first];
    m->block_columns = m->depth = codes.extents[first + 1] * op.storage.per_code;
    if (op.storage.scales == kNone) return nullptr;
    if (scales.rank != codes.rank || CountTokens(scales.shape()) == 0 ||
        (op.experts && scales.extents[0] != m->count) || m->outputs % scales.extents[first] ||
        m->depth % scales.extents[first + 1]) {
      return Refuse("its scales do not divide its matrices into equal blocks.");
    }
    m->block_rows /= scales.extents[first];
    m->block_columns /= scales.extents[first + 1];
    return nullptr;
  }

  OrtStatus* Compute(OrtKernelContext* context) const {
    Dims dims[4];
    const void* data[4] = {};
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      MHC_RETURN_IF_FAILED(ReadInput(api, context, i, &dims[i], &data[i]));
    }
    linear::Product product{};
    linear::Matrices& m = product.matrices;
    m.format = op.storage.format, m.codes = data[1];
    m.scales = op.storage.scales == kNone ? nullptr : data[2];
    MHC_RETURN_IF_FAILED(Describe(dims[1], dims[2], &m));
    Dims& x = dims[0];
    if (x.rank == 0 || x.extents[x.rank - 1] != m.depth) {
      return Refuse("the last axis of its input is not the depth of its matrices.");
    }
    product.x = static_cast<const float*>(data[0]);
    product.rows = CountTokens({x.extents, x.rank - 1});
    if (const size_t last = op.inputs.size() - 1; op.experts) {
      if (dims[last].rank != 1 || dims[last].extents[0] != product.rows) {
        return Refuse("it needs one owner for each row.");
      }
      product.owners = static_cast<const int64_t*>(data[last]);
    }
    x.extents[x.rank - 1] = m.outputs;
    OrtValue* y;
    MHC_RETURN_IF_FAILED(api.KernelContext_GetOutput(context, 0, x.extents, x.rank, &y));
    if (!y) return Refuse("its output needs a name.");
    MHC_RETURN_IF_FAILED(api.GetTensorMutableData(y, reinterpret_cast<void**>(&product.y)));
    return OnSessionThreads(api, context, threads, [&](const cpu::Pool& pool) {
      return linear::Launch(product, isa, pool);
    });
  }
};

LinearOp::LinearOp(const Storage& stored, bool stacked)
    : OrtCustomOp{}, storage(stored), experts(stacked) {
  if (storage.scales != kNone) inputs.push_back(storage.scales);
  if (experts) inputs.push_back(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
  using Self = const OrtCustomOp*;
  SetCommonFields(this);
  GetName = [](Self self) { return Of(self).name.c_str(); };
  GetInputTypeCount = [](Self self) { return Of(self).inputs.size(); };
  GetOutputTypeCount = [](Self) -> size_t { return 1; };
  GetInputType = [](Self self, size_t i) { return Of(self).inputs[i]; };
  GetOutputType = [](Self, size_t) { return kFloat; };
  CreateKernelV2 = [](Self self, const OrtApi* api, const OrtKernelInfo*,
                      void** created) -> OrtStatus* {
    *created = new LinearKernel{*api, Of(self)};
    return nullptr;
  };
  KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
    return static_cast<const LinearKernel*>(kernel)->Compute(context);
  };
  KernelDestroy = [](void* kernel) { delete static_cast<LinearKernel*>(kernel); };
}

}  // namespace

OrtStatus* AddLinearOps(const OrtApi& api, OrtCustomOpDomain* domain) {
  static std::forward_list<LinearOp> ops;
  for (const Storage& storage : kStorages) {
    for (bool experts : {false, true}) {
      MHC_RETURN_IF_FAILED(api.CustomOpDomain_Add(domain, &ops.emplace_front(storage, experts)));
    }
  }
  return AddAttentionOp(api, domain);
}

}  // namespace mhc::ort
