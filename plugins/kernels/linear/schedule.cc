// Sorts a product's rows by matrix, cuts the work into tasks, and hands them to the threads.
#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

#include "kernels/linear/routines.h"
#include "kernels/linear/task.h"

namespace mhc::linear {
namespace {

constexpr int kTasksPerThread = 16;        // so that none waits long for the last
constexpr int64_t kLeastWork = 1 << 17;    // multiplications that are worth a task
constexpr int kLine = 64 / sizeof(float);  // threads do not share a cache line of the result
constexpr char kNoMemory[] = "There is not enough memory for a product with stored weights.";

// Sorts the rows by matrix into `order`, and cuts them into groups of like size that each have one
// matrix. The tasks that it returns have no outputs yet.
std::vector<Task> GroupRows(const Product& product, std::vector<int64_t>* order) {
  const auto owner = [&](int64_t row) { return product.owners ? product.owners[row] : 0; };
  const auto before = [&](int64_t a, int64_t b) { return owner(a) < owner(b); };
  order->resize(product.rows);
  std::iota(order->begin(), order->end(), 0);
  if (product.owners) std::stable_sort(order->begin(), order->end(), before);
  std::vector<Task> groups;
  for (auto first = order->begin(); first != order->end();) {
    const int64_t left = std::upper_bound(first, order->end(), *first, before) - first;
    const int count = CeilDiv(left, CeilDiv(left, kTaskRows));
    groups.push_back({owner(*first), &*first, count, 0, 0});
    first += count;
  }
  return groups;
}

struct Job {
  const Product& product;
  Routine* routine;
  std::vector<Task> groups;
  int64_t width = 0, tasks_per_group = 0;
  std::atomic<bool> failed = false;

  static void Run(void* data, size_t index) {
    auto& job = *static_cast<Job*>(data);
    thread_local std::unique_ptr<Scratch> scratch;
    if (!scratch) scratch.reset(new (std::nothrow) Scratch);
    if (!scratch) return job.failed.store(true);
    Task task = job.groups[index / job.tasks_per_group];
    task.first_output = index % job.tasks_per_group * job.width;
    task.output_count = std::min(job.width, job.product.matrices.outputs - task.first_output);
    job.routine(job.product, task, scratch.get());
  }
};

}  // namespace

const char* Launch(const Product& product, int isa, const cpu::Pool& pool) try {
  const Matrices& matrices = product.matrices;
  if (!cpu::IsaRuns(isa)) return kUnknownIsa;
  if (product.rows == 0) return nullptr;
  std::vector<int64_t> order;
  Job job{product, MHC_ROUTINE(Run, isa), GroupRows(product, &order)};
  if (job.groups.front().matrix < 0 || job.groups.back().matrix >= matrices.count) {
    return "A token chose an expert that the model does not have.";
  }
  const int64_t groups = job.groups.size();
  const int64_t even = CeilDiv(matrices.outputs * groups, int64_t{pool.threads} * kTasksPerThread);
  const int64_t least = CeilDiv(kLeastWork, matrices.depth * CeilDiv(product.rows, groups));
  job.width = std::min<int64_t>(CeilDiv(std::max(even, least), kLine) * kLine, kTaskOutputs);
  job.tasks_per_group = CeilDiv(matrices.outputs, job.width);
  const int64_t tasks = groups * job.tasks_per_group;
  if (product.rows * matrices.outputs * matrices.depth > kLeastWork) {
    pool.run(pool, tasks, Job::Run, &job);
  } else {
    for (int64_t index = 0; index < tasks; ++index) Job::Run(&job, index);
  }
  return job.failed ? kNoMemory : nullptr;
} catch (const std::bad_alloc&) {
  return kNoMemory;
}

}  // namespace mhc::linear
