// Every hardware instruction that the kernels use. Tests replace this file with host versions and
// run the same kernels thread by thread, so nothing else in this folder may hold assembly.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define MHC_DEVICE __device__ __forceinline__

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "The mHC kernels need sm_80 or later."
#endif

namespace mhc::cuda::hw {

// The block's dynamic shared memory.
template <class T>
MHC_DEVICE T& Shared() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

// The 32-bit address that instructions on shared memory take.
MHC_DEVICE uint32_t Address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Two values, rounded to nearest even. `first` takes the low half.
MHC_DEVICE uint32_t ToBf16Pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

MHC_DEVICE uint32_t ToFp16Pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// The value of these fp16 bits.
MHC_DEVICE float FromFp16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// 1 / value, within one unit in the last place.
MHC_DEVICE float Reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// The `value` of another lane, counted within this lane's group of kLanes. The whole warp takes
// part.
template <int kLanes>
MHC_DEVICE float Shuffle(float value, int lane) {
  return __shfl_sync(~0u, value, lane, kLanes);
}

// The `value` of the lane whose number differs in the bits of `mask`.
MHC_DEVICE float ShuffleXor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Barriers for the warp and for the block.
MHC_DEVICE void SyncWarp() { __syncwarp(); }
MHC_DEVICE void SyncBlock() { __syncthreads(); }

// A barrier for kThreads of the block's threads, in whole warps.
template <int kThreads>
MHC_DEVICE void SyncSome() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// c[16 x 8] += a[16 x 16] * b[16 x 8], in bf16 with fp32 sums. Lane 4 * g + q holds, in pairs:
//   a: row g at k = 2q, row g + 8 at 2q, row g at 2q + 8, row g + 8 at 2q + 8
//   b: column g at k = 2q, and at 2q + 8
//   c: row g at column 2q, and row g + 8 at column 2q
MHC_DEVICE void Mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same for k = 8.
MHC_DEVICE void Mma(float (&c)[4], const uint32_t (&a)[2], uint32_t b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}

// 16 bytes in one access. Left to itself, nvcc splits some such stores into four.
MHC_DEVICE void Store(void* global, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(global)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Starts to fill 16 bytes of shared memory: from `global` if `wanted`, and else with zeros.
MHC_DEVICE void CopyAsync(void* shared, const void* global, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(Address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(wanted ? 16 : 0)
               : "memory");
}

// The same for one float.
MHC_DEVICE void CopyAsync(float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(Address(shared)),
               "l"(__cvta_generic_to_global(global))
               : "memory");
}

// Waits for this thread's copies.
MHC_DEVICE void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// What follows exists from sm_90 on.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr bool kHasClusters = false;
#define MHC_SM90(...)
#else
constexpr bool kHasClusters = true;
#define MHC_SM90(...) asm volatile(__VA_ARGS__)
#endif

// A kernel may start before the one before it in the stream has ended, so it calls this before it
// reads or writes global memory. The next kernel may then start in the same way.
MHC_DEVICE void AwaitPreviousKernel() {
  MHC_SM90("griddepcontrol.wait;" :: : "memory");
  MHC_SM90("griddepcontrol.launch_dependents;");
}

// Brings memory into L2, which is coherent, so this may come before AwaitPreviousKernel.
// The address and the length are multiples of 16.
MHC_DEVICE void Prefetch(const void* global, uint32_t bytes) {
  MHC_SM90("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(global)),
           "r"(bytes));
}

// The two halves of a barrier for the whole cluster. It orders no memory but a Mailbox's set-up.
MHC_DEVICE void ArriveAtCluster() { MHC_SM90("barrier.cluster.arrive.relaxed;" :: : "memory"); }
MHC_DEVICE void AwaitCluster() { MHC_SM90("barrier.cluster.wait;" :: : "memory"); }

// Counts the bytes that a cluster's blocks write into this block's shared memory, in rounds.
// A cluster barrier that ordered memory would also wait for the stores to global memory.
class Mailbox {
 public:
  MHC_DEVICE void Open() {
    MHC_SM90("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(Address(this)) : "memory");
    MHC_SM90("fence.mbarrier_init.release.cluster;" :: : "memory");
  }

  // One thread calls this in each round. The bytes may come before or after.
  MHC_DEVICE void Expect(uint32_t bytes) {
    MHC_SM90("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(Address(this)),
             "r"(bytes) : "memory");
  }

  // Waits for the end of a round, which must be the current one or the one before.
  MHC_DEVICE void Await(uint32_t round) {
    uint32_t done = 0;
    do {
      MHC_SM90(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "  selp.b32 %0, 1, 0, p; }" : "=r"(done) : "r"(Address(this)),
          "r"(round & 1) : "memory");
    } while (!done);
  }

  // Writes to the counterpart of `place` in the block `rank`, and counts on that block's mailbox.
  MHC_DEVICE void Send(int rank, float* place, float value) {
    MHC_SM90("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                 Remote(place, rank)),
             "r"(__float_as_uint(value)), "r"(Remote(this, rank)) : "memory");
  }

  MHC_DEVICE void Send(int rank, float* place, const float (&four)[4]) {
    MHC_SM90(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(Remote(place, rank)),
        "r"(__float_as_uint(four[0])), "r"(__float_as_uint(four[1])), "r"(__float_as_uint(four[2])),
        "r"(__float_as_uint(four[3])), "r"(Remote(this, rank)) : "memory");
  }

 private:
  static MHC_DEVICE uint32_t Remote(const void* shared, int rank) {
    uint32_t address = Address(shared);
    MHC_SM90("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  uint64_t state_;
};

#undef MHC_SM90

}  // namespace mhc::cuda::hw
