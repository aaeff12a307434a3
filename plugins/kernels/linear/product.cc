// One task of a product. This file is compiled once for each instruction set; see cpu/simd.h.
//
// A few rows are bound by memory, so each weight is decoded in a register and used at once. For
// more rows, a band of weights is widened into the first cache, and all the rows pass over it.
// Vectors run along the depth in both cases, so nothing is transposed.
#include "kernels/linear/codes.h"
#include "kernels/linear/task.h"

namespace mhc::linear {
namespace {

constexpr int kFewRows = 4;
constexpr int kGroup = kRegisters >= 32 ? 6 : 3;  // rows that share each load of a widened band
constexpr int kLine = 64;                         // bytes

// Points to the weights of consecutive outputs. Past the task's last output, that one is repeated.
template <class Code, class Scale, int kOutputs>
struct Band {
  const uint8_t* codes[kOutputs];
  const uint8_t* scales[kOutputs];

  MHC_INLINE Band(const Matrices& m, const Task& task, int first) {
    const int64_t scale_bytes = m.depth / m.block_columns * Scale::kBytes;
    MHC_UNROLL
    for (int o = 0; o < kOutputs; ++o) {
      const int64_t row =
          task.matrix * m.outputs + task.first_output + Least(first + o, task.output_count - 1);
      codes[o] = static_cast<const uint8_t*>(m.codes) + row * (m.depth * Code::kBits / 8);
      scales[o] = static_cast<const uint8_t*>(m.scales) + row / m.block_rows * scale_bytes;
    }
  }
};

// Copies columns [begin, end) of some rows of x to `to`, as [vector, row], and pads a last unit.
template <class Code>
void PackRows(const Product& product, const int64_t* rows, int count, int64_t begin, int64_t end,
              Vec* to) {
  for (int r = 0; r < count; ++r) {
    const float* x = product.x + rows[r] * product.matrices.depth;
    Vec* place = to + r;
    for (int64_t k = begin; k < end; k += kUnit, place += kVectors * count) {
      Vec unit[kVectors];
      if (k + kUnit <= end) {
        Code::Arrange(x + k, unit);
      } else {
        float padded[kUnit] = {};
        __builtin_memcpy(padded, x + k, (end - k) * sizeof(float));
        Code::Arrange(padded, unit);
      }
      MHC_UNROLL
      for (int v = 0; v < kVectors; ++v) place[v * count] = unit[v];
    }
  }
}

// Computes a task of up to kRows rows, with no widened copy. Blocks of scales must be whole units.
template <class Code, class Scale, int kRows>
void Stream(const Product& product, const Task& task, Scratch* scratch) {
  if constexpr (kRows > 1) {
    if (task.row_count < kRows) return Stream<Code, Scale, kRows - 1>(product, task, scratch);
  }
  constexpr int kOutputs = kRows == 1 || kRegisters >= 32 ? 4 : 2;
  constexpr int kUnitBytes = kUnit * Code::kBits / 8;
  // A block's scale goes on each row's sum, or on the weights where that is less work.
  constexpr bool kScaledWeights = kLanes == 16 && Code::kBits == 4 && kRows > 1;
  const Matrices& m = product.matrices;
  const int64_t row_bytes = m.depth * Code::kBits / 8, blocks = m.depth / m.block_columns;
  const int64_t block_bytes = m.block_columns * Code::kBits / 8;
  PackRows<Code>(product, task.rows, kRows, 0, m.depth, reinterpret_cast<Vec*>(scratch->x));
  for (int first = 0; first < task.output_count; first += kOutputs) {
    const Band<Code, Scale, kOutputs> band(m, task, first);
    const uint8_t* next = band.codes[0] + kOutputs * row_bytes;
    const Vec* x = reinterpret_cast<const Vec*>(scratch->x);
    Vec totals[kRows][4] = {};
    for (int64_t block = 0, at = 0; block < blocks; ++block) {
      Vec in_block[kRows][4] = {};
      auto& sums = kScaledWeights ? totals : in_block;
      const int64_t end = at + block_bytes;
      do {
        MHC_UNROLL
        for (int line = 0; line < kOutputs * kUnitBytes; line += kLine) {
          __builtin_prefetch(next + kOutputs * at + line);
        }
        MHC_UNROLL
        for (int o = 0; o < kOutputs; ++o) {
          Vec unit[kVectors];
          if constexpr (kScaledWeights) {
            DecodeScaled<Code>(band.codes[o] + at, Scale::At(band.scales[o], block), unit);
          } else {
            Code::Decode(band.codes[o] + at, unit);
          }
          MHC_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            MHC_UNROLL
            for (int r = 0; r < kRows; ++r) sums[r][o] = Fma(unit[v], x[v * kRows + r], sums[r][o]);
          }
        }
        at += kUnitBytes, x += kVectors * kRows;
      } while (at < end);
      if constexpr (kScaledWeights) continue;
      MHC_UNROLL
      for (int o = 0; o < kOutputs; ++o) {
        const Vec scale = Splat(Scale::At(band.scales[o], block));
        MHC_UNROLL
        for (int r = 0; r < kRows; ++r) totals[r][o] = Fma(sums[r][o], scale, totals[r][o]);
      }
    }
    MHC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Four four = Sums(totals[r][0], totals[r][1], totals[r][2], totals[r][3]);
      float* y = product.y + task.rows[r] * m.outputs + task.first_output + first;
      for (int o = 0; o < Least(kOutputs, task.output_count - first); ++o) {
        y[o] = four[o] * (kScaledWeights ? 1 : Code::kFactor);
      }
    }
  }
}

