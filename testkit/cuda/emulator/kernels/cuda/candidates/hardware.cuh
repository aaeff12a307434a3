// Host versions of plugins/kernels/cuda/candidates/hardware.cuh, found first on the include path.
#pragma once

#include "kernels/cuda/hardware.cuh"

namespace mhc::cuda::hw {

// Its state is kept by the block, under its address.
class alignas(8) Signal {
 public:
  void Open(uint32_t arrivals);
  void Arrive();
  void ArriveAfterCopies();
  void ArriveExpecting(uint32_t bytes);
  void BulkLoad(void* shared, const void* global, uint32_t bytes);
  void Await(uint32_t phase);
};

bool AllLanes(bool holds);
void FenceForBulk();
void BulkStore(void* global, const void* shared, uint32_t bytes);
void CommitStores();
void FinishStores(size_t newest);

template <int kNewest>
void AwaitStoreReads() {
  FinishStores(kNewest);
}

void AwaitStores();
void Publish(void* global, const uint32_t (&words)[4]);
void Peek(const void* global, uint32_t (&words)[4]);
inline void Pause() { emulator::cluster().peekers.Wait(); }
void SyncGrid();

}  // namespace mhc::cuda::hw
