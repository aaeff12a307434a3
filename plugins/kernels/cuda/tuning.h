// What `mhc-export kernels --tune` builds into a library: more schedules, and when to use which.
#pragma once

#include "kernels/call.h"

namespace mhc::cuda {

constexpr const char* kCannotRun =
    "this schedule does not run this op and size on this GPU: choose another";
constexpr const char* kNeedsAlignment =
    "this schedule needs tensors aligned to 16 bytes: choose `scalar`";

// A schedule that is never a default. The functions mean what those of `Kernel` do.
struct Candidate {
  const char* name;
  // It reads the weights before the previous kernel has ended. A rule takes it only for a call
  // with `constant_weights`; a caller who forces it makes that promise by doing so.
  bool reads_early;
  bool (*supports)(const Variant& variant);
  size_t (*workspace_bytes)(const Variant& variant, int64_t tokens);
  const char* (*launch)(const Call& call, void* workspace, void* stream);
};

// The schedule of one op, for up to so many tokens. The first rule that fits a call holds.
struct Rule {
  Variant variant;
  int64_t most_tokens;
  int schedule;  // candidates are numbered after the standard schedules
};

// One size's tuning.
struct Tuning {
  const Candidate* const* candidates;
  int candidate_count;
  // Whether callers see the candidates and may force them. Engines store a schedule's number, and
  // a candidate's holds in one library only, so TensorRT never sees them.
  bool listed;
  const Rule* rules;
  int rule_count;
  // The rules hold only on the kind of GPU where they were checked and timed.
  int architecture;
  int processors;
};

inline constexpr Tuning kUntuned{};

// Whether two ops are the same.
constexpr bool SameOp(const Variant& a, const Variant& b) {
  return a.has_post == b.has_post && a.stage == b.stage && a.gate == b.gate &&
         a.has_comb == b.has_comb && a.equal == b.equal && a.norm == b.norm && a.start == b.start &&
         a.rows_first == b.rows_first && a.skipped_steps == b.skipped_steps &&
         a.program == b.program;
}

}  // namespace mhc::cuda
