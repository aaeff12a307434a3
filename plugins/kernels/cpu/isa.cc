// Chooses the instruction set at run time, so that one library serves every CPU of its family.
#include <cstdlib>
#include <cstring>

#include "kernels/cpu/launch.h"
#include "kernels/cpu/routines.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace mhc::cpu {
namespace {

struct Isa {
  const char* name;
  const Routines* routines;
  bool (*runs)();
};

bool Always() { return true; }

#if defined(__x86_64__)
bool HasAvx2() {
  unsigned a, b, c, d;
  static const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool HasAvx512() {
  return HasAvx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

constexpr Isa kIsas[] = {
    {"baseline", kRoutines_baseline, Always},
#if defined(__x86_64__)
    {"avx2", kRoutines_avx2, HasAvx2},
    {"avx512", kRoutines_avx512, HasAvx512},
#elif defined(__aarch64__)
    {"neon", kRoutines_neon, Always},
#endif
};

}  // namespace

int IsaCount() { return sizeof kIsas / sizeof *kIsas; }
const char* IsaName(int isa) { return kIsas[isa].name; }
bool IsaRuns(int isa) { return isa >= 0 && isa < IsaCount() && kIsas[isa].runs(); }

int DefaultIsa() {
  int isa = IsaCount() - 1;
  if (const char* limit = std::getenv("MHC_CPU_ISA"); limit && *limit) {
    while (isa >= 0 && std::strcmp(kIsas[isa].name, limit) != 0) --isa;
  }
  while (isa > 0 && !IsaRuns(isa)) --isa;
  return isa;
}

const Routines& SelectRoutines(size_t size_index, int isa) {
  const Routines& routines = kIsas[isa].routines[size_index];
  return routines.size.h >= routines.lanes ? routines : SelectRoutines(size_index, isa - 1);
}

}  // namespace mhc::cpu