// Widens the unit at column k of one output, where it crosses the edge of a block or of the matrix.
template <class Code, class Scale>
void WidenRagged(const Matrices& m, const uint8_t* codes, const uint8_t* scales, int64_t k,
                 Vec* to) {
  const int count = Least(kUnit, m.depth - k);
  uint8_t padded[kUnit * Code::kBits / 8] = {};
  __builtin_memcpy(padded, codes + k * Code::kBits / 8, count * Code::kBits / 8);
  float factors[kUnit] = {};
  for (int i = 0; i < count; ++i) factors[i] = Scale::At(scales, (k + i) / m.block_columns);
  Vec unit[kVectors], arranged[kVectors];
  Code::Decode(padded, unit);
  Code::Arrange(factors, arranged);
  for (int v = 0; v < kVectors; ++v) to[v * kBand] = unit[v] * Code::kFactor * arranged[v];
}

// Writes columns [begin, end) of a band to `to`, as [vector, output].
template <class Code, class Scale>
void WidenBand(const Matrices& m, const Band<Code, Scale, kBand>& band, int64_t begin, int64_t end,
               Vec* to) {
  const int64_t ahead = kBand * m.depth * Code::kBits / 8, columns = m.block_columns;
  int64_t block = begin / columns, edge = (block + 1) * columns;
  for (int64_t k = begin; k < end; k += kUnit, to += kVectors * kBand) {
    while (edge <= k) ++block, edge += columns;
    if (k + kUnit > edge) {
      for (int o = 0; o < kBand; ++o) {
        WidenRagged<Code, Scale>(m, band.codes[o], band.scales[o], k, to + o);
      }
      continue;
    }
    MHC_UNROLL
    for (int o = 0; o < kBand; ++o) {
      const uint8_t* from = band.codes[o] + (k >> 3) * Code::kBits;
      FetchToL2(from + ahead);
      Vec unit[kVectors];
      DecodeScaled<Code>(from, Scale::At(band.scales[o], block), unit);
      MHC_UNROLL
      for (int v = 0; v < kVectors; ++v) to[v * kBand + o] = unit[v];
    }
  }
}

