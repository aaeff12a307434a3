// Shares a call among threads.
#include <atomic>

#include "kernels/cpu/job.h"
#include "kernels/cpu/launch.h"

namespace mhc::cpu {
namespace {

// Handing work to another thread pays from about this many vector operations.
constexpr int64_t kTaskWork = 24576;
// Sharing out `fn` pays for the traffic between cores from this much of it for each token.
constexpr int64_t kWeightBytesPerToken = 128 << 10;
// A core's own cache on recent CPUs, and what it can count on of the one that it shares.
constexpr int64_t kCacheBytes = 1 << 20, kSharedCacheBytes = 8 << 20;
// Tasks for each thread, so that a pool can even out threads that start late.
constexpr int kTasksPerThread = 4;

// Cuts [0, count) into runs and calls body(begin, end) for each, on the pool if there are several.
// False if any call returned false.
template <class Body>
bool ForRuns(const Pool& pool, int64_t count, int64_t runs, Body body) {
  runs = Clamp(runs, 1, count);
  if (runs == 1) return body(0, count);
  std::atomic<bool> done{true};
  auto task = [&](int64_t index) {
    if (!body(index * count / runs, (index + 1) * count / runs)) done = false;
  };
  const auto call = [](void* data, size_t index) { (*static_cast<decltype(task)*>(data))(index); };
  pool.run(pool, runs, call, &task);
  return done;
}

// A long tile saves trips of `fn`, and a short one is still in the cache for its collapse. So the
// further away `fn` lies, the longer the tile.
int LongestTile(const Job& job) {
  if (job.weight_bytes() > kSharedCacheBytes) return kTile;
  if (job.weight_bytes() > kCacheBytes / 2) return kTile / 2;
  return Clamp(kCacheBytes / 4 / job.token_bytes() / kGroup * kGroup, kGroup, kTile);
}

// Many tokens: each thread takes whole tiles, and every thread equally many.
bool RunByTiles(const Job& job, const Pool& pool) {
  const int64_t threads = Clamp(job.work() / kTaskWork, 1, pool.threads);
  const int64_t share = CeilDiv(job.tokens(), threads);
  const int longest = LongestTile(job), even = CeilDiv(share, CeilDiv(share, longest));
  const int length = share > longest ? RoundUp(even, kGroup) : even;
  const int64_t runs = threads == 1 ? 1 : threads * kTasksPerThread;
  return ForRuns(pool, CeilDiv(job.tokens(), length), runs, [&](int64_t begin, int64_t end) {
    const Floats scratch(job.RunLength(length));
    for (int64_t tile = begin; scratch.data() && tile < end; ++tile) {
      job.Run(job.Cut(tile, length), scratch.data());
    }
    return scratch.data() != nullptr;
  });
}

// A few tokens and a large `fn`: each thread takes some panels of H, and so reads only its share
// of `fn`. It collapses the same columns afterwards, while their R' is in its cache.
bool RunByPanels(const Job& job, const Pool& pool) {
  const Tile tile = job.Cut(0, kTile);
  const int64_t threads = Clamp(job.weight_bytes() / kTaskWeightBytes, 1, pool.threads);
  const Floats tables(job.TablesLength(tile.count));
  if (!tables.data()) return false;

  // Phase 1, on all threads: POST and each panel's sums. Returning from it is the wait for them.
  const bool reduced = ForRuns(pool, job.panels(), threads, [&](int begin, int end) {
    const Floats scratch(job.ReduceLength(tile.count));
    if (scratch.data()) job.Reduce(tile, begin, end, tables.data(), scratch.data());
    return scratch.data() != nullptr;
  });
  if (!reduced) return false;

  // Phase 2, on this thread: the gates.
  float own[kTile * kMaxStreams];
  job.Gates(tile, tables.data(), own);

  // Phase 3, on all threads: the collapse. The norm needs all of it, and so comes after the wait.
  ForRuns(pool, job.panels(), threads, [&](int begin, int end) {
    for (int t = 0; t < tile.count; ++t)
      job.Collapse(t, job.Columns(begin, end), own + t * job.m());
    return true;
  });
  for (int t = 0; t < tile.count; ++t) job.Normalise(t);
  return true;
}

}  // namespace

const char* Launch(size_t size_index, const Call& call, int isa, const Pool& pool) {
  if (!IsaRuns(isa)) return "This CPU lacks that instruction set, or MHC_CPU_ISA names none.";
  const Routines& routines = SelectRoutines(size_index, isa);
  Reduction reduction;
  if (!routines.plan(call.variant, routines.size.h, &reduction)) {
    return "This op was generated for another number of streams.";
  }
  if (call.tokens == 0) return nullptr;
  const Job job(routines, call, reduction);
  const bool few = pool.threads > 1 && call.tokens <= kTile &&
                   call.tokens < 2 * kGroup * pool.threads &&
                   job.weight_bytes() >= 2 * kTaskWeightBytes &&
                   job.weight_bytes() > call.tokens * kWeightBytesPerToken;
  return (few ? RunByPanels(job, pool) : RunByTiles(job, pool)) ? nullptr : "Out of memory.";
}

}  // namespace mhc::cpu
