// Checks what the emulator must take on trust against NVIDIA's own headers.
//
// With -DNVIDIA, the kernel below uses CuTe, CUTLASS and the CUDA headers in place of hardware.cuh,
// and must compile to the same machine code. That covers the instructions and their operands'
// order. The assertions cover where an MMA's values lie.
#include "kernels/cuda/candidates/hardware.cuh"

#ifdef NVIDIA
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/atom/mma_atom.hpp>

#include "cutlass/arch/barrier.h"
#include "emulator/fragments.h"

// CuTe maps (lane, value) to an index into a column-major matrix.
template <class Layout>
constexpr bool Agrees(emulator::Place (*place)(int, int), int rows, int values) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < values; ++value) {
      const emulator::Place ours = place(lane, value);
      if (Layout{}(lane, value) != ours.row + rows * ours.column) return false;
    }
  }
  return cute::size(Layout{}) == 32 * values;
}

using Long = cute::SM80_16x8x16_F32BF16BF16F32_TN;
using Short = cute::SM80_16x8x8_F32BF16BF16F32_TN;
static_assert(Agrees<cute::MMA_Traits<Long>::ALayout>(emulator::PlaceInA, 16, 8));
static_assert(Agrees<cute::MMA_Traits<Long>::BLayout>(emulator::PlaceInB, 8, 4));
static_assert(Agrees<cute::MMA_Traits<Long>::CLayout>(emulator::PlaceInC, 16, 4));
static_assert(Agrees<cute::MMA_Traits<Short>::ALayout>(emulator::PlaceInA, 16, 4));
static_assert(Agrees<cute::MMA_Traits<Short>::BLayout>(emulator::PlaceInB, 8, 2));
static_assert(Agrees<cute::MMA_Traits<Short>::CLayout>(emulator::PlaceInC, 16, 4));
static_assert(!Agrees<cute::MMA_Traits<Long>::BLayout>(emulator::PlaceInC, 8, 4), "it can fail");

#define EITHER(ours, theirs) theirs
#else
#define EITHER(ours, theirs) ours
#endif

namespace hw = mhc::cuda::hw;

template <class Pair>
__device__ uint32_t Bits(Pair pair) {
  return reinterpret_cast<uint32_t&>(pair);
}

extern "C" __global__ void Arithmetic(const uint32_t* in, const float* values, float* out) {
  const uint32_t* own = in + 4 * threadIdx.x;
  const float first = values[threadIdx.x], second = values[threadIdx.x + 32];
  const uint32_t a[] = {own[0], own[1], own[2], own[3]};
  const uint32_t b[] = {
      EITHER(hw::ToBf16Pair(first, second), Bits(__floats2bfloat162_rn(first, second))),
      EITHER(hw::ToFp16Pair(first, second), Bits(__floats2half2_rn(first, second)))};
  float c[4] = {};
  EITHER(hw::Mma(c, a, b), Long::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1],
                                     c[0], c[1], c[2], c[3]));
  EITHER((hw::Mma(c, {a[0], a[1]}, b[1])),
         Short::fma(c[0], c[1], c[2], c[3], a[0], a[1], b[1], c[0], c[1], c[2], c[3]));
  for (int i = 0; i < 4; ++i) out[4 * threadIdx.x + i] = c[i];
}

extern "C" __global__ void Exchange(int rank, uint32_t bytes, float value) {
  struct Shared {
    hw::Mailbox mailbox;
    float place;
  };
  auto& [mailbox, place] = hw::Shared<Shared>();
#ifdef NVIDIA
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  auto* barrier = reinterpret_cast<uint64_t*>(&mailbox);
  Barrier::init(barrier, 1);
  cutlass::arch::fence_barrier_init();
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
  Barrier::arrive_and_expect_tx(barrier, bytes);
  cute::store_shared_remote(__float_as_uint(value), hw::Address(&place), hw::Address(barrier),
                            rank);
#else
  mailbox.Open();
  hw::ArriveAtCluster();
  hw::AwaitCluster();
  mailbox.Expect(bytes);
  mailbox.Send(rank, &place, value);
#endif
}

extern "C" __global__ void Copies(void* global, uint32_t bytes) {
  struct Shared {
    alignas(16) float place[4];
    hw::Signal signal;
  };
  auto& [place, signal] = hw::Shared<Shared>();
#ifdef NVIDIA
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  auto* barrier = reinterpret_cast<uint64_t*>(&signal);
  Barrier::init(barrier, 33);
  cutlass::arch::fence_barrier_init();
  Barrier::arrive_and_expect_tx(barrier, bytes);
  cute::SM90_BULK_COPY_G2S::copy(global, barrier, place, bytes);
  cutlass::arch::cpasync_barrier_arrive_noinc(barrier);
  Barrier::arrive(barrier);
  cute::tma_store_fence();
  cute::SM90_BULK_COPY_S2G::copy(place, global, bytes);
  cute::tma_store_arrive();
  cute::tma_store_wait<2>();
#else
  signal.Open(33);
  signal.ArriveExpecting(bytes);
  signal.BulkLoad(place, global, bytes);
  signal.ArriveAfterCopies();
  signal.Arrive();
  hw::FenceForBulk();
  hw::BulkStore(global, place, bytes);
  hw::CommitStores();
  hw::AwaitStoreReads<2>();
#endif
}
