// Runs the products on standard input, for builds that Python cannot load.
//
// A product is a line, "format count outputs depth block-rows block-columns rows code-bytes
// scale-bytes", then the codes, the scales, x and the owners. The answer is the bytes of y.
#include <iostream>
#include <vector>

#include "kernels/linear/launch.h"

namespace mhc::cpu {
const char* IsaName(int) { return ISA; }
bool IsaRuns(int) { return true; }
}  // namespace mhc::cpu

template <class T>
std::vector<T> Read(size_t count) {
  std::vector<T> values(count);
  std::cin.read(reinterpret_cast<char*>(values.data()), count * sizeof(T));
  return values;
}

int main() {
  const auto in_turn = [](const mhc::cpu::Pool&, size_t count, void (*task)(void*, size_t),
                          void* data) {
    while (count--) task(data, count);
  };
  mhc::linear::Product p;
  auto& m = p.matrices;
  for (size_t format, code_bytes, scale_bytes; std::cin >> format;) {
    std::cin >> m.count >> m.outputs >> m.depth >> m.block_rows >> m.block_columns >> p.rows;
    (std::cin >> code_bytes >> scale_bytes).ignore();
    const auto codes = Read<char>(code_bytes), scales = Read<char>(scale_bytes);
    const auto x = Read<float>(p.rows * m.depth);
    const auto owners = Read<int64_t>(p.rows);
    std::vector<float> y(p.rows * m.outputs);
    m.format = mhc::linear::Format(format), m.codes = codes.data(), m.scales = scales.data();
    p.x = x.data(), p.owners = owners.data(), p.y = y.data();
    if (mhc::linear::Launch(p, 1, {3, in_turn, nullptr})) return 1;
    std::cout.write(reinterpret_cast<const char*>(y.data()), y.size() * sizeof(float));
  }
}
