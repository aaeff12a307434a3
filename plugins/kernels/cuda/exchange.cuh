// Adds up a tile's sums over the blocks of a cluster, always in the same order.
//
// Every block needs the few sums that lead to the hidden state. The rest, which give the gates and
// C, go only to the token's owner: the block whose rank is the token's place in the tile.
//
// Rounds take turns in two buffers. A block sends round n + 2 only after it has received n + 1,
// which each block sends only after a barrier that follows its last read of round n.
#pragma once

#include "kernels/cuda/projector.cuh"

namespace mhc::cuda {

// The buffers of the exchange, in shared memory. Every block needs the first kPreRows of the kRows
// products, and the kGroups sums of squares. With one buffer for the warps' sums, a round takes a
// second barrier.
template <int kBlocks, int kWarps, int kRows, int kPreRows, int kGroups, int kSumBuffers>
class Exchange {
 public:
  static_assert(kBlocks >= kTileTokens, "every token of a tile needs an owner");
  // A warp's sums: the rows' products, the streams' squares, and the hidden state's squares.
  static constexpr int kHiddenSquares = kRows + kGroups;
  using Sums = float[kWarps][kHiddenSquares + 1][kTileTokens];

  static MHC_DEVICE int rank() { return blockIdx.x % kBlocks; }

  // A cluster barrier must come between this and the first Send.
  MHC_DEVICE void Open() {
    if (threadIdx.x < 2) mailboxes_[threadIdx.x].Open();
  }

  // Where warps leave their sums for a round.
  MHC_DEVICE Sums& sums(unsigned round) { return sums_[round % kSumBuffers]; }

  // Called by the whole block. Owners are sent the first `rows` products.
  MHC_DEVICE void Send(unsigned round, int rows) {
    // Wait for every warp's sums.
    hw::SyncBlock();
    hw::Mailbox& mailbox = mailboxes_[round % 2];
    Inbox& inbox = inboxes_[round % 2];
    const unsigned thread = threadIdx.x;
    if (thread == 0) {
      const int owned = rank() < kTileTokens ? rows : 0;
      mailbox.Expect(kBlocks * (kCommon * kTileTokens + owned) * sizeof(float));
    }
    // The sums that every block needs fill few lanes, so a warp sends them to two blocks at once.
#pragma unroll
    for (int pass = 0; pass < CeilDiv(4 * kCommon, kThreads); ++pass) {
      if (thread + pass * kThreads >= 4 * kCommon) break;
      const int slot = thread / 4 + pass * kThreads / 4;
      const int sum = slot < kPreRows ? slot : kRows + slot - kPreRows;
      const int token = thread % 2 * 4;
      const auto& from = sums(round);
      Floats<4> total = reinterpret_cast<const Floats<4>&>(from[0][sum][token]);
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) {
        const Floats<4> part = reinterpret_cast<const Floats<4>&>(from[warp][sum][token]);
#pragma unroll
        for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
      }
#pragma unroll
      for (int to = 0; to < kBlocks; to += 2) {
        mailbox.Send(to + thread / 2 % 2, &inbox.common[rank()][slot][token], total.at);
      }
    }
    // The first warp is busy above, so it comes last here.
#pragma unroll 1
    for (int i = (thread + kThreads - kWarp) % kThreads; i < rows * kTileTokens; i += kThreads) {
      const int row = i / kTileTokens, token = i % kTileTokens;
      mailbox.Send(token, &inbox.owned[rank()][row], SumOverWarps(sums(round), row, token));
    }
    // Wait until the sums have been read, since the next round's take their place.
    if constexpr (kSumBuffers == 1) hw::SyncBlock();
  }

  // Waits for a round's sums from every block.
  MHC_DEVICE void Await(unsigned round) { mailboxes_[round % 2].Await(round / 2); }

  // The totals, after Await. These three are added up by a whole warp, for each lane's token.
  MHC_DEVICE float Product(unsigned round, int row) const { return SharedTotal(round, row); }
  MHC_DEVICE float Squares(unsigned round, int group = 0) const {
    return SharedTotal(round, kPreRows + group);
  }
  MHC_DEVICE float HiddenSquares(unsigned round) const { return Squares(round, kGroups); }

  // These two are added up by one thread.
  MHC_DEVICE float PreProduct(unsigned round, int row, int token) const {
    const Inbox& inbox = inboxes_[round % 2];
    return SumOf<kBlocks>([&](int i) { return inbox.common[i][row][token]; });
  }

  MHC_DEVICE float OwnedProduct(unsigned round, int row) const {
    return SumOf<kBlocks>([&](int i) { return inboxes_[round % 2].owned[i][row]; });
  }

 private:
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kCommon = kPreRows + kGroups + 1;

  struct alignas(16) Inbox {
    float common[kBlocks][kCommon][kTileTokens];
    float owned[kBlocks][kRows];
  };

  MHC_DEVICE float SharedTotal(unsigned round, int slot) const {
    const Inbox& inbox = inboxes_[round % 2];
    const unsigned lane = threadIdx.x % kWarp;
    return SumOverLanes<4>(
        SumOf<kBlocks / 4>([&](int i) { return inbox.common[4 * i + lane % 4][slot][lane / 4]; }));
  }

  alignas(16) Sums sums_[kSumBuffers];
  Inbox inboxes_[2];
  hw::Mailbox mailboxes_[2];
};

}  // namespace mhc::cuda
