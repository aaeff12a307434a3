// What every op of ours needs from a session: its inputs, its threads, and a registration.
#pragma once

#include <sched.h>

#include "common/op.h"
#include "kernels/cpu/launch.h"
#include "onnxruntime_c_api.h"

#define MHC_RETURN_IF_FAILED(call)                   \
  do {                                               \
    if (OrtStatus* failure = (call)) return failure; \
  } while (false)

namespace mhc::ort {

// The oldest API that has all we use. Newer runtimes accept it; older ones reject anything newer.
constexpr uint32_t kApiVersion = 18;
constexpr size_t kMaxRank = 64;

// Describes an op of version 1 on the CPU provider, with no optional input or output.
inline void SetCommonFields(OrtCustomOp* op) {
  using Self = const OrtCustomOp*;
  op->version = kApiVersion;
  op->GetExecutionProviderType = [](Self) -> const char* { return nullptr; };
  op->GetStartVersion = op->GetEndVersion = [](Self) { return 1; };
  op->GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
  op->GetInputCharacteristic =
      op->GetOutputCharacteristic = [](Self, size_t) { return INPUT_OUTPUT_REQUIRED; };
}

struct Dims {
  int64_t extents[kMaxRank];
  size_t rank = 0;

  Shape shape() const { return {extents, rank}; }
};

inline OrtStatus* ReadInput(const OrtApi& api, OrtKernelContext* context, size_t index, Dims* dims,
                            const void** data) {
  const OrtValue* value;
  MHC_RETURN_IF_FAILED(api.KernelContext_GetInput(context, index, &value));
  MHC_RETURN_IF_FAILED(
      api.GetTensorMutableData(const_cast<OrtValue*>(value), const_cast<void**>(data)));
  OrtTensorTypeAndShapeInfo* info;
  MHC_RETURN_IF_FAILED(api.GetTensorTypeAndShape(value, &info));
  OrtStatus* status = api.GetDimensionsCount(info, &dims->rank);
  if (!status) {
    status = dims->rank < kMaxRank
                 ? api.GetDimensions(info, dims->extents, dims->rank)
                 : api.CreateStatus(ORT_INVALID_ARGUMENT, "An mHC input has more than 63 axes.");
  }
  api.ReleaseTensorTypeAndShapeInfo(info);
  return status;
}

// Counts the cores that this process may use. That stands in for the size of a session's pool,
// which the session does not tell.
inline int UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

// Calls launch(pool), which returns null or a message, with the session's threads as the pool.
template <class Launch>
OrtStatus* OnSessionThreads(const OrtApi& api, OrtKernelContext* context, int threads,
                            Launch launch) {
  struct Session {
    const OrtApi& api;
    OrtKernelContext* context;
    OrtStatus* status;
  } session{api, context, nullptr};
  const auto run = [](const cpu::Pool& pool, size_t count, void (*task)(void*, size_t),
                      void* data) {
    auto& own = *static_cast<Session*>(pool.context);
    if (!own.status)
      own.status = own.api.KernelContext_ParallelFor(own.context, task, count, 0, data);
  };
  const char* error = launch(cpu::Pool{threads, run, &session});
  return error ? api.CreateStatus(ORT_FAIL, error) : session.status;
}

}  // namespace mhc::ort
