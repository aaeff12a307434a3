// Shares a call among threads.
#include <cstdlib>

#include "kernels/cpu/job.h"
#include "kernels/cpu/launch.h"

namespace mhc::cpu {
namespace {

// Handing work to another thread pays from about this many vector operations.
constexpr int64_t kTaskWork = 8192;
// Sharing out `fn` pays for the traffic between cores from this much of it for each token.
constexpr int64_t kWeightBytesPerToken = 640 << 10;

// Calls body(i) for each i below `count`, on the pool if there is enough `work` in all.
template <class Body>
void ForEach(const Pool& pool, int64_t count, int64_t work, Body body) {
  const int64_t tasks = pool.threads > 1 ? Clamp(work / kTaskWork, 1, count) : 1;
  auto task = [&](int64_t index) {
    const int64_t each = count / tasks, longer = count % tasks;
    const int64_t first = index * each + Clamp(index, 0, longer);
    for (int64_t i = first; i < first + each + (index < longer); ++i) body(i);
  };
  if (tasks == 1) return task(0);
  const auto call = [](void* data, size_t index) { (*static_cast<decltype(task)*>(data))(index); };
  pool.run(pool, tasks, call, &task);
}

// Many tokens: each thread takes whole tiles, and every thread equally many.
void RunByTiles(const Job& job, const Pool& pool) {
  const int64_t threads = Clamp(job.work() / kTaskWork, 1, pool.threads);
  const int64_t share = CeilDiv(job.tokens(), threads);
  const int length = CeilDiv(share, CeilDiv(share, kTile));
  const int grouped = share > kTile ? CeilDiv(length, kGroup) * kGroup : length;
  ForEach(pool, CeilDiv(job.tokens(), grouped), job.work(),
          [&](int64_t index) { job.Run(job.Cut(index, grouped)); });
}

// A few tokens and a large `fn`: each thread takes segments of H, and so reads only its share of
// `fn`. It collapses the same columns afterwards, while their R' is in its cache.
const char* RunBySegments(const Job& job, const Pool& pool) {
  const Tile tile = job.Cut(0, kTile);
  const int rows = job.sum_rows(), segments = job.segments();
  auto* sums = static_cast<TileRow*>(std::aligned_alloc(64, segments * rows * sizeof(TileRow)));
  if (!sums) return "Out of memory.";
  ForEach(pool, segments, job.work(), [&](int i) { job.Project(tile, i, sums + i * rows); });
  for (int i = 1; i < segments; ++i) job.Add(sums + i * rows, sums);
  float own[kTile * kMaxStreams];
  job.Gates(tile, sums, own);
  std::free(sums);
  ForEach(pool, segments, job.work(), [&](int i) {
    for (int t = 0; t < tile.count; ++t) job.Collapse(t, job.Columns(i), own + t * job.m());
  });
  for (int t = 0; t < tile.count; ++t) job.Normalise(t);
  return nullptr;
}

}  // namespace

const char* Launch(size_t size_index, const Call& call, int isa, const Pool& pool) {
  if (!IsaRuns(isa)) return "This CPU lacks that instruction set, or MHC_CPU_ISA names none.";
  if (call.tokens == 0) return nullptr;
  const Job job(SelectRoutines(size_index, isa), call);
  if (pool.threads > 1 && call.tokens <= kTile &&
      job.weight_bytes() > call.tokens * kWeightBytesPerToken) {
    return RunBySegments(job, pool);
  }
  RunByTiles(job, pool);
  return nullptr;
}

}  // namespace mhc::cpu
