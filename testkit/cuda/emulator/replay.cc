// Runs launches that Python sends on standard input, and answers on standard output; see client.py.
// Each tensor and the workspace is an allocation of its own, so AddressSanitizer guards both ends.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <memory>
#include <string>
#include <utility>

#include "c/mhc.h"
#include "machine.h"

namespace {

using Memory = std::shared_ptr<char>;

// `bytes` of NaN. Before them come `skipped` bytes of zeros, which take no memory until touched.
Memory Allocate(size_t skipped, size_t bytes) {
  const size_t all = skipped + bytes;
  Memory memory;
  if (skipped) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* start = mmap(nullptr, all, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) emulator::Fail("no address space for a tensor");
    memory = Memory(static_cast<char*>(start), [all](char* data) { munmap(data, all); });
  } else {
    memory = Memory(static_cast<char*>(std::malloc(all)), std::free);
  }
  std::memset(memory.get() + skipped, 0xff, bytes);
  return memory;
}

template <class T>
T Read() {
  T value{};
  std::cin >> value;
  return value;
}

struct Tensor {
  size_t shift = Read<size_t>(), skipped = Read<size_t>(), bytes = Read<size_t>();
  // A late input is NaN until the previous kernel has ended. A constant one is there before.
  enum Role { kOutput, kLate, kConstant } role = Role(Read<int>());
  std::string content = std::string(role ? bytes : 0, 0);
  Memory memory = Allocate(skipped, shift + bytes);

  char* start() const { return memory.get() + shift; }
  char* data() const { return start() + skipped; }
  void Write() const { content.copy(data(), bytes); }
};

void Launch(const MhcKernel* kernel) {
  const auto schedule = Read<int>();
  const auto tokens = Read<int64_t>(), skipped_tokens = Read<int64_t>();
  std::vector<Tensor> tensors(Read<size_t>());
  std::cin.ignore();
  std::vector<const void*> addresses;
  for (Tensor& tensor : tensors) {
    std::cin.read(tensor.content.data(), tensor.content.size());
    if (tensor.role == Tensor::kConstant) tensor.Write();
    addresses.push_back(tensor.start());
  }
  emulator::previous_kernel = [&] {
    for (const Tensor& tensor : tensors) {
      if (tensor.role == Tensor::kLate) tensor.Write();
    }
  };
  const size_t skipped = skipped_tokens ? mhc_workspace_bytes(kernel, skipped_tokens) : 0;
  const Memory workspace = Allocate(skipped, mhc_workspace_bytes(kernel, tokens) - skipped);
  emulator::launches = 0;
  const char* error =
      mhc_launch(kernel, tokens, addresses.data(), schedule, 1, workspace.get(), nullptr);
  if (emulator::previous_kernel) std::exchange(emulator::previous_kernel, nullptr)();
  std::cout << emulator::launches << ' ' << emulator::last_grid.blocks << ' '
            << emulator::last_grid.cluster_blocks << ' ' << (error ? error : "") << '\n';
  for (const Tensor& tensor : tensors) {
    if (!error) std::cout.write(tensor.data(), tensor.bytes);
  }
}

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  for (std::string command, op, size; std::cin >> command >> op >> size;) {
    emulator::settings = {Read<int>(), Read<int>(), Read<int>(), Read<int>(),
                          Read<int>(), Read<int>(), Read<int>()};
    std::vector<double> attributes(Read<size_t>());
    for (double& value : attributes) std::cin >> value;
    MhcKernel* kernel;
    if (const char* error =
            mhc_create(op.c_str(), size.c_str(), MHC_CUDA, attributes.data(), &kernel)) {
      emulator::Fail(error);
    }
    if (command == "launch") {
      Launch(kernel);
    } else {
      for (int i = 0; i < mhc_schedule_count(kernel); ++i) {
        const char* name = mhc_schedule_name(kernel, i);
        std::cout << (name ? name : "-") << ' ';
      }
      std::cout << '\n';
    }
    std::cout.flush();
    mhc_destroy(kernel);
  }
}
