// What adapters see of the CUDA kernels for one size. It needs no CUDA header.
#pragma once

#include "kernels/call.h"

namespace mhc::cuda {

constexpr int kAutoSchedule = -1;

// What a device runs at once of one size's kernels. Zero: there is no such kernel, or it cannot
// run.
struct Capacity {
  int processors;
  int split_blocks;
  int clusters_of_16;
  int clusters_of_8;
};

struct Kernel {
  Size size;
  // Schedules are numbered from 0, and the numbers are stable: engines store them as tactics.
  int schedule_count;
  const char* (*schedule_name)(int schedule);
  // Whether the schedule runs this variant, for every token count, on the current device.
  bool (*supports)(const Variant& variant, int schedule);
  // Enough for every schedule and for every token count up to `tokens`. It need not be zeroed.
  size_t (*workspace_bytes)(const Variant& variant, int64_t tokens);
  // Enqueues on `stream` (a cudaStream_t), with no allocation or synchronisation.
  // Returns null, or a static message that says why nothing was launched.
  const char* (*launch)(const Call& call, int schedule, void* workspace, void* stream);
  // For tuning: the schedule that kAutoSchedule stands for on the current device, given aligned
  // tensors, and what it was chosen from. It is kAutoSchedule if the device runs none.
  int (*choice)(const Variant& variant, int64_t tokens, Capacity* capacity);
};

// Defined by the generated source: one entry for each size in the library.
extern const Kernel kKernels[];
extern const int kKernelCount;

}  // namespace mhc::cuda
