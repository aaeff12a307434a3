// What adapters see of the CUDA kernels for one size. It needs no CUDA header.
#pragma once

#include "kernels/call.h"

namespace mhc::cuda {

// In place of a schedule's number: let the library choose.
constexpr int kAutoSchedule = -1;

// Every op of one size.
struct Kernel {
  Size size;
  // Schedules are numbered from 0, and the numbers are stable: engines store them as tactics.
  // Only a library for the C interface counts the candidates of `--tune` too, after the others.
  int schedule_count;
  const char* (*schedule_name)(int schedule);
  // Whether the schedule runs this variant, for every token count, on the current device.
  bool (*supports)(const Variant& variant, int schedule);
  // Enough for every schedule and for every token count up to `tokens`. It need not be zeroed.
  size_t (*workspace_bytes)(const Variant& variant, int64_t tokens);
  // Enqueues on `stream` (a cudaStream_t), with no allocation or synchronisation.
  // Returns null, or a static message that says why nothing was launched.
  const char* (*launch)(const Call& call, int schedule, void* workspace, void* stream);
  // Null, or a static message that says why the current device cannot run these kernels.
  const char* (*problem)();
};

// Defined by the generated source: one entry for each size in the library.
extern const Kernel kKernels[];
extern const int kKernelCount;

}  // namespace mhc::cuda
