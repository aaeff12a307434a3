// One task of an attention. This file is compiled once for each instruction set; see cpu/simd.h.
//
// The keys are taken a chunk at a time, and a chunk stays in the second cache while all heads pass
// over it. Each head keeps its largest score so far, and rescales its result when that rises.
#include "kernels/linear/attention.h"

#include "kernels/cpu/functions.h"
#include "kernels/linear/routines.h"

namespace mhc::linear {
namespace {

using namespace cpu;

constexpr int kHeads = kRegisters >= 32 ? 4 : 2;  // that share each load of a key
constexpr int kKeys = 128;                        // in a chunk

struct Chunk {
  int count;
  const int64_t* places;     // along the mask and the bias
  const float* keys[kKeys];  // past `count`, the last one is repeated
};

// The state of one head, between chunks.
struct Head {
  const float *query, *bias;
  float* y;
  float top, total;  // the largest score, and the sum of exp(score - top)
};

using Scores = float[kHeads][kKeys];

// Writes the product of each head's query with each key.
void Score(const Head* heads, const Chunk& chunk, int64_t width, Scores& scores) {
  for (int first = 0; first < chunk.count; first += 4) {
    Vec sums[kHeads][4] = {};
    for (int64_t at = 0; at < width; at += kLanes) {
      Vec queries[kHeads];
      MHC_UNROLL
      for (int h = 0; h < kHeads; ++h) queries[h] = InRegister(Read<Vec>(heads[h].query + at));
      MHC_UNROLL
      for (int k = 0; k < 4; ++k) {
        const Vec key = InRegister(Read<Vec>(chunk.keys[first + k] + at));
        MHC_UNROLL
        for (int h = 0; h < kHeads; ++h) sums[h][k] = Fma(queries[h], key, sums[h][k]);
      }
    }
    MHC_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      Write(scores[h] + first, Sums(sums[h][0], sums[h][1], sums[h][2], sums[h][3]));
    }
  }
}

// Turns one head's products into weights, in place. Returns the factor for its result so far.
float Weigh(Head& head, const Chunk& chunk, const float* mask, float* scores) {
  float top = head.top;
  for (int k = 0; k < chunk.count; ++k) {
    scores[k] = scores[k] + mask[chunk.places[k]] + head.bias[chunk.places[k]];
    top = scores[k] > top ? scores[k] : top;
  }
  for (int k = chunk.count; k % kLanes; ++k) scores[k] = -__builtin_inff();
  Vec total{};
  for (int k = 0; k < chunk.count; k += kLanes) {
    const Vec weights = Exp(Read<Vec>(scores + k) - top);
    Write(scores + k, weights);
    total += weights;
  }
  const float factor = Exp(Splat(head.top - top))[0];
  head.top = top, head.total = head.total * factor + Sum(total);
  return factor;
}

// Rescales kVectors vectors of each head's result, from column `at`, and adds the weighted keys.
template <int kVectors>
void Accumulate(const Head* heads, const Chunk& chunk, const Scores& weights, const float* factors,
                int64_t at) {
  Vec sums[kHeads][kVectors];
  MHC_UNROLL
  for (int h = 0; h < kHeads; ++h) {
    MHC_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[h][v] = Read<Vec>(heads[h].y + at + v * kLanes) * factors[h];
    }
  }
  for (int k = 0; k < chunk.count; ++k) {
    Vec key[kVectors];
    MHC_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      key[v] = InRegister(Read<Vec>(chunk.keys[k] + at + v * kLanes));
    }
    MHC_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      const Vec weight = Splat(weights[h][k]);
      MHC_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[h][v] = Fma(weight, key[v], sums[h][v]);
    }
  }
  MHC_UNROLL
  for (int h = 0; h < kHeads; ++h) {
    MHC_UNROLL
    for (int v = 0; v < kVectors; ++v) Write(heads[h].y + at + v * kLanes, sums[h][v]);
  }
}

// Brings kHeads heads up to date with one more chunk.
void Advance(Head* heads, const Chunk& chunk, const float* mask, int64_t width) {
  Scores scores;
  float factors[kHeads];
  Score(heads, chunk, width, scores);
  for (int h = 0; h < kHeads; ++h) factors[h] = Weigh(heads[h], chunk, mask, scores[h]);
  int64_t at = 0;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
    Accumulate<4>(heads, chunk, scores, factors, at);
  }
  for (; at < width; at += kLanes) Accumulate<1>(heads, chunk, scores, factors, at);
}

}  // namespace

void MHC_FOR_ISA(Attend)(const Attention& a, const AttentionTask& task) {
  const int64_t row = task.sequence * a.tokens + task.token;
  float* const y = a.y + (row * a.heads + task.first_head) * a.width;
  __builtin_memset(y, 0, task.head_count * a.width * sizeof(float));
  // The last head is repeated to fill its group. The copies all write the same result.
  Head heads[kTaskHeads];
  for (int h = 0; h < task.head_count || h % kHeads; ++h) {
    const int64_t own = Least(h, task.head_count - 1), head = task.first_head + own;
    const int64_t query = (task.sequence * a.heads + head) * a.tokens + task.token;
    heads[h] = {a.queries + query * a.width, a.bias + head * a.key_count, y + own * a.width,
                -__FLT_MAX__, 0};
  }
  const float* keys = a.keys + task.sequence * a.key_count * a.width;
  for (int64_t first = 0; first < task.seen_count; first += kKeys) {
    Chunk chunk;
    chunk.count = Least(kKeys, task.seen_count - first), chunk.places = task.seen + first;
    for (int k = 0; k < kKeys; ++k) {
      chunk.keys[k] = keys + chunk.places[Least(k, chunk.count - 1)] * a.width;
    }
    for (int h = 0; h < task.head_count; h += kHeads) {
      Advance(heads + h, chunk, a.mask + row * a.key_count, a.width);
    }
  }
  for (int h = 0; h < task.head_count; ++h) {
    const float inverse = 1 / heads[h].total;
    for (float* at = heads[h].y; at != heads[h].y + a.width; at += kLanes) {
      Write(at, Read<Vec>(at) * inverse);
    }
  }
}

}  // namespace mhc::linear
