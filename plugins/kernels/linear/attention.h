// Attention in which all heads share one key for each position, and that key is also the value.
//
// DeepSeek V4's mask hides most keys of a long prompt from each token. Standard ops multiply by
// all keys and mask afterwards. This kernel reads only the keys that the mask leaves.
#pragma once

#include <cstdint>

#include "kernels/cpu/launch.h"

namespace mhc::linear {

constexpr int kWidthStep = 16;  // a head's width is a multiple of this, so of any vector's
constexpr int kTaskHeads = 64;  // the most heads of a task

// y = softmax(queries · transpose(keys) + mask + bias) · keys
struct Attention {
  int64_t batch, heads, tokens, key_count, width;
  const float* queries;  // [batch, heads, tokens, width]
  const float* keys;     // [batch, key_count, width]
  const float* mask;     // [batch, tokens, key_count]
  const float* bias;     // [heads, key_count]
  float* y;              // [batch, tokens, heads, width]
};

// Returns null, or a static message that says why nothing was computed.
const char* Launch(const Attention& attention, int isa, const cpu::Pool& pool);

// Consecutive heads of one token, and the keys that can get a weight from them.
struct AttentionTask {
  int64_t sequence, token, first_head;
  int head_count;
  const int64_t* seen;
  int64_t seen_count;
};

using AttentionRoutine = void(const Attention& attention, const AttentionTask& task);

// attention.cc, as compiled for each instruction set.
AttentionRoutine Attend_baseline, Attend_avx2, Attend_avx512, Attend_neon;

}  // namespace mhc::linear
