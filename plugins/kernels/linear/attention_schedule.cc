// Finds the keys that each token's mask leaves, and hands the tokens to the threads.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <new>
#include <vector>

#include "kernels/linear/attention.h"
#include "kernels/linear/routines.h"

namespace mhc::linear {
namespace {

// A key that is this far below another gets a weight of exactly 0, for any product with a query
// that is less than half of it.
constexpr float kHidden = 1e30f;
constexpr int kLeastHeads = 8;  // that are worth a task
constexpr char kNoMemory[] = "There is not enough memory for an attention.";

struct Job {
  const Attention& attention;
  AttentionRoutine* routine;
  int64_t heads_per_task;
  std::vector<float> least_bias, most_bias;  // of each key, over the heads
  std::atomic<bool> failed = false;

  // Lists the keys that are not hidden from every head. NaN in the mask hides nothing.
  void FindSeen(const float* mask, std::vector<int64_t>* seen) const {
    float top = -INFINITY;
    for (int64_t k = 0; k < attention.key_count; ++k) top = std::max(top, mask[k] + least_bias[k]);
    seen->clear();
    for (int64_t k = 0; k < attention.key_count; ++k) {
      if (!(mask[k] + most_bias[k] < top - kHidden)) seen->push_back(k);
    }
  }

  static void Run(void* data, size_t index) {
    auto& job = *static_cast<Job*>(data);
    const Attention& a = job.attention;
    const int64_t per_token = CeilDiv(a.heads, job.heads_per_task), row = index / per_token;
    const int64_t first = index % per_token * job.heads_per_task;
    const int count = Least(job.heads_per_task, a.heads - first);
    thread_local std::vector<int64_t> seen;
    try {
      job.FindSeen(a.mask + row * a.key_count, &seen);
    } catch (const std::bad_alloc&) {
      return job.failed.store(true);
    }
    job.routine(a,
                {row / a.tokens, row % a.tokens, first, count, seen.data(), int64_t(seen.size())});
  }
};

}  // namespace

const char* Launch(const Attention& a, int isa, const cpu::Pool& pool) try {
  if (!cpu::IsaRuns(isa)) return kUnknownIsa;
  const int64_t rows = a.batch * a.tokens;
  if (rows == 0 || a.heads == 0) return nullptr;
  // With few tokens, each one's heads are shared out too.
  const int64_t even = CeilDiv(a.heads * rows, 2 * int64_t{pool.threads} * kLeastHeads);
  Job job{a, MHC_ROUTINE(Attend, isa), Least(even * kLeastHeads, kTaskHeads),
          std::vector<float>(a.key_count, INFINITY), std::vector<float>(a.key_count, -INFINITY)};
  for (int64_t head = 0; head < a.heads; ++head) {
    const float* bias = a.bias + head * a.key_count;
    for (int64_t k = 0; k < a.key_count; ++k) {
      job.least_bias[k] = std::min(job.least_bias[k], bias[k]);
      job.most_bias[k] = std::max(job.most_bias[k], bias[k]);
    }
  }
  pool.run(pool, rows * CeilDiv(a.heads, job.heads_per_task), Job::Run, &job);
  return job.failed ? kNoMemory : nullptr;
} catch (const std::bad_alloc&) {
  return kNoMemory;
}

}  // namespace mhc::linear
