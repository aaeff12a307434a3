// Stands in for the CPU kernels, so that the C interface links to the CUDA kernels alone.
#include "kernels/cpu/launch.h"

namespace mhc::cpu {

int IsaCount() { return 0; }
const char* IsaName(int) { return nullptr; }
bool IsaRuns(int) { return false; }
int DefaultIsa() { return -1; }
const char* Launch(size_t, const Call&, int, const Pool&) { return "there are no CPU kernels"; }

}  // namespace mhc::cpu
