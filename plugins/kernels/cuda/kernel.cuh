// The `Kernel` for one size: it checks a call, and hands it to a schedule for its kind of gates.
#pragma once

#include "kernels/cuda/standard.cuh"

namespace mhc::cuda {

// `Programs` lists the library's generated gates, and kTuning is what `--tune` found.
template <int M, int H, DType kDType, class Programs, const Tuning& kTuning = kUntuned>
class KernelFor {
 public:
  static constexpr Kernel Get() {
    return {{M, H, kDType}, kListed, ScheduleName, Supports, WorkspaceBytes, Launch, Problem};
  }

 private:
  using Named = Dims<M, H, kDType>;
  // Grids and tokens are counted in 32 bits.
  static constexpr int64_t kMaxTokens = (int64_t{1} << 30) / Named::kSlices;
  static constexpr int kListed = kScheduleCount + (kTuning.listed ? kTuning.candidate_count : 0);

  // Returns the candidate of this number, or null for a standard schedule.
  static const Candidate* CandidateAt(int schedule) {
    return schedule < kScheduleCount ? nullptr : kTuning.candidates[schedule - kScheduleCount];
  }

  // Calls `use` with the standard schedules for the op's gates. False if there are none.
  template <class Use>
  static bool WithStandard(const Variant& variant, const Use& use) {
    if (!variant.program) return use(Standard<Named>{}), true;
    return gates::With<M>(Programs{}, variant.program, [&](auto program) {
      use(Standard<Dims<M, H, kDType, decltype(program)>>{});
    });
  }

  static const char* Problem() { return Standard<Named>::Problem(); }

  static const char* ScheduleName(int schedule) {
    if (schedule < 0 || schedule >= kListed) return "auto";
    return schedule < kScheduleCount ? kScheduleNames[schedule] : CandidateAt(schedule)->name;
  }

  static bool Supports(const Variant& variant, int schedule) {
    if (schedule < kAutoSchedule || schedule >= kListed) return false;
    // The first question about a device allocates. Ask them all now, so that no launch has to.
    if (schedule == kAutoSchedule && IsTunedDevice()) {
      for (int i = 0; i < kTuning.candidate_count; ++i) kTuning.candidates[i]->supports(variant);
    }
    return Runs(variant, schedule);
  }

  static bool Runs(const Variant& variant, int schedule) {
    if (const Candidate* candidate = CandidateAt(schedule)) return candidate->supports(variant);
    bool runs = false;
    WithStandard(variant, [&](auto standard) { runs = standard.Supports(variant, schedule); });
    return runs;
  }

  static size_t WorkspaceBytes(const Variant& variant, int64_t tokens) {
    tokens = Min(Max<int64_t>(tokens, 0), kMaxTokens);
    size_t bytes = 0;
    WithStandard(variant, [&](auto standard) { bytes = standard.WorkspaceBytes(variant, tokens); });
    for (int i = 0; i < kTuning.candidate_count; ++i) {
      bytes = Max(bytes, kTuning.candidates[i]->workspace_bytes(variant, tokens));
    }
    return bytes;
  }

  static const char* Launch(const Call& call, int forced, void* workspace, void* stream) {
    if (call.tokens < 0 || call.tokens > kMaxTokens) {
      return "a launch takes 0 to 2^30 / ceil(H / 128) tokens: split the batch";
    }
    if (forced < kAutoSchedule || forced >= kListed) return "there is no such schedule";
    if (call.tokens == 0) return nullptr;
    const int schedule = forced == kAutoSchedule ? Tuned(call) : forced;
    if (const Candidate* candidate = CandidateAt(schedule)) {
      return candidate->launch(call, workspace, stream);
    }
    const char* error = "this op was generated for another M";
    WithStandard(call.variant, [&](auto standard) {
      error = standard.Launch(call, schedule, workspace, stream);
    });
    return error;
  }

  // The schedule of the first rule that fits, or kAutoSchedule for the standard choice.
  static int Tuned(const Call& call) {
    if (!IsAligned(call) || !IsTunedDevice()) return kAutoSchedule;
    for (int i = 0; i < kTuning.rule_count; ++i) {
      const Rule& rule = kTuning.rules[i];
      if (!SameOp(rule.variant, call.variant) || call.tokens > rule.most_tokens) continue;
      const Candidate* candidate = CandidateAt(rule.schedule);
      if (candidate && candidate->reads_early && !call.constant_weights) continue;
      if (Runs(call.variant, rule.schedule)) return rule.schedule;
    }
    return kAutoSchedule;
  }

  static bool IsTunedDevice() {
    bool tuned = false;
    return kTuning.rule_count > 0 && !Remembered<bool, ProbeTuned>(&tuned) && tuned;
  }

  static const char* ProbeTuned(int ordinal, bool* tuned) {
    int major = 0, minor = 0, processors = 0;
    cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal);
    if (!error) error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, ordinal);
    if (!error)
      error = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, ordinal);
    *tuned = 10 * major + minor == kTuning.architecture && processors == kTuning.processors;
    return Message(error);
  }
};

}  // namespace mhc::cuda
