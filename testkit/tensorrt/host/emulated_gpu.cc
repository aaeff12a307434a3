// Linked into the plugin library over the emulator: lets a test choose the GPU that it sees.
#include <cstdlib>

#include "machine.h"

namespace {

[[gnu::constructor]] void ChooseGpu() {
  const auto read = [](const char* variable, int* setting) {
    if (const char* value = std::getenv(variable)) *setting = std::atoi(value);
  };
  read("EMULATED_ARCHITECTURE", &emulator::settings.architecture);
  read("EMULATED_LARGEST_CLUSTER", &emulator::settings.largest_cluster);
}

}  // namespace
