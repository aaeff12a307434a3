// Makes a `Candidate` of a kernel: it says whether the device runs it, and launches it.
//
// A candidate's kernel divides the tokens into runs, and gives each run to kTeamsPerRun teams of
// kBlocks blocks. It is compiled for one kind of op: one gate program or number of rows of `fn`,
// with a POST or without.
#pragma once

#include "kernels/cuda/candidates/lockstep.cuh"
#include "kernels/cuda/candidates/ring.cuh"
#include "kernels/cuda/candidates/single.cuh"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/tuning.h"

namespace mhc::cuda {

// S, the shape, has the kernel's parameters, and kBlocks, kEarly, kPost and kProgram.
template <template <class, class> class Family, class D, class S>
class CandidateFor {
 public:
  static constexpr Candidate Get(const char* name) {
    return {name, S::kEarly, Supports, WorkspaceBytes, Launch};
  }

 private:
  using K = Family<D, S>;
  using Start = Launcher<K, Runs, void*>;
  static_assert(D::kVectorises && D::kM <= 4 && !D::Gates::kCentred);

  struct Device {
    int teams;  // that run at once
    bool sm90;
  };

  static bool Fits(const Variant& variant) {
    return variant.program == S::kProgram && RowCount<D>(variant) == D::kRows &&
           variant.has_post == S::kPost;
  }

  static bool Supports(const Variant& variant) {
    Device device;
    return Fits(variant) && !Remembered<Device, Probe>(&device) && device.teams > 0;
  }

  // Returns the size of the workspace, with room to align it.
  static size_t WorkspaceBytes(const Variant& variant, int64_t tokens) {
    const size_t bytes = Fits(variant) ? K::WorkspaceBytes(tokens) : 0;
    return bytes ? bytes + kVectorBytes - alignof(float) : 0;
  }

  static const char* Launch(const Call& call, void* workspace, void* stream) {
    Device device;
    if (const char* error = Remembered<Device, Probe>(&device)) return error;
    if (!Fits(call.variant) || device.teams == 0) return kCannotRun;
    if (!IsAligned(call)) return kNeedsAlignment;
    if (K::WorkspaceBytes(call.tokens)) {
      if (const char* error = CheckWorkspace(workspace)) return error;
      const size_t gap = -reinterpret_cast<uintptr_t>(workspace) % kVectorBytes;
      workspace = static_cast<char*>(workspace) + gap;
    }
    const Runs runs = K::Divide(call.tokens, device.teams);
    const int64_t blocks = int64_t{runs.count} * K::kTeamsPerRun * S::kBlocks;
    if (blocks > INT32_MAX) return "this schedule does not take so many tokens: choose another";
    return Start::Launch(blocks, device.sm90, stream, call, runs, workspace);
  }

  static const char* Probe(int ordinal, Device* device) {
    int architecture = 0, processors = 0;
    if (const char* error = Start::Architecture(&architecture)) return error;
    const auto asked = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, ordinal);
    if (const char* error = Message(asked)) return error;
    *device = {0, architecture >= 90};
    if (K::kNeedsSm90 && !device->sm90) return nullptr;
    device->teams = K::kClusterBlocks > 1 ? Start::ClustersPerDevice()
                                          : processors * Start::BlocksPerProcessor() / S::kBlocks;
    return nullptr;
  }
};

}  // namespace mhc::cuda
