// Runs the launches on standard input, and writes their outputs to standard output. It is for
// builds that Python cannot load: those with sanitizers, and those for another CPU.
//
// A launch is a line, "op size tokens threads attribute-count attributes... input-count
// tensor-count bytes...", then its inputs' bytes. Each instruction set that runs here answers with
// its name on a line, then the outputs' bytes. An empty line ends the answer.
#include <iostream>
#include <string>
#include <vector>

#include "c/mhc.h"

template <class T>
T Read() {
  T value{};
  std::cin >> value;
  return value;
}

int main() {
  for (std::string op, size; std::cin >> op >> size;) {
    const auto tokens = Read<int64_t>();
    const auto threads = Read<int>();
    std::vector<double> attributes(Read<size_t>());
    for (double& value : attributes) std::cin >> value;
    const auto inputs = Read<size_t>();
    std::vector<std::vector<char>> tensors(Read<size_t>());
    for (auto& tensor : tensors) tensor.resize(Read<size_t>());
    std::cin.ignore();
    for (size_t i = 0; i < inputs; ++i) std::cin.read(tensors[i].data(), tensors[i].size());
    std::vector<const void*> addresses;
    for (auto& tensor : tensors) addresses.push_back(tensor.data());

    MhcKernel* kernel;
    if (mhc_create(op.c_str(), size.c_str(), MHC_CPU, attributes.data(), &kernel)) return 1;
    for (int isa = 0; isa < mhc_schedule_count(kernel); ++isa) {
      for (size_t i = inputs; i < tensors.size(); ++i) tensors[i].assign(tensors[i].size(), -1);
      // One that this CPU lacks must be refused.
      if (mhc_launch(kernel, tokens, addresses.data(), isa, threads, nullptr, nullptr)) continue;
      std::cout << mhc_schedule_name(kernel, isa) << '\n';
      for (size_t i = inputs; i < tensors.size(); ++i) {
        std::cout.write(tensors[i].data(), tensors[i].size());
      }
    }
    std::cout << '\n';
    mhc_destroy(kernel);
  }
}
