// Runs a CUDA grid on the CPU, one thread at a time. This is test equipment, not a backend.
//
// A cluster's threads are fibers with fixed priorities, and the first that can run always does. So
// some threads get as far ahead of the others as the kernel's barriers allow, and a missing barrier
// shows in one order or another. A deadlock, or a misuse of the hardware, ends the process.
// The blocks of a cooperative launch run together in the same way.
//
// Whatever is asynchronous happens at the worst time that the hardware allows: the previous kernel
// ends, and half of a published quad arrives, only when no thread can run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <vector>

namespace emulator {

// The emulated device. Read at each call, so a test may change them between launches.
struct Settings {
  int architecture = 90;  // 80: no clusters. 0: no driver.
  int processors = 32;
  int shared_bytes = 227 * 1024;  // the most that a block may have
  int largest_cluster = 16;
  // 0: the lowest thread goes first. 1: the highest. Any other is the seed of a random order.
  int order = 0;
  // If not 0, only so many clusters at each end of a grid are run.
  int edge_clusters = 0;
  // Which fault is switched on, in a build that mutants.py has changed.
  int fault = 0;
};
extern Settings settings;

// Reports what the current thread did wrong, and ends the process.
[[noreturn]] void Fail(const char* message);

struct Thread;

// Threads that wait for an event.
class Waiters {
 public:
  void Wait();
  void Wake();

 private:
  std::vector<Thread*> threads_;
};

// Holds threads until a number of them have arrived, phase after phase.
class Barrier {
 public:
  // Returns the phase that the caller arrived in.
  int64_t Arrive(int expected);
  void Await(int64_t phase);
  void Sync(int expected) { Await(Arrive(expected)); }
  int64_t phase() const { return phase_; }

 private:
  int arrived_ = 0;
  int64_t phase_ = 0;
  Waiters waiters_;
};

// What a warp's lanes share.
struct Warp {
  Barrier barrier;
  // What each lane brings to a collective instruction. Instructions take turns in the two.
  uint32_t operands[2][32][6];
  // The result of the last MMA, and the phase of the barrier that it belongs to.
  double products[16][8];
  int64_t products_phase = -1;
  int fences = 0;
};

// An asynchronous copy that is under way.
struct Copy {
  void* to;
  const void* from;  // null: zeros
  size_t bytes;

  void Finish() const;
};

// The state of an mbarrier.
struct Signal {
  int arrivals, missing;
  int64_t phase = 0, bytes = 0;
  std::vector<Copy> copies = {};  // that the current phase waits for
  Waiters waiters = {};
};

// What a block's threads share.
struct Block {
  std::vector<unsigned char> shared;
  std::vector<Warp> warps;
  Barrier all, some;
  Waiters mail;
  int running;
  std::map<const void*, Signal> signals;
  // Shared memory as the copy engine sees it: as it was at the last fence of a whole warp.
  std::vector<unsigned char> fenced;
};

// What the hardware keeps for a thread.
struct Context {
  Block* block;
  Warp* warp;
  std::vector<Copy> copies;
  int64_t cluster_phase;
  bool awaited_previous_kernel;
  // Bulk stores under way: the committed groups, and last the open one.
  std::vector<std::vector<Copy>> stores{1};
  bool stores_unawaited = false;
};

// The blocks that run together: a cluster, or a cooperative grid.
struct Cluster {
  std::vector<Block> blocks;
  Barrier barrier;
  // Published words that have not arrived yet, and the threads that wait for any to.
  std::map<uint32_t*, uint32_t> late_words;
  Waiters peekers;

  void DeliverLateWords();
};

// Those of the thread that is running.
Context& context();
Cluster& cluster();

// The shape and attributes of a launch.
struct Grid {
  unsigned blocks, threads, cluster_blocks;
  size_t shared_bytes;
  bool overlaps;  // it may start before the previous kernel has ended
  bool cooperative;
};

// What the previous kernel writes as it ends, if a test wants reads before then to show.
extern std::function<void()> previous_kernel;
void AwaitPreviousKernel();

// Runs `kernel` in every thread of the grid, and returns when all have ended.
void Run(const Grid& grid, const std::function<void()>& kernel);

// How many grids have been run, and the last of them.
extern int launches;
extern Grid last_grid;

}  // namespace emulator
