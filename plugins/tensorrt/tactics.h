// Numbers our schedules as TensorRT's tactics. Engines store these numbers.
//
// TensorRT times tactics at a profile's optimal shape, and keeps the winner for the whole profile.
// The best schedule for one token is a poor one for thousands, so a tactic also records how many
// tokens it was timed at. Far from there, the kernels' own choice takes over.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch.h"

namespace mhc::trt {

// Lets the kernels choose. TensorRT's default of 0 means that too, but a plugin may not offer 0.
constexpr int32_t kAutoTactic = 1;
constexpr int32_t kTacticsPerOctave = 256;

constexpr int32_t Octave(int64_t tokens) { return tokens > 1 ? 1 + Octave(tokens / 2) : 0; }

constexpr int32_t TacticFor(int schedule, int64_t timed_tokens) {
  return Octave(timed_tokens) * kTacticsPerOctave + kAutoTactic + 1 + schedule;
}

constexpr int ScheduleOf(int32_t tactic) {
  return tactic ? tactic % kTacticsPerOctave - kAutoTactic - 1 : cuda::kAutoSchedule;
}

constexpr int ScheduleAt(int32_t tactic, int64_t tokens) {
  const int32_t distance = Octave(tokens) - tactic / kTacticsPerOctave;
  return distance >= -1 && distance <= 1 ? ScheduleOf(tactic) : cuda::kAutoSchedule;
}

static_assert(ScheduleOf(kAutoTactic) == cuda::kAutoSchedule);

}  // namespace mhc::trt
