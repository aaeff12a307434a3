// Cuts a call into tasks.
//
// H is cut into panels, and runs of panels form segments. A token's sums are always added in that
// order, panels within segments, so its results do not depend on the threads or on other tokens.
#include <cstdlib>
#include <cstring>

#include "kernels/cpu/launch.h"
#include "kernels/cpu/routines.h"

namespace mhc::cpu {
namespace {
int Knob(const char* n, int d) {
  const char* v = getenv(n);
  return v ? atoi(v) : d;
}

constexpr int kMaxSegments = 16;
// Handing work to another thread pays from about this many vector operations.
constexpr int64_t kTaskWork = 8192;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t Clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

struct Tokens {
  int64_t first;
  int count;
};

class Job {
 public:
  Job(const Routines& routines, const Call& call)
      : routines_(routines),
        call_(call),
        m_(routines.size.m),
        h_(routines.size.h),
        rows_(RowsOf(call.variant, m_)),
        vectors_(CeilDiv(h_, routines.lanes)),
        panels_(CeilDiv(vectors_, kPanelFloats / routines.lanes / m_)),
        segments_(Clamp(panels_, 1, kMaxSegments)) {}

  int segments() const { return segments_; }
  int sum_rows() const { return rows_ + 1; }
  bool projects() const { return rows_ > 0; }
  int64_t work_per_token() const { return int64_t{vectors_} * m_ * (rows_ + m_ + 4); }

  // Tokens [index · length, (index + 1) · length), as far as there are any.
  Tokens Cut(int64_t index, int length) const {
    return {index * length, static_cast<int>(Clamp(call_.tokens - index * length, 0, length))};
  }

  // The whole op, for at most a tile of tokens.
  void Run(Tokens tile) const {
    alignas(64) TileRow sums[kMaxRows + 1], part[kMaxRows + 1];
    if (projects()) {
      Project(tile, 0, sums);
      for (int segment = 1; segment < segments_; ++segment) {
        Project(tile, segment, part);
        Add(part, 0, kTile, sums);
      }
    }
    Finish(tile, sums);
  }

  // POST and the projection's sums, over one segment.
  void Project(Tokens tile, int segment, TileRow* sums) const {
    alignas(64) float packed[kGroup * kPanelFloats];
    std::memset(sums, 0, sum_rows() * sizeof(TileRow));
    const int end = (segment + 1) * panels_ / segments_;
    for (int index = segment * panels_ / segments_; index < end; ++index) {
      const Panel panel = PanelAt(index);
      for (int group = 0; group < tile.count; group += kGroup) {
        const int count = Clamp(tile.count - group, 1, kGroup);
        for (int t = 0; t < count; ++t) {
          sums[rows_][group + t] += routines_.pack(call_, h_, tile.first + group + t, panel,
                                                   packed + t * routines_.lanes);
        }
        routines_.project(packed, count, call_.fn, rows_, m_, h_, panel, sums[0] + group);
      }
    }
  }

  // sums[row][t] += part[row][first + t]
  void Add(const TileRow* __restrict part, int first, int count, TileRow* __restrict sums) const {
    for (int row = 0; row < sum_rows(); ++row) {
      for (int t = 0; t < count; ++t) sums[row][t] += part[row][first + t];
    }
  }

  // Everything after the projection.
  void Finish(Tokens tokens, const TileRow* sums) const {
    float own[kTile * kMaxStreams], mean[kMaxStreams];
    for (int i = 0; i < m_; ++i) mean[i] = 1.0f / m_;
    if (projects()) routines_.gates(call_, h_, tokens.first, tokens.count, sums, own);
    const Gate gate = call_.variant.gate;
    for (int t = 0; t < tokens.count; ++t) {
      const int64_t token = tokens.first + t;
      if (call_.variant.stage == Stage::kNone) {
        routines_.mix(call_, h_, token, {0, h_});
      } else {
        routines_.collapse(call_, h_, token,
                           gate == Gate::kOwn       ? own + t * m_
                           : gate == Gate::kDelayed ? call_.pre + token * m_
                                                    : mean);
      }
    }
  }

 private:
  // Panels are even, so that the last vector, which may overlap the one before, never stands alone.
  Panel PanelAt(int64_t index) const {
    const auto edge = [&](int64_t at) {
      return static_cast<int>(Clamp(at * vectors_ / panels_ * routines_.lanes, 0, h_));
    };
    return {edge(index), edge(index + 1)};
  }

  const Routines& routines_;
  const Call& call_;
  const int m_, h_, rows_, vectors_, panels_, segments_;
};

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
  pool.run(
      pool, tasks, [](void* data, size_t index) { (*static_cast<decltype(task)*>(data))(index); },
      &task);
}

// Many tokens: each thread takes whole tiles.
void RunByTiles(const Job& job, int64_t tokens, const Pool& pool) {
  const int share = job.projects() ? kGroup * CeilDiv(tokens, kGroup * pool.threads) : 1;
  const int length = Clamp(share, 1, Knob("TILE", kTile));
  ForEach(pool, CeilDiv(tokens, length), tokens * job.work_per_token(),
          [&](int64_t tile) { job.Run(job.Cut(tile, length)); });
}

// Few tokens: each thread takes segments, and so reads only its share of `fn`.
const char* RunBySegments(const Job& job, int64_t tokens, int64_t collapse_work, const Pool& pool) {
  const int64_t count = CeilDiv(tokens, kTile) * job.segments();
  auto* parts =
      static_cast<TileRow*>(std::aligned_alloc(64, count * job.sum_rows() * sizeof(TileRow)));
  if (!parts) return "Out of memory.";
  ForEach(pool, count, tokens * job.work_per_token(), [&](int64_t i) {
    job.Project(job.Cut(i / job.segments(), kTile), i % job.segments(), parts + i * job.sum_rows());
  });
  const int length = tokens >= kGroup * pool.threads ? kGroup : 1;
  ForEach(pool, CeilDiv(tokens, length), tokens * collapse_work, [&](int64_t i) {
    const Tokens some = job.Cut(i, length);
    alignas(64) TileRow sums[kMaxRows + 1];
    std::memset(sums, 0, job.sum_rows() * sizeof(TileRow));
    const TileRow* part = parts + some.first / kTile * job.segments() * job.sum_rows();
    for (int segment = 0; segment < job.segments(); ++segment, part += job.sum_rows()) {
      job.Add(part, some.first % kTile, some.count, sums);
    }
    job.Finish(some, sums);
  });
  std::free(parts);
  return nullptr;
}

}  // namespace

const char* Launch(size_t size_index, const Call& call, int isa, const Pool& pool) {
  if (!IsaRuns(isa)) return "This CPU lacks that instruction set, or MHC_CPU_ISA names none.";
  if (call.tokens == 0) return nullptr;
  const Routines& routines = SelectRoutines(size_index, isa);
  const Job job(routines, call);
  if (job.projects() && pool.threads > 1 && job.segments() > 1 &&
      call.tokens < Knob("SPLIT", 4) * pool.threads) {
    return RunBySegments(job, call.tokens, 4 * routines.size.m * routines.size.h / routines.lanes,
                         pool);
  }
  RunByTiles(job, call.tokens, pool);
  return nullptr;
}

}  // namespace mhc::cpu
