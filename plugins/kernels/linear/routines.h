// Names the routines that are compiled once for each instruction set, and chooses among them.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/launch.h"

// MHC_FOR_ISA(Run) is Run_avx2 in a file that is compiled for AVX2.
#define MHC_JOIN(name, isa) name##_##isa
#define MHC_JOIN_EXPANDED(name, isa) MHC_JOIN(name, isa)
#define MHC_FOR_ISA(name) MHC_JOIN_EXPANDED(name, MHC_ISA)

// MHC_ROUTINE(Run, isa) is the widest build of Run that instruction set number `isa` allows.
#if defined(__x86_64__)
#define MHC_ROUTINE(name, isa) \
  (Includes(isa, "avx512") ? name##_avx512 : Includes(isa, "avx2") ? name##_avx2 : name##_baseline)
#elif defined(__aarch64__)
#define MHC_ROUTINE(name, isa) (Includes(isa, "neon") ? name##_neon : name##_baseline)
#else
#define MHC_ROUTINE(name, isa) name##_baseline
#endif

#define MHC_UNROLL _Pragma("GCC unroll 8")

namespace mhc::linear {
namespace {

constexpr char kUnknownIsa[] = "MHC_CPU_ISA names no instruction set that this library has.";

inline int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Whether `name` is instruction set number `isa`, or a narrower one.
inline bool Includes(int isa, const char* name) {
  while (isa > 0 && std::strcmp(cpu::IsaName(isa), name) != 0) --isa;
  return isa > 0;
}

}  // namespace
}  // namespace mhc::linear
