// Runs the products and attentions on standard input, for builds that Python cannot load.
//
// A product is a line, "format count outputs depth block-rows block-columns rows code-bytes
// scale-bytes", then the codes, the scales, x and the owners. The answer is the bytes of y.
// An attention is a line, "-1 batch heads tokens keys width", then its four inputs.
#include <iostream>
#include <vector>

#include "kernels/linear/attention.h"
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

void Write(const std::vector<float>& y) {
  std::cout.write(reinterpret_cast<const char*>(y.data()), y.size() * sizeof(float));
}

bool Attend(const mhc::cpu::Pool& pool) {
  mhc::linear::Attention a;
  (std::cin >> a.batch >> a.heads >> a.tokens >> a.key_count >> a.width).ignore();
  std::vector<float> y(a.batch * a.heads * a.tokens * a.width);
  const auto queries = Read<float>(y.size()), keys = Read<float>(a.batch * a.key_count * a.width);
  const auto mask = Read<float>(a.batch * a.tokens * a.key_count);
  const auto bias = Read<float>(a.heads * a.key_count);
  a.queries = queries.data(), a.keys = keys.data(), a.mask = mask.data(), a.bias = bias.data();
  a.y = y.data();
  if (mhc::linear::Launch(a, 1, pool)) return false;
  Write(y);
  return true;
}

int main() {
  const auto in_turn = [](const mhc::cpu::Pool&, size_t count, void (*task)(void*, size_t),
                          void* data) {
    while (count--) task(data, count);
  };
  mhc::linear::Product p;
  auto& m = p.matrices;
  const mhc::cpu::Pool pool{3, in_turn, nullptr};
  for (int64_t format, code_bytes, scale_bytes; std::cin >> format;) {
    if (format < 0) return !Attend(pool);
    std::cin >> m.count >> m.outputs >> m.depth >> m.block_rows >> m.block_columns >> p.rows;
    (std::cin >> code_bytes >> scale_bytes).ignore();
    const auto codes = Read<char>(code_bytes), scales = Read<char>(scale_bytes);
    const auto x = Read<float>(p.rows * m.depth);
    const auto owners = Read<int64_t>(p.rows);
    std::vector<float> y(p.rows * m.outputs);
    m.format = mhc::linear::Format(format), m.codes = codes.data(), m.scales = scales.data();
    p.x = x.data(), p.owners = owners.data(), p.y = y.data();
    if (mhc::linear::Launch(p, 1, pool)) return 1;
    Write(y);
  }
}
