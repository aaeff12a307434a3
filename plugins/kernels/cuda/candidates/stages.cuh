// The ring of tiles in shared memory that ring.cuh works on, and the copies that fill and empty it.
#pragma once

#include "kernels/cuda/candidates/hardware.cuh"
#include "kernels/cuda/streams.cuh"

namespace mhc::cuda {

// A series of events, which take turns in a few barriers. Whoever waits must not fall kTurns
// behind.
class Events {
 public:
  static constexpr int kTurns = 16;

  // The whole block calls this. Each event takes so many arrivals.
  MHC_DEVICE void Open(int arrivals) {
    if (threadIdx.x < kTurns) signals_[threadIdx.x].Open(arrivals);
  }

  MHC_DEVICE hw::Signal& operator[](unsigned event) { return signals_[event % kTurns]; }
  MHC_DEVICE void Await(unsigned event) { (*this)[event].Await(event / kTurns); }

  // One arrival for the whole warp, which calls this.
  MHC_DEVICE void Announce(unsigned event) {
    hw::SyncWarp();
    if (threadIdx.x % kWarp == 0) (*this)[event].Arrive();
  }

 private:
  hw::Signal signals_[kTurns];
};

// How the streams move between global memory and the ring. The bulk copies need sm_90.
enum Feed {
  kLanes,      // loaders copy 16 bytes a lane; workers store R' from their registers
  kBulkLoads,  // the copy engine loads; workers store R'
  kBulkBoth    // the copy engine loads, and stores R' from the ring
};

// The ring, in shared memory. S gives kTile, kStages, kFeed, kLoaders and kPost, and W is the
// Worker.
template <class D, class S, class W>
class Stages {
  using Element = typename D::Element;
  using Vector = Pack<D, D::kVector>;
  static constexpr int kM = D::kM;
  // A token's rows are its streams, and then x.
  static constexpr int kRows = kM + S::kPost;
  // A quarter of a warp reads 64 bytes of each of two tokens, which this puts in different banks.
  static constexpr int kTokenBytes = kRows * W::kColumns * sizeof(Element) | 64;
  static constexpr int kLoaders = Max(S::kLoaders, 1);
  static constexpr int kLoaderThreads = kLoaders * kWarp;

 public:
  // What POST and the collapse of one token multiply by.
  struct alignas(kVectorBytes) Factors {
    float comb[16], post[4], pre[4];
  };

  // The whole block calls this, and a barrier must follow.
  MHC_DEVICE void Open(const Call& call) {
    filled_.Open(kLoaderThreads + (S::kFeed != kLanes));
    // C is the identity unless it is loaded.
    const int count = S::kPost && !call.variant.has_comb ? S::kStages * S::kTile * kM * kM : 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int token = i / (kM * kM), element = i % (kM * kM);
      factors_[token / S::kTile][token % S::kTile].comb[element] = element / kM == element % kM;
    }
  }

  // Starts to load a tile, whose stage must be free. The loaders call this, numbered by `thread`.
  // Places past the run's end get its last token.
  MHC_DEVICE void Fill(const Call& call, Run run, int tile, int thread) {
    const auto token = [&](int index) {
      return run.first + Min(tile * S::kTile + index, run.tokens - 1);
    };
    const uint32_t bytes = W::width() * sizeof(Element);
    if constexpr (S::kFeed == kLanes) {
      const int place = thread % kWarp * D::kVector;
#pragma unroll 2
      for (int index = thread / kWarp; index < S::kTile; index += kLoaders) {
        const Element* source = Source(call, token(index), 0) + place;
#pragma unroll
        for (int row = 0; row < kRows; ++row, source += call.variant.equal ? 0 : D::kH) {
          if (row == kM) source = Source(call, token(index), kM) + place;
#pragma unroll
          for (int first = 0; first < W::kColumns; first += kWarp * D::kVector) {
            if (first + place >= W::width()) break;
            hw::CopyAsync(&at(tile, index, row, first + place), source + first, true);
          }
        }
      }
    } else {
      if (thread == 0) filled_[tile].ArriveExpecting(S::kTile * kRows * bytes);
      ForOwnRows(thread, [&](int index, int row) {
        filled_[tile].BulkLoad(&at(tile, index, row, 0), Source(call, token(index), row), bytes);
      });
    }
    const auto copy = [&](const float* tensor, unsigned count, auto place) {
#pragma unroll
      for (int first = 0; first < S::kTile * kM * kM; first += kLoaderThreads) {
        const unsigned i = first + thread % unsigned(kLoaderThreads);
        if (i >= S::kTile * count) break;
        float* to = place(factors(tile, i / count)) + i % count;
        hw::CopyAsync(to, tensor + Offset(token(i / count), count, i % count));
      }
    };
    if (S::kPost) copy(call.post, kM, [](Factors& factors) { return factors.post; });
    if (S::kPost && call.variant.has_comb) {
      copy(call.comb, kM * kM, [](Factors& factors) { return factors.comb; });
    }
    if (call.variant.gate == Gate::kDelayed) {
      copy(call.pre, kM, [](Factors& factors) { return factors.pre; });
    }
    filled_[tile].ArriveAfterCopies();
  }

  // Starts to store a tile's streams, as one group. A thread stores the rows that it fills, so it
  // need only wait for its own stores before it fills them again.
  MHC_DEVICE void Drain(const Call& call, Run run, int tile, int thread) {
    ForOwnRows(thread, [&](int index, int row) {
      if (!call.residual_out || row == kM || tile * S::kTile + index >= run.tokens) return;
      const Token token = run.first + tile * S::kTile + index;
      const uint64_t offset = Offset(token, kM * D::kH, row * D::kH + W::first_column());
      hw::BulkStore(static_cast<Element*>(call.residual_out) + offset, &at(tile, index, row, 0),
                    W::width() * sizeof(Element));
    });
    hw::CommitStores();
  }

  // Waits until a tile has been loaded.
  MHC_DEVICE void AwaitTile(int tile) { filled_.Await(tile); }

  // A vector of a token's stream, or of x if `row` is M.
  MHC_DEVICE Vector& at(unsigned tile, int index, int row, int place) {
    auto* first = reinterpret_cast<Element*>(bytes_[tile % S::kStages][index]);
    return *reinterpret_cast<Vector*>(first + row * W::kColumns + place);
  }

  MHC_DEVICE Factors& factors(unsigned tile, int index) {
    return factors_[tile % S::kStages][index];
  }

 private:
  static MHC_DEVICE const Element* Source(const Call& call, Token token, int row) {
    const uint32_t stride = call.variant.equal ? 0 : D::kH, first = W::first_column();
    if (row == kM) return static_cast<const Element*>(call.x) + Offset(token, D::kH, first);
    return static_cast<const Element*>(call.residual) +
           Offset(token, (kM - 1) * stride + D::kH, row * stride + first);
  }

  // The rows of a tile that a loader's thread hands to the copy engine. Warps take turns, since
  // each hands over one at a time.
  template <class Use>
  static MHC_DEVICE void ForOwnRows(int thread, const Use& use) {
    const int first = thread % kWarp * kLoaders + thread / kWarp;
#pragma unroll 1
    for (int i = first; i < S::kTile * kRows && W::width() > 0; i += kLoaderThreads) {
      use(i / kRows, i % kRows);
    }
  }

  alignas(128) unsigned char bytes_[S::kStages][S::kTile][kTokenBytes];
  Factors factors_[S::kStages][S::kTile];
  Events filled_;
};

}  // namespace mhc::cuda
