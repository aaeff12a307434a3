#include "onnxruntime/kernel.h"

#ifdef MHC_WITH_CUDA
#include "kernels/cuda/launch.h"
#endif

namespace mhc::ort {

OrtStatus* Kernel::Refuse(const Error& error) const {
  return error.empty() ? nullptr : api_.CreateStatus(ORT_INVALID_ARGUMENT, error.c_str());
}

OrtStatus* Kernel::Configure(const OrtKernelInfo* info, DType dtype) {
  char size[64];
  size_t length = sizeof size;
  MHC_RETURN_IF_FAILED(api_.KernelInfoGetAttribute_string(info, "plugin_namespace", size, &length));
  MHC_RETURN_IF_FAILED(Refuse(FindSize(size, &size_index_)));
  if (kSizes[size_index_].dtype != dtype) {
    return Refuse(Error(op_.name)
                      .append(" is marked ")
                      .append(size)
                      .append(", but its streams are ")
                      .append(DTypeName(dtype))
                      .append(". To change a model's dtype, export it again with --dtype."));
  }
  for (const Attribute& attribute : op_.attributes) {
    int64_t integer = 0;
    float real = 0;
    MHC_RETURN_IF_FAILED(attribute.is_integer
                             ? api_.KernelInfoGetAttribute_int64(info, attribute.name, &integer)
                             : api_.KernelInfoGetAttribute_float(info, attribute.name, &real));
    const double value = attribute.is_integer ? static_cast<double>(integer) : real;
    MHC_RETURN_IF_FAILED(Refuse(SetAttribute(attribute, value, &recipe_)));
  }
  if (provider_ == Provider::kCuda) return ConfigureForCuda(info);
  isa_ = cpu::DefaultIsa();
  threads_ = UsableCores();
  return nullptr;
}

OrtStatus* Kernel::ConfigureForCuda([[maybe_unused]] const OrtKernelInfo* info) {
#ifdef MHC_WITH_CUDA
  if (const char* problem = cuda::kKernels[size_index_].problem()) {
    return Refuse(Error("This kernel library cannot run here: ").append(problem).append("."));
  }
  constant_weights_ = true;
  for (size_t i = 0; i < op_.inputs.size; ++i) {
    if (op_.inputs[i].has_tokens) continue;
    int is_constant = 0;
    const OrtValue* value;
    MHC_RETURN_IF_FAILED(api_.KernelInfoGetConstantInput_tensor(info, i, &is_constant, &value));
    constant_weights_ = constant_weights_ && is_constant;
  }
#endif
  return nullptr;
}

OrtStatus* Kernel::Compute(OrtKernelContext* context) const {
  Call call{};
  call.variant = op_.variant;
  call.recipe = recipe_;
  call.constant_weights = constant_weights_;
  MHC_RETURN_IF_FAILED(BindTensors(context, &call));
  return provider_ == Provider::kCuda ? LaunchOnCuda(context, call) : LaunchOnCpu(context, call);
}

OrtStatus* Kernel::BindTensors(OrtKernelContext* context, Call* call) const {
  const Size size = kSizes[size_index_];
  Dims first, other;
  for (size_t i = 0; i < op_.inputs.size; ++i) {
    const void* data;
    Dims& dims = i == 0 ? first : other;
    MHC_RETURN_IF_FAILED(ReadInput(api_, context, i, &dims, &data));
    MHC_RETURN_IF_FAILED(Refuse(CheckShape(op_, size, op_.inputs[i], dims.shape(), first.shape())));
    Bind(op_.inputs[i], data, call);
  }
  const Shape tokens = op_.token_axes(first.shape());
  call->tokens = CountTokens(tokens);
  for (size_t i = 0; i < op_.outputs.size; ++i) {
    const Tensor& tensor = op_.outputs[i];
    for (size_t axis = 0; axis < tensor.rank; ++axis) {
      first.extents[tokens.size + axis] = tensor.extents[axis].at(size);
    }
    OrtValue* value;
    void* data;
    MHC_RETURN_IF_FAILED(
        api_.KernelContext_GetOutput(context, i, first.extents, tokens.size + tensor.rank, &value));
    if (!value) return Refuse(Error("The output ").append(tensor.name).append(" needs a name."));
    MHC_RETURN_IF_FAILED(api_.GetTensorMutableData(value, &data));
    Bind(tensor, data, call);
  }
  return nullptr;
}

OrtStatus* Kernel::LaunchOnCpu(OrtKernelContext* context, const Call& call) const {
  return OnSessionThreads(api_, context, threads_, [&](const cpu::Pool& pool) {
    return cpu::Launch(size_index_, call, isa_, pool);
  });
}

OrtStatus* Kernel::LaunchOnCuda([[maybe_unused]] OrtKernelContext* context,
                                [[maybe_unused]] const Call& call) const {
#ifdef MHC_WITH_CUDA
  const cuda::Kernel& kernel = cuda::kKernels[size_index_];
  void* stream;
  MHC_RETURN_IF_FAILED(api_.KernelContext_GetGPUComputeStream(context, &stream));
  void* workspace = nullptr;
  OrtAllocator* allocator = nullptr;
  OrtStatus* status = nullptr;
  if (const size_t bytes = kernel.workspace_bytes(call.variant, call.tokens)) {
    const OrtValue* input;
    const OrtMemoryInfo* device;
    MHC_RETURN_IF_FAILED(api_.KernelContext_GetInput(context, 0, &input));
    MHC_RETURN_IF_FAILED(api_.GetTensorMemoryInfo(input, &device));
    MHC_RETURN_IF_FAILED(api_.KernelContext_GetAllocator(context, device, &allocator));
    // Scratch memory belongs to the stream, so it may be freed as soon as the work is enqueued.
    status = api_.KernelContext_GetScratchBuffer(context, device, bytes, &workspace);
  }
  if (!status) {
    const char* error = kernel.launch(call, cuda::kAutoSchedule, workspace, stream);
    if (error) status = api_.CreateStatus(ORT_FAIL, error);
  }
  if (workspace) allocator->Free(allocator, workspace);
  if (allocator) api_.ReleaseAllocator(allocator);
  return status;
#else
  return Refuse("This kernel library has no CUDA kernels.");
#endif
}

}  // namespace mhc::ort
