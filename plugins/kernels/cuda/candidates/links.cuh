// The two ways in which a team's blocks pass a `Tally` to each other.
//
// Rounds take turns in kSlots buffers. It is the kernel's duty that no block sends a round before
// every block has read the one kSlots before it. Every thread calls Open, then Connect, and at the
// end Close.
#pragma once

#include "kernels/cuda/candidates/hardware.cuh"
#include "kernels/cuda/candidates/tally.cuh"

namespace mhc::cuda {

// The team is a cluster, and writes into each other's shared memory. From sm_90 on.
template <class T, int kSlots>
class ClusterLink {
 public:
  static constexpr int kBroadcastSteps = T::kBlocks;
  static constexpr size_t kTeamBytes = 0;

  struct Shared {
    Quad inboxes[kSlots][T::kBlocks][T::kPlaces];
    hw::Mailbox mailboxes[kSlots];
  };

  MHC_DEVICE ClusterLink(Shared& shared, void*) : shared_(shared) {}

  MHC_DEVICE void Open() {
    if (threadIdx.x < kSlots) shared_.mailboxes[threadIdx.x].Open();
    hw::ArriveAtCluster();
  }

  // Waits until every block has started and can receive.
  MHC_DEVICE void Connect() { hw::AwaitCluster(); }

  // No block leaves while another may still be writing to it, or it to another.
  MHC_DEVICE void Close() {
    hw::ArriveAtCluster();
    hw::AwaitCluster();
  }

  // Sends a common item to every kFan-th block, from the `first` on.
  template <int kFan>
  MHC_DEVICE void Broadcast(unsigned round, int item, const Quad& quad, int first) {
#pragma unroll
    for (int to = 0; to < T::kBlocks; to += kFan) {
      if (T::kBlocks % kFan == 0 || to + first < T::kBlocks)
        Send(round, item, to + first, item, quad);
    }
  }

  // Sends an item to one block, where it has this place.
  MHC_DEVICE void Send(unsigned round, int, int to, int place, const Quad& quad) {
    Quad& inbox = shared_.inboxes[round % kSlots][T::rank()][place];
    shared_.mailboxes[round % kSlots].Send(to, inbox.at, quad.at);
  }

  // Waits until so many items have come from each block. One of the callers `counts` them.
  MHC_DEVICE void AwaitItems(unsigned round, int items, bool counts) {
    hw::Mailbox& mailbox = shared_.mailboxes[round % kSlots];
    if (counts) mailbox.Expect(T::kBlocks * items * sizeof(Quad));
    mailbox.Await(round / kSlots);
  }

  // An item's sum over the team.
  MHC_DEVICE Quad Total(unsigned round, int, int place) const {
    const auto& inbox = shared_.inboxes[round % kSlots];
    Quad total = inbox[0][place];
#pragma unroll
    for (int block = 1; block < T::kBlocks; ++block) Add(total, inbox[block][place]);
    return total;
  }

 private:
  Shared& shared_;
};

// The team is any blocks of a cooperative launch, and they meet in L2. So it may have any size,
// fill every processor, and run on sm_80.
//
// A flag after the data would need a fence, which waits for the streams' stores. So each float is
// its own flag: its lowest bit is given up, and flips each time that its slot is used. A reader
// tells new from old because the same thread reads the same words at each turn of a slot.
template <class T, int kSlots>
class GridLink {
  using Outboxes = Quad[kSlots][T::kBlocks][T::kItems];

 public:
  static constexpr int kBroadcastSteps = 1;
  // The workspace of one team.
  static constexpr size_t kTeamBytes = sizeof(Outboxes);
  struct Shared {};

  MHC_DEVICE GridLink(Shared&, void* workspace)
      : outboxes_(static_cast<Outboxes*>(workspace)[blockIdx.x / T::kBlocks]) {}

  // The workspace holds anything, so each block clears its own flags.
  MHC_DEVICE void Open() {
    for (int i = threadIdx.x; i < kSlots * T::kItems; i += blockDim.x) {
      hw::Publish(&outboxes_[i / T::kItems][T::rank()][i % T::kItems], {0, 0, 0, 0});
    }
  }

  // Waits until every block has done that.
  MHC_DEVICE void Connect() { hw::SyncGrid(); }
  MHC_DEVICE void Close() {}

  template <int kFan>
  MHC_DEVICE void Broadcast(unsigned round, int item, const Quad& quad, int) {
    Send(round, item, 0, 0, quad);
  }

  MHC_DEVICE void Send(unsigned round, int item, int, int, const Quad& quad) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = (__float_as_uint(quad.at[i]) & ~1u) | Flag(round);
    hw::Publish(&outboxes_[round % kSlots][T::rank()][item], words);
  }

  // Here each reader waits for itself, in Total.
  MHC_DEVICE void AwaitItems(unsigned, int, bool) {}

  MHC_DEVICE Quad Total(unsigned round, int item, int) const {
    Quad total = {};
#pragma unroll
    for (int first = 0; first < T::kBlocks; first += kBatch) {
      uint32_t words[kBatch][4] = {};
      // Wait for a batch of blocks. All of its reads are under way at once.
      while (!TryBatch(round, item, first, words)) hw::Pause();
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i)
        total.at[i % 4] += __uint_as_float(words[i / 4][i % 4] & ~1u);
    }
    return total;
  }

 private:
  // A batch takes four registers for each block.
  static constexpr int kBatch = CeilDiv(T::kBlocks, CeilDiv(T::kBlocks, 18));

  static MHC_DEVICE uint32_t Flag(unsigned round) { return ~(round / kSlots) & 1; }

  MHC_DEVICE bool TryBatch(unsigned round, int item, int first,
                           uint32_t (&words)[kBatch][4]) const {
    const int count = Min(kBatch, T::kBlocks - first);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < count) hw::Peek(&outboxes_[round % kSlots][first + i][item], words[i]);
    }
    uint32_t stale = 0;
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) {
      if (i < 4 * count) stale |= words[i / 4][i % 4] ^ Flag(round);
    }
    return !(stale & 1);
  }

  Outboxes& outboxes_;
};

}  // namespace mhc::cuda
