// The machine's limit of fp32 multiply-adds: independent chains that touch no memory.
#include <cstdint>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kChains = 24;
#else
constexpr int kLanes = 4, kChains = 12;
#endif
using Vec = float __attribute__((vector_size(4 * kLanes)));

}  // namespace

// Does about `count` multiply-adds. The result and `factor` keep the compiler from dropping any.
extern "C" float multiply_add(int64_t count, int threads, float factor) {
  float result = 0;
#pragma omp parallel num_threads(threads) reduction(+ : result)
  {
    const Vec operand = factor + Vec{};
    Vec chains[kChains];
#pragma GCC unroll 24
    for (int k = 0; k < kChains; ++k) chains[k] = operand + static_cast<float>(k);
    for (int64_t left = count / (threads * kChains * kLanes); left > 0; --left) {
#pragma GCC unroll 24
      for (int k = 0; k < kChains; ++k) chains[k] = chains[k] * operand + operand;
    }
    Vec sum{};
#pragma GCC unroll 24
    for (int k = 0; k < kChains; ++k) sum += chains[k];
    for (int lane = 0; lane < kLanes; ++lane) result += sum[lane];
  }
  return result;
}
