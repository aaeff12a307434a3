// Host versions of plugins/kernels/cuda/hardware.cuh, found first on the include path.
#pragma once

#include "cuda_runtime.h"

#define MHC_DEVICE inline

namespace mhc::cuda::hw {

template <class T>
T& Shared() {
  auto& bytes = emulator::context().block->shared;
  if (sizeof(T) > bytes.size()) emulator::Fail("the launch gave too little shared memory");
  return *reinterpret_cast<T*>(bytes.data());
}

uint32_t ToBf16Pair(float first, float second);
uint32_t ToFp16Pair(float first, float second);
float FromFp16(uint16_t bits);
float Reciprocal(float value);

float Shuffle(float value, int lane);
void Mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);

inline void SyncWarp() { emulator::context().warp->barrier.Sync(32); }
inline void SyncBlock() { emulator::context().block->all.Sync(blockDim.x); }

template <int kThreads>
void SyncSome() {
  emulator::context().block->some.Sync(kThreads);
}

void CopyAsync(void* shared, const void* global, bool wanted);
void AwaitCopies();

constexpr bool kHasClusters = true;

inline void AwaitPreviousKernel() { emulator::context().awaited_previous_kernel = true; }
void Prefetch(const void* global, uint32_t bytes);
void ArriveAtCluster();
void AwaitCluster();

class alignas(8) Mailbox {
 public:
  void Open() { bytes_ = round_ = expected_ = 0; }
  void Expect(uint32_t bytes);
  void Await(uint32_t round);
  void Send(int rank, float* place, float value) { Deliver(rank, place, &value, sizeof value); }
  void Send(int rank, float4* place, float4 value) { Deliver(rank, place, &value, sizeof value); }

 private:
  void Deliver(int rank, void* place, const void* value, int bytes);
  void Count(int bytes, emulator::Block& block);

  int32_t bytes_;
  uint16_t round_;
  uint16_t expected_;  // 0 or 1, once opened
};

}  // namespace mhc::cuda::hw
