#include "c/mhc.h"

#include "common/op.h"
#include "kernels/cpu/launch.h"
#include "kernels/cuda/launch.h"

struct MhcKernel {
  const mhc::Op* op;
  size_t size_index;
  mhc::Recipe recipe;
  const mhc::cuda::Kernel* cuda;  // null on the CPU
  int isa;
};

namespace mhc {
namespace {

// Keeps a message until this thread's next one, so that a C caller can read it.
const char* Keep(const Error& error) {
  thread_local Error kept;
  kept = error;
  return kept.c_str();
}

Error Create(const char* op, const char* size, int device, const double* attributes,
             MhcKernel* kernel) {
  *kernel = {FindOp(op), 0, kDefaultRecipe, nullptr, cpu::DefaultIsa()};
  if (!kernel->op) return Error("This kernel library has no op ").append(op).append(".");
  Error error = FindSize(size, &kernel->size_index);
  for (size_t i = 0; attributes && error.empty() && i < kernel->op->attributes.size; ++i) {
    error = SetAttribute(kernel->op->attributes[i], attributes[i], &kernel->recipe);
  }
  if (!error.empty() || device == MHC_CPU) return error;
#ifdef MHC_WITH_CUDA
  if (device == MHC_CUDA) kernel->cuda = &cuda::kKernels[kernel->size_index];
#endif
  return kernel->cuda ? "" : "This kernel library has no kernels for that device.";
}

void RunOnOpenMp(const cpu::Pool& pool, size_t count, void (*task)(void*, size_t), void* data) {
#pragma omp parallel for num_threads(pool.threads) schedule(static)
  for (size_t i = 0; i < count; ++i) task(data, i);
}

}  // namespace
}  // namespace mhc

const char* mhc_create(const char* op, const char* size, int device, const double* attributes,
                       MhcKernel** kernel) {
  MhcKernel created;
  const mhc::Error error = mhc::Create(op, size, device, attributes, &created);
  *kernel = error.empty() ? new MhcKernel(created) : nullptr;
  return error.empty() ? nullptr : mhc::Keep(error);
}

void mhc_destroy(MhcKernel* kernel) { delete kernel; }

int mhc_schedule_count(const MhcKernel* kernel) {
  return kernel->cuda ? kernel->cuda->schedule_count : mhc::cpu::IsaCount();
}

const char* mhc_schedule_name(const MhcKernel* kernel, int schedule) {
  if (schedule < 0 || schedule >= mhc_schedule_count(kernel)) return nullptr;
  if (const auto* cuda = kernel->cuda) {
    return cuda->supports(kernel->op->variant, schedule) ? cuda->schedule_name(schedule) : nullptr;
  }
  return mhc::cpu::IsaRuns(schedule) ? mhc::cpu::IsaName(schedule) : nullptr;
}

size_t mhc_workspace_bytes(const MhcKernel* kernel, int64_t tokens) {
  return kernel->cuda ? kernel->cuda->workspace_bytes(kernel->op->variant, tokens) : 0;
}

const char* mhc_launch(const MhcKernel* kernel, int64_t tokens, const void* const* tensors,
                       int schedule, int threads, void* workspace, void* stream) {
  static_assert(MHC_AUTO_SCHEDULE == mhc::cuda::kAutoSchedule);
  if (tokens < 0) return "The number of tokens is negative.";
  mhc::Call call{};
  call.variant = kernel->op->variant;
  call.recipe = kernel->recipe;
  call.tokens = tokens;
  for (const auto& group : {kernel->op->inputs, kernel->op->outputs}) {
    for (const mhc::Tensor& tensor : group) {
      if (tokens && !*tensors) return mhc::Keep(mhc::Error(tensor.name).append(" is null."));
      mhc::Bind(tensor, *tensors++, &call);
    }
  }
  if (kernel->cuda) return kernel->cuda->launch(call, schedule, workspace, stream);
  const int isa = schedule == MHC_AUTO_SCHEDULE ? kernel->isa : schedule;
  const mhc::cpu::Pool pool{threads > 1 ? threads : 1, mhc::RunOnOpenMp, nullptr};
  return mhc::cpu::Launch(kernel->size_index, call, isa, pool);
}