// Adds the products of `count` packed rows, kRows at most, and a widened band to `sums`.
template <int kRows>
void Multiply(int count, const Vec* x, const Vec* band, int vectors, Four* sums) {
  if constexpr (kRows > 1) {
    if (count < kRows) return Multiply<kRows - 1>(count, x, band, vectors, sums);
  }
  Vec totals[kRows][kBand] = {};
  _Pragma("GCC unroll 2") for (int v = 0; v < vectors; ++v, x += kRows, band += kBand) {
    Vec rows[kRows];
    MHC_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = InRegister(x[r]);
    MHC_UNROLL
    for (int o = 0; o < kBand; ++o) {
      const Vec weights = InRegister(band[o]);
      MHC_UNROLL
      for (int r = 0; r < kRows; ++r) totals[r][o] = Fma(weights, rows[r], totals[r][o]);
    }
  }
  MHC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    sums[r] += Sums(totals[r][0], totals[r][1], totals[r][2], totals[r][3]);
  }
}

// Computes a task with any rows and blocks. The depth is taken in spans that fill `scratch->x`.
template <class Code, class Scale>
void ByBands(const Product& product, const Task& task, Scratch* scratch) {
  const Matrices& m = product.matrices;
  const int rows = task.row_count, bands = (task.output_count + kBand - 1) / kBand;
  const int64_t span = kTaskRows / rows * kChunk;
  Vec* const widened = reinterpret_cast<Vec*>(scratch->band);
  Four* const sums = reinterpret_cast<Four*>(scratch->sums);
  __builtin_memset(sums, 0, bands * rows * sizeof(Four));
  for (int64_t begin = 0; begin < m.depth; begin += span) {
    const int64_t end = Least(begin + span, m.depth);
    const auto packed = [&](int64_t k, int row) MHC_LAMBDA {
      return reinterpret_cast<Vec*>(scratch->x + (k - begin) * rows + row * kChunk);
    };
    for (int64_t k = begin; k < end; k += kChunk) {
      for (int r = 0; r < rows; r += kGroup) {
        PackRows<Code>(product, task.rows + r, Least(kGroup, rows - r), k, Least(k + kChunk, end),
                       packed(k, r));
      }
    }
    for (int b = 0; b < bands; ++b) {
      const Band<Code, Scale, kBand> band(m, task, b * kBand);
      for (int64_t k = begin; k < end; k += kChunk) {
        const int64_t stop = Least(k + kChunk, end);
        WidenBand(m, band, k, stop, widened);
        const int vectors = (stop - k + kUnit - 1) / kUnit * kVectors;
        for (int r = 0; r < rows; r += kGroup) {
          Multiply<kGroup>(rows - r, packed(k, r), widened, vectors, sums + b * rows + r);
        }
      }
    }
  }
  for (int r = 0; r < rows; ++r) {
    float* y = product.y + task.rows[r] * m.outputs + task.first_output;
    int o = 0;
    for (; o + kBand <= task.output_count; o += kBand) Write(y + o, sums[o / kBand * rows + r]);
    for (; o < task.output_count; ++o) y[o] = sums[o / kBand * rows + r][o % kBand];
  }
}

template <class Code, class Scale>
void Run(const Product& product, const Task& task, Scratch* scratch) {
  const Matrices& m = product.matrices;
  const bool streams = kLanes > 1 && task.row_count <= kFewRows && m.block_columns % kUnit == 0 &&
                       task.row_count * m.depth <= kTaskRows * kChunk;
#if defined(MHC_ISA_avx2)
  if constexpr (Code::kBits == TinyFp8::kBits) {
    if (streams && task.row_count == 1 && TinyFp8::Suits()) {
      return Stream<TinyFp8, Scale, 1>(product, task, scratch);
    }
  }
#endif
  (streams ? Stream<Code, Scale, kFewRows> : ByBands<Code, Scale>)(product, task, scratch);
}

}  // namespace

void MHC_FOR_ISA(Run)(const Product& product, const Task& task, Scratch* scratch) {
  constexpr Routine* kByFormat[] = {
      Run<Fp32, NoScale>,   Run<Bf16, NoScale>,   Run<Fp16, NoScale>,  Run<Fp8, FloatScale>,
      Run<Fp8, PowerScale>, Run<Fp4, FloatScale>, Run<Fp4, PowerScale>};
  kByFormat[static_cast<int>(product.matrices.format)](product, task, scratch);
}

}  // namespace mhc::linear
