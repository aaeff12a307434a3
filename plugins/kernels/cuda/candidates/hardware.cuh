// The hardware instructions that only the candidates use. Tests replace this file with host
// versions, as they do ../hardware.cuh.
#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/hardware.cuh"

namespace mhc::cuda::hw {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#define MHC_SM90(...)
#define MHC_TEST_PHASE "mbarrier.test_wait.parity.shared.b64"
#else
#define MHC_SM90(...) asm volatile(__VA_ARGS__)
#define MHC_TEST_PHASE "mbarrier.try_wait.parity.shared::cta.b64"
#endif

// A barrier in shared memory, at which some of a block's threads arrive and others wait. A phase
// ends with its last arrival, once the bytes that it expects have come.
class Signal {
 public:
  // A barrier for the block must come between this and any other use.
  MHC_DEVICE void Open(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(Address(this)), "r"(arrivals)
                 : "memory");
    MHC_SM90("fence.mbarrier_init.release.cluster;" :: : "memory");
  }

  MHC_DEVICE void Arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(Address(this)) : "memory");
  }

  // Arrives when this thread's CopyAsync have ended. It does not wait.
  MHC_DEVICE void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(Address(this)) : "memory");
  }

  // Arrives, and makes the phase wait for so many bytes from BulkLoad. From sm_90 on.
  MHC_DEVICE void ArriveExpecting(uint32_t bytes) {
    MHC_SM90("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(Address(this)),
             "r"(bytes) : "memory");
  }

  // Has the copy engine fill shared memory. Addresses and `bytes` are multiples of 16.
  MHC_DEVICE void BulkLoad(void* shared, const void* global, uint32_t bytes) {
    MHC_SM90(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(Address(shared)),
        "l"(global), "r"(bytes), "r"(Address(this)) : "memory");
  }

  // Waits for the end of a phase, which must be the current one or the one before.
  MHC_DEVICE void Await(uint32_t phase) {
    uint32_t done = 0;
    do {
      asm volatile("{ .reg .pred p; " MHC_TEST_PHASE " p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(Address(this)), "r"(phase & 1)
                   : "memory");
    } while (!done);
  }

 private:
  uint64_t state_;
};

// Whether `holds` is true in every lane. The whole warp takes part.
MHC_DEVICE bool AllLanes(bool holds) { return __all_sync(~0u, holds); }

// Orders this thread's writes to shared memory before what the copy engine does there later.
MHC_DEVICE void FenceForBulk() { MHC_SM90("fence.proxy.async.shared::cta;" :: : "memory"); }

// Has the copy engine write global memory. Addresses and `bytes` are multiples of 16.
MHC_DEVICE void BulkStore(void* global, const void* shared, uint32_t bytes) {
  MHC_SM90("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
           "r"(Address(shared)), "r"(bytes) : "memory");
}

// Makes one group, which may be empty, of this thread's stores since the last.
MHC_DEVICE void CommitStores() { MHC_SM90("cp.async.bulk.commit_group;" :: : "memory"); }

// Waits until all but this thread's kNewest groups have been read from shared memory.
template <int kNewest>
MHC_DEVICE void AwaitStoreReads() {
  MHC_SM90("cp.async.bulk.wait_group.read %0;" ::"n"(kNewest) : "memory");
}

// Waits until all of this thread's groups have been written.
MHC_DEVICE void AwaitStores() { MHC_SM90("cp.async.bulk.wait_group 0;" :: : "memory"); }

// Writes 16 bytes for other blocks to Peek at. Each word arrives whole, but in no set order.
MHC_DEVICE void Publish(void* global, const uint32_t (&words)[4]) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(
                   __cvta_generic_to_global(global)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Reads 16 bytes from L2, where other blocks' writes arrive.
MHC_DEVICE void Peek(const void* global, uint32_t (&words)[4]) {
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(__cvta_generic_to_global(global))
               : "memory");
}

// Comes before a thread peeks again for what was not there yet.
MHC_DEVICE void Pause() { __nanosleep(20); }

// A barrier for every thread of a cooperative launch. It orders memory.
MHC_DEVICE void SyncGrid() { cooperative_groups::this_grid().sync(); }

#undef MHC_SM90
#undef MHC_TEST_PHASE

}  // namespace mhc::cuda::hw
