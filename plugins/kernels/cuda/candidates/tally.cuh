// Adds up a tile's sums over the warps of a block, and then over a team of blocks that divide H,
// always in the same order.
//
// A token's sums travel in quads of four floats. Every block needs the quads that lead to the
// hidden state. The others, which give the gates and C, go only to the token's owner: the block
// whose rank is the token's place in the tile, modulo the team's size. A link (links.cuh) carries
// them. The quads of a tile, its items, are numbered with the common ones first.
#pragma once

#include "kernels/cuda/streams.cuh"

namespace mhc::cuda {

// What one store carries.
using Quad = Floats<4>;

// Adds `part` to `total`, element by element.
MHC_DEVICE void Add(Quad& total, const Quad& part) {
#pragma unroll
  for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
}

// A team has kTeam blocks, and a tile kTile tokens. Besides the products with `fn` and the sums of
// squares, a token has kExtra sums that every block needs.
template <class D, int kTeam, int kTile, int kExtra>
struct Tally {
  static constexpr int kBlocks = kTeam;
  // Where a token's sums of squares and its extra sums begin.
  static constexpr int kSquares = 4 * CeilDiv(D::kRows, 4);
  static constexpr int kExtras = kSquares + D::kGroups;
  static constexpr int kQuads = CeilDiv(kExtras + kExtra, 4);

  // Of a token's quads, the first kPreQuads and those from the squares on are common.
  static constexpr int kPreQuads = CeilDiv(D::Gates::kPreRows, 4);
  static constexpr int kOther = kSquares / 4 - kPreQuads;
  static constexpr int kCommon = kQuads - kOther;
  // The most tokens of a tile that one block owns.
  static constexpr int kOwned = CeilDiv(kTile, kTeam);

  static constexpr int kCommonItems = kTile * kCommon;
  static constexpr int kItems = kTile * kQuads;
  // A block receives the common items, and then those of its own tokens, in so many places.
  static constexpr int kPlaces = kCommonItems + kOwned * kOther;

  // One warp's sums, or the totals.
  struct alignas(16) Sums {
    float at[kTile][4 * kQuads];

    MHC_DEVICE Quad& quad(int token, int index) {
      return reinterpret_cast<Quad*>(at[token])[index];
    }
    MHC_DEVICE Quad& item(int item) { return quad(TokenOf(item), QuadOf(item)); }
  };

  static MHC_DEVICE int rank() { return blockIdx.x % kTeam; }

  // Sends the sums of the first `tokens`. kThreads threads call this, after a barrier for `sums`.
  template <int kThreads, int kWarps, class Link>
  static MHC_DEVICE void Send(Link& link, int round, Sums (&sums)[kWarps], int thread, int tokens) {
    const auto total = [&](int item) {
      Quad quad = sums[0].item(item);
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) Add(quad, sums[warp].item(item));
      return quad;
    };
    // Spare threads share the work of reaching every block.
    constexpr int kFan = Min(Max(kThreads / kCommonItems, 1), Link::kBroadcastSteps);
#pragma unroll
    for (int pass = 0; pass < CeilDiv(kCommonItems * kFan, kThreads); ++pass) {
      const int i = pass * kThreads + thread, item = i % kCommonItems;
      if (i >= kCommonItems * kFan || item >= tokens * kCommon) continue;
      link.template Broadcast<kFan>(round, item, total(item), i / kCommonItems);
    }
    // The last threads had the least to do above, so they come first here.
#pragma unroll
    for (int pass = 0; pass < CeilDiv(kTile * kOther, kThreads); ++pass) {
      const int i = pass * kThreads + kThreads - 1 - thread, item = kCommonItems + i;
      if (i >= tokens * kOther) continue;
      const int token = TokenOf(item), place = item + (token / kTeam - token) * kOther;
      link.Send(round, item, token % kTeam, place, total(item));
    }
  }

  // Waits for the team's sums of the first `tokens`, and leaves what this block needs in `totals`.
  // kThreads threads call this.
  template <int kThreads, class Link>
  static MHC_DEVICE void Receive(Link& link, int round, Sums& totals, int thread, int tokens) {
    const int owned = (tokens + kTeam - 1 - rank()) / kTeam;
    link.AwaitItems(round, tokens * kCommon + owned * kOther, thread == 0);
#pragma unroll
    for (int pass = 0; pass < CeilDiv(kPlaces, kThreads); ++pass) {
      const int place = pass * kThreads + thread;
      const int own = (place - kCommonItems) / Max(kOther, 1);
      const bool common = place < kCommonItems;
      if (common ? place >= tokens * kCommon : !kOther || own >= owned) continue;
      const int item = common ? place : place + (own * kTeam + rank() - own) * kOther;
      totals.item(item) = link.Total(round, item, place);
    }
  }

 private:
  static MHC_DEVICE int TokenOf(unsigned item) {
    return item < kCommonItems ? item / kCommon : (item - kCommonItems) / Max(kOther, 1);
  }

  static MHC_DEVICE int QuadOf(unsigned item) {
    if (item >= kCommonItems) return kPreQuads + (item - kCommonItems) % Max(kOther, 1);
    const int index = item % kCommon;
    return index < kPreQuads ? index : index + kOther;
  }
};

}  // namespace mhc::cuda
