// Shares a call among threads.
#include <atomic>

#include "kernels/cpu/job.h"
#include "kernels/cpu/launch.h"

namespace mhc::cpu {
namespace {

// Handing work to another thread pays from about this many vector operations.
constexpr int64_t kTaskWork = 24576;
// With few tokens the time goes into reading `fn`, which in a model is in no cache. Another thread
// pays from this much of it.
constexpr int64_t kTaskWeightBytes = 64 << 10;
// Each thread gets several tasks, so that a pool can even out threads that start late.
constexpr int kTasksPerThread = 4;

// Cuts [0, count) into runs and calls body(begin, end) for each, on the pool if there are several.
// Returns false if any call did.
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
// further away `fn` lies, the longer the tile. Slices of two groups want at least two of them.
int LongestTile(const Job& job) {
  if (job.weight_bytes() > kSharedCacheBytes) return kTile;
  if (job.weight_bytes() > kCacheBytes / 2 || job.slice_tokens() > kGroup) return kTile / 2;
  return Clamp(kCacheBytes / 4 / job.token_bytes() / kGroup * kGroup, kGroup, kTile);
}

// Runs many tokens. Each thread takes whole tiles, and every thread equally many.
bool RunByTiles(const Job& job, const Pool& pool) {
  const int64_t threads = Clamp(job.work() / kTaskWork, 1, pool.threads);
  const int64_t share = CeilDiv(job.tokens(), threads);
  const int longest = LongestTile(job), even = CeilDiv(share, CeilDiv(share, longest));
  const int length = share > longest ? RoundUp(even, job.slice_tokens()) : even;
  const int64_t runs = threads == 1 ? 1 : threads * kTasksPerThread;
  return ForRuns(pool, CeilDiv(job.tokens(), length), runs, [&](int64_t begin, int64_t end) {
    const Floats scratch(job.ScratchLength(length));
    for (int64_t tile = begin; scratch.data() && tile < end; ++tile) {
      job.Run(job.Cut(tile, length), scratch.data());
    }
    return scratch.data() != nullptr;
  });
}

// Whether threads should share out the rows of `fn`, for which each must apply POST to all tokens.
bool RowsPay(const Job& job, const Pool& pool) {
  return pool.threads > 1 && job.bands() > 1 && job.weight_bytes() >= 2 * kTaskWeightBytes &&
         job.tokens() <= Clamp(kGroup * pool.threads, 1, kTile) &&
         job.tokens() * job.token_bytes() < job.weight_bytes();
}

// Runs a few tokens with a large `fn`. Each thread reads only its own rows of `fn`, in one piece.
bool RunByRows(const Job& job, const Pool& pool) {
  const Tile tile = job.Cut(0, kTile);
  const int64_t threads = Clamp(job.weight_bytes() / kTaskWeightBytes, 1, pool.threads);
  const Floats table(job.TableLength(tile.count));
  if (!table.data()) return false;
  std::memset(table.data(), 0, job.TableLength(tile.count) * sizeof(float));
  // A pool can have fewer threads than it says, and then runs these tasks one after another.
  std::atomic<bool> first_finished{false};
  const bool reduced = ForRuns(pool, job.bands(), threads, [&](int begin, int end) {
    const Floats scratch(job.ScratchLength(tile.count, begin == 0));
    if (!scratch.data()) return false;
    job.ReduceBands(tile, begin, end, first_finished, table.data(), scratch.data());
    if (begin == 0) first_finished = true;
    return true;
  });
  if (reduced) job.Finish(tile, table.data());
  return reduced;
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
  const bool done = RowsPay(job, pool) ? RunByRows(job, pool) : RunByTiles(job, pool);
  return done ? nullptr : "Out of memory.";
}

}  // namespace mhc::cpu
