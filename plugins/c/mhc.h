/* A plain C interface to the kernels, for callers that bring their own tensors.
 *
 * Functions that return text give NULL on success, or else a message that is valid until the same
 * thread's next call. All may be called from several threads at once. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { MHC_CPU = 0, MHC_CUDA = 1 };
enum { MHC_AUTO_SCHEDULE = -1 };

/* An op of one size, with its attributes, on one kind of device. */
typedef struct MhcKernel MhcKernel;

/* Creates a kernel. `op` is an ONNX op type such as "MhcPostPre", and `size` is such as
 * "mhc_m4_h4096_bf16". `attributes` holds all of the op's, in their declared order, or is NULL for
 * the defaults. */
const char* mhc_create(const char* op, const char* size, int device, const double* attributes,
                       MhcKernel** kernel);
void mhc_destroy(MhcKernel* kernel);

/* Schedules are numbered from 0. On the CPU they are the instruction sets.
 * The name is NULL for one that cannot run this op on the current device. */
int mhc_schedule_count(const MhcKernel* kernel);
const char* mhc_schedule_name(const MhcKernel* kernel, int schedule);

/* Returns the device memory that a launch needs under any schedule. It need not be zeroed. */
size_t mhc_workspace_bytes(const MhcKernel* kernel, int64_t tokens);

/* Runs the kernel. `tensors` holds the op's inputs, then its outputs, in their declared order. They
 * are dense, and outputs overlap nothing. The CPU uses `threads`, and returns when it is done. CUDA
 * uses `workspace` and enqueues on `stream`, a cudaStream_t. */
const char* mhc_launch(const MhcKernel* kernel, int64_t tokens, const void* const* tensors,
                       int schedule, int threads, void* workspace, void* stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
