// What adapters see of the CPU kernels.
#pragma once

#include "kernels/call.h"

namespace mhc::cpu {

// The caller's threads.
struct Pool {
  int threads;  // guides the schedule, on which no result depends
  // Calls task(data, i) for every i below `count`, and returns when all have returned.
  void (*run)(const Pool& pool, size_t count, void (*task)(void*, size_t), void* data);
  void* context;
};

// Instruction sets are numbered from 0, narrowest first.
int IsaCount();
const char* IsaName(int isa);
bool IsaRuns(int isa);  // on this CPU
// Returns the widest that runs, up to the one that MHC_CPU_ISA names, or -1 if that names none.
int DefaultIsa();

// Runs `call` for entry `size_index` of the library's sizes.
// Returns null, or a static message that says why nothing was computed.
const char* Launch(size_t size_index, const Call& call, int isa, const Pool& pool);

}  // namespace mhc::cpu
