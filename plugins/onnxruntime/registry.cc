// The library's entry point, which tells a session about the ops.
#include <forward_list>
#include <mutex>

#include "onnxruntime/kernel.h"
#include "onnxruntime/linear.h"
#include "onnxruntime/missing_kernel.h"

namespace mhc::ort {
namespace {

#ifdef MHC_WITH_CUDA
constexpr Provider kProviders[] = {Provider::kCpu, Provider::kCuda};
#else
constexpr Provider kProviders[] = {Provider::kCpu};
#endif
// Every dtype is registered, so that one that was not built is refused by name.
constexpr DType kDTypes[] = {DType::kFp32, DType::kBf16, DType::kFp16};

struct CustomOp : OrtCustomOp {
  const Op* op;
  DType dtype;
  Provider provider;

  static const CustomOp& Of(const OrtCustomOp* self) { return *static_cast<const CustomOp*>(self); }

  ONNXTensorElementDataType TypeOf(const Tensor& tensor) const {
    if (!tensor.is_stream || dtype == DType::kFp32) return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    return dtype == DType::kBf16 ? ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16
                                 : ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
  }

  static OrtStatus* Create(const OrtCustomOp* self, const OrtApi* api, const OrtKernelInfo* info,
                           void** created) {
    auto* kernel = new Kernel(*api, *Of(self).op, Of(self).provider);
    OrtStatus* status = kernel->Configure(info, Of(self).dtype);
    if (status) delete kernel;
    *created = status ? nullptr : kernel;
    return status;
  }

  CustomOp(const Op& entry, DType streams, Provider where)
      : OrtCustomOp{}, op(&entry), dtype(streams), provider(where) {
    using Self = const OrtCustomOp*;
    SetCommonFields(this);
    GetName = [](Self self) { return Of(self).op->name; };
    GetExecutionProviderType = [](Self self) {
      return Of(self).provider == Provider::kCuda ? "CUDAExecutionProvider" : nullptr;
    };
    GetInputTypeCount = [](Self self) { return Of(self).op->inputs.size; };
    GetOutputTypeCount = [](Self self) { return Of(self).op->outputs.size; };
    GetInputType = [](Self self, size_t i) { return Of(self).TypeOf(Of(self).op->inputs[i]); };
    GetOutputType = [](Self self, size_t i) { return Of(self).TypeOf(Of(self).op->outputs[i]); };
    CreateKernelV2 = Create;
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return static_cast<const Kernel*>(kernel)->Compute(context);
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }
};

// Sessions point into the domain and its ops, so they live as long as the library.
class Domain {
 public:
  explicit Domain(const OrtApi& api) : api_(api) {}
  ~Domain() {
    api_.ReleaseCustomOpDomain(domain_);
    api_.ReleaseCustomOpDomain(linear_);
  }

  OrtStatus* AddTo(OrtSessionOptions* options) {
    const std::lock_guard lock(mutex_);
    if (!domain_) {
      MHC_RETURN_IF_FAILED(api_.CreateCustomOpDomain(MHC_DOMAIN, &domain_));
      MHC_RETURN_IF_FAILED(api_.CustomOpDomain_Add(domain_, &missing_));
      for (const Op& op : kOps) {
        for (Provider provider : kProviders) {
          for (DType dtype : kDTypes) {
            MHC_RETURN_IF_FAILED(
                api_.CustomOpDomain_Add(domain_, &ops_.emplace_front(op, dtype, provider)));
          }
        }
      }
    }
#ifdef MHC_WITH_LINEAR
    if (!linear_) {
      MHC_RETURN_IF_FAILED(api_.CreateCustomOpDomain(MHC_DOMAIN ".linear", &linear_));
      MHC_RETURN_IF_FAILED(AddLinearOps(api_, linear_));
    }
    MHC_RETURN_IF_FAILED(api_.AddCustomOpDomain(options, linear_));
#endif
    return api_.AddCustomOpDomain(options, domain_);
  }

 private:
  const OrtApi& api_;
  std::mutex mutex_;
  std::forward_list<CustomOp> ops_;
  MissingKernel missing_;
  OrtCustomOpDomain* domain_ = nullptr;
  OrtCustomOpDomain* linear_ = nullptr;
};

}  // namespace
}  // namespace mhc::ort

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const OrtApiBase* base) {
  const OrtApi* api = base->GetApi(mhc::ort::kApiVersion);
  if (!api) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL,
                                         "The mHC kernels need ONNX Runtime 1.18 or later.");
  }
  static mhc::ort::Domain domain(*api);
  return domain.AddTo(options);
}

// Lets a caller that wants the GPU refuse a library whose ops would all run on the CPU.
extern "C" __attribute__((visibility("default"))) int MhcHasCuda() {
  return std::size(mhc::ort::kProviders) > 1;
}
