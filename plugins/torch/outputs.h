// Memory for large outputs on the CPU.
//
// malloc hands large blocks back to the system, and faulting them in again takes longer than the
// kernel that fills them. A model's boundaries all have outputs of the same few sizes, so the last
// few blocks are kept. The system may still take the pages of the large ones if it runs short.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace mhc::torch_adapter {

class OutputAllocator final : public c10::Allocator {
 public:
  static constexpr size_t kHugePage = 2 << 20;  // smaller outputs are left to torch

  // It is never destroyed, since tensors can outlive static objects.
  static OutputAllocator& Get() {
    static auto* const allocator = new OutputAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes >= kHugePage) {
      bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
      if (Block* block = Take(bytes)) return {block->data, block, Keep, c10::Device(c10::kCPU)};
    }
    return c10::GetCPUAllocator()->allocate(bytes);  // which also reports a lack of memory
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr size_t kMostBlocks = 6, kMostBytes = 1 << 30;
  static constexpr size_t kFreedFrom = 32 << 20;  // below this, telling the system costs too much

  struct Block {
    void* data;
    size_t bytes;
  };

  // Neither Take nor Keep waits for the lock, which in a forked child may have no owner.
  Block* Take(size_t bytes) {
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
      const auto fits = [&](const Block* block) { return block->bytes == bytes; };
      if (const auto found = std::find_if(kept_.begin(), kept_.end(), fits); found != kept_.end()) {
        Block* const block = *found;
        kept_.erase(found);
        kept_bytes_ -= bytes;
        return block;
      }
    }
    // Huge pages must be aligned, so more is mapped and both ends are cut off.
    void* const mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return nullptr;
    const size_t skipped = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
    char* const data = static_cast<char*>(mapped) + skipped;
    if (skipped) munmap(mapped, skipped);
    munmap(data + bytes, kHugePage - skipped);
    madvise(data, bytes, MADV_HUGEPAGE);
    return new Block{data, bytes};
  }

  static void Keep(void* context) {
    auto* const block = static_cast<Block*>(context);
    OutputAllocator& self = Get();
    const std::unique_lock lock(self.mutex_, std::try_to_lock);
    if (!lock || block->bytes > kMostBytes) return Release(block);
    if (block->bytes >= kFreedFrom) madvise(block->data, block->bytes, MADV_FREE);
    self.kept_.insert(self.kept_.begin(), block);
    self.kept_bytes_ += block->bytes;
    while (self.kept_.size() > kMostBlocks || self.kept_bytes_ > kMostBytes) {
      self.kept_bytes_ -= self.kept_.back()->bytes;
      Release(self.kept_.back());
      self.kept_.pop_back();
    }
  }

  static void Release(Block* block) {
    munmap(block->data, block->bytes);
    delete block;
  }

  std::mutex mutex_;
  std::vector<Block*> kept_;  // the newest first
  size_t kept_bytes_ = 0;
};

}  // namespace mhc::torch_adapter
