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

float FromLane(float value, int lane);

template <int kLanes>
float Shuffle(float value, int lane) {
  if (lane < 0 || lane >= kLanes) emulator::Fail("a shuffle from no lane");
  return FromLane(value, threadIdx.x % 32 / kLanes * kLanes + lane);
}

inline float ShuffleXor(float value, int mask) { return FromLane(value, threadIdx.x % 32 ^ mask); }

void Mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);

// Its operands are the first half of those above; like_nvidia.cu checks that.
inline void Mma(float (&c)[4], const uint32_t (&a)[2], uint32_t b) {
  Mma(c, {a[0], a[1], 0, 0}, {b, 0});
}

inline void SyncWarp() { emulator::context().warp->barrier.Sync(32); }
inline void SyncBlock() { emulator::context().block->all.Sync(blockDim.x); }

template <int kThreads>
void SyncSome() {
  emulator::context().block->some.Sync(kThreads);
}

void Store(void* global, const uint32_t (&words)[4]);
void CopyAsync(void* shared, const void* global, bool wanted);
void CopyAsync(float* shared, const float* global);
void AwaitCopies();

constexpr bool kHasClusters = true;

inline void AwaitPreviousKernel() { emulator::AwaitPreviousKernel(); }
void Prefetch(const void* global, uint32_t bytes);
void ArriveAtCluster();
void AwaitCluster();

class alignas(8) Mailbox {
 public:
  void Open() { bytes_ = round_ = expected_ = 0; }
  void Expect(uint32_t bytes);
  void Await(uint32_t round);
  void Send(int rank, float* place, float value) { Deliver(rank, place, &value, sizeof value); }
  void Send(int rank, float* place, const float (&four)[4]) {
    Deliver(rank, place, four, sizeof four);
  }

 private:
  void Deliver(int rank, void* place, const void* value, int bytes);
  void Count(int bytes, emulator::Block& block);

  int32_t bytes_;
  uint16_t round_;
  uint16_t expected_;  // 0 or 1, once opened
};

}  // namespace mhc::cuda::hw
