#include "machine.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <queue>
#include <random>
#include <utility>

#include "cuda_runtime.h"

// AddressSanitizer must be told of each change of stack. These are null without it.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void**, const void*, size_t);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
}

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Settings settings;
int launches = 0;
Grid last_grid;
std::function<void()> previous_kernel;

struct Fiber {
  void* registers[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Thread : Fiber, Context {
  bool started = false;
  int priority;
  unsigned index, block_index;
};

namespace {

constexpr size_t kStackBytes = 128 * 1024;
constexpr unsigned kWarp = 32;

Fiber scheduler;
std::deque<Thread> pool;  // fibers are made once, and serve every launch
std::vector<Thread*> by_priority;
std::priority_queue<int, std::vector<int>, std::greater<>> ready;
Thread* current;
Cluster* current_cluster;
const std::function<void()>* current_kernel;
Waiters early_threads;

void EndPreviousKernel() {
  if (previous_kernel) std::exchange(previous_kernel, nullptr)();
  early_threads.Wake();
}

// False if every thread has ended, or waits for something that will not come.
bool AnyCanRun() {
  if (ready.empty()) EndPreviousKernel();
  if (ready.empty() && !current_cluster->late_words.empty()) current_cluster->DeliverLateWords();
  return !ready.empty();
}

void FiberMain();

// swapcontext makes a system call each time, so it is used only to start a fiber.
[[gnu::noinline, gnu::no_sanitize_address]] void Jump(Fiber* to, bool start) {
  if (!start) __builtin_longjmp(to->registers, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {const_cast<void*>(to->stack), 0, to->stack_bytes};
  makecontext(&context, FiberMain, 0);
  setcontext(&context);
}

[[gnu::noinline, gnu::no_sanitize_address]] void Switch(Fiber* from, Fiber* to, bool start) {
  void* saved = nullptr;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(&saved, to->stack, to->stack_bytes);
  }
  if (!__builtin_setjmp(from->registers)) Jump(to, start);
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

void FiberMain() {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  }
  for (;;) {
    (*current_kernel)();
    if (!current->copies.empty()) Fail("a thread ended with copies under way");
    if (current->stores_unawaited) Fail("a thread ended with bulk stores under way");
    if (current->cluster_phase >= 0) Fail("a thread ended half way through the cluster's barrier");
    --current->block->running;
    Switch(current, &scheduler, false);
  }
}

std::vector<unsigned> InOrder(size_t count, std::mt19937& random) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (settings.order == 1) std::reverse(order.begin(), order.end());
  if (settings.order > 1) std::shuffle(order.begin(), order.end(), random);
  return order;
}

void RunCluster(const Grid& grid, unsigned blocks, unsigned index, std::mt19937& random) {
  Cluster cluster;
  cluster.blocks.resize(blocks);
  current_cluster = &cluster;
  by_priority.clear();
  const unsigned warps = grid.threads / kWarp;
  for (Block& block : cluster.blocks) {
    block.shared.assign(grid.shared_bytes, 0xff);  // NaN in every dtype
    block.warps.resize(warps);
    block.running = grid.threads;
  }
  for (unsigned warp : InOrder(blocks * warps, random)) {
    Block& block = cluster.blocks[warp / warps];
    for (unsigned lane : InOrder(kWarp, random)) {
      Thread& thread = pool[by_priority.size()];
      static_cast<Context&>(thread) = {&block, &block.warps[warp % warps], {}, -1, false};
      thread.index = warp % warps * kWarp + lane;
      thread.block_index = index * blocks + warp / warps;
      thread.priority = by_priority.size();
      by_priority.push_back(&thread);
      ready.push(thread.priority);
    }
  }
  while (AnyCanRun()) {
    current = by_priority[ready.top()];
    ready.pop();
    threadIdx.x = current->index;
    blockIdx.x = current->block_index;
    Switch(&scheduler, current, !std::exchange(current->started, true));
  }
  for (const Block& block : cluster.blocks) {
    if (block.running) Fail("deadlock");
  }
  for (const Thread* thread : by_priority) {
    if (grid.overlaps && !thread->awaited_previous_kernel) {
      Fail("a kernel that may start early did not wait for the previous one");
    }
  }
}

}  // namespace

void Fail(const char* message) {
  std::fprintf(stderr, "emulator: block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, message);
  std::_Exit(1);
}

Context& context() { return *current; }
Cluster& cluster() { return *current_cluster; }

void AwaitPreviousKernel() {
  if (previous_kernel) early_threads.Wait();
  current->awaited_previous_kernel = true;
}

void Cluster::DeliverLateWords() {
  for (const auto [place, word] : late_words) *place = word;
  late_words.clear();
  peekers.Wake();
}

void Waiters::Wait() {
  threads_.push_back(current);
  Switch(current, &scheduler, false);
}

void Waiters::Wake() {
  for (const Thread* thread : threads_) ready.push(thread->priority);
  threads_.clear();
}

int64_t Barrier::Arrive(int expected) {
  if (++arrived_ < expected) return phase_;
  arrived_ = 0;
  waiters_.Wake();
  return phase_++;
}

void Barrier::Await(int64_t phase) {
  if (phase == phase_) return waiters_.Wait();
  // The last to arrive gives way too, or it would always be the first to go on.
  ready.push(current->priority);
  Switch(current, &scheduler, false);
}

void Run(const Grid& grid, const std::function<void()>& kernel) {
  ++launches;
  last_grid = grid;
  current_kernel = &kernel;
  gridDim = grid.blocks;
  blockDim = grid.threads;
  if (!grid.overlaps) EndPreviousKernel();
  const unsigned together = grid.cooperative ? grid.blocks : grid.cluster_blocks;
  while (pool.size() < together * grid.threads) {
    Thread& thread = pool.emplace_back();
    thread.stack_bytes = kStackBytes;
    thread.stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (thread.stack == MAP_FAILED) Fail("no memory for a stack");
  }
  std::mt19937 random(settings.order);
  const unsigned clusters = grid.blocks / together, edge = settings.edge_clusters;
  const unsigned count = edge ? std::min(clusters, 2 * edge) : clusters;
  for (unsigned i : InOrder(count, random)) {
    RunCluster(grid, together, i < edge ? i : i + clusters - count, random);
  }
}

}  // namespace emulator
