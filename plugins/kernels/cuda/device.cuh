// Launches a kernel on the current device, and asks how many of its blocks fit there.
// A kernel is a `PlainKernel` with `Main`, `Shared` and `kThreads`.
#pragma once

#include <initializer_list>
#include <map>
#include <mutex>
#include <string>

#include "kernels/cuda/hardware.cuh"
#include "kernels/cuda/layout.h"

namespace mhc::cuda {

// The entry point on the device, for any kernel K.
template <class K, class... Arguments>
__global__ void __launch_bounds__(K::kThreads, K::kResidentBlocks)
    Entry(const __grid_constant__ Call call, Arguments... arguments) {
  K::Main(call, arguments...);
}

// Returns a static message for an error, or null. It clears the error, so that a later call does
// not report it again.
inline const char* Message(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    return "the library was not built for this GPU: build it again with this GPU's --arch";
  }
  if (error == cudaErrorInsufficientDriver) {
    static const std::string message =
        "the NVIDIA driver is missing, or older than the CUDA " +
        std::to_string(CUDART_VERSION / 1000) +
        " that this library was built with: update it, or build with an older nvcc";
    return message.c_str();
  }
  return cudaGetErrorString(error);
}

// Gives what `kProbe` finds out about the current device. Each device is asked once.
template <class Facts, const char* (*kProbe)(int ordinal, Facts*)>
const char* Remembered(Facts* facts) {
  static std::mutex mutex;
  static std::map<int, Facts> known;
  int ordinal = 0;
  if (const char* error = Message(cudaGetDevice(&ordinal))) return error;
  const std::lock_guard lock(mutex);
  if (!known.count(ordinal)) {
    if (const char* error = kProbe(ordinal, facts)) return error;
    known[ordinal] = *facts;
  }
  *facts = known[ordinal];
  return nullptr;
}

// Whether every tensor that is moved in vectors allows it.
inline bool IsAligned(const Call& call) {
  uintptr_t bits = 0;
  for (const void* tensor :
       std::initializer_list<const void*>{call.x, call.residual, call.post, call.comb, call.fn,
                                          call.norm_weight, call.residual_out, call.hidden}) {
    bits |= reinterpret_cast<uintptr_t>(tensor);
  }
  return bits % kVectorBytes == 0;
}

// Returns why a kernel cannot use this workspace, or null if it can.
inline const char* CheckWorkspace(const void* workspace) {
  const bool usable = workspace && reinterpret_cast<uintptr_t>(workspace) % alignof(float) == 0;
  return usable ? nullptr : "the workspace is missing, or not aligned to 4 bytes";
}

// Launches the kernel K, whose `Main` takes the call and these arguments.
template <class K, class... Arguments>
class Launcher {
 public:
  // `overlaps`: the device's code is for sm_90 or later, and so waits for the previous kernel.
  static const char* Launch(int64_t blocks, bool overlaps, void* stream, const Call& call,
                            Arguments... arguments) {
    Launcher launcher(blocks);
    launcher.config_.stream = static_cast<cudaStream_t>(stream);
    if (K::kCooperative) {
      launcher.Add(cudaLaunchAttributeCooperative).cooperative = 1;
    } else if (overlaps) {
      auto& value = launcher.Add(cudaLaunchAttributeProgrammaticStreamSerialization);
      value.programmaticStreamSerializationAllowed = 1;
    }
    if (const char* error = Permit()) return error;
    return Message(cudaLaunchKernelEx(&launcher.config_, kEntry, call, arguments...));
  }

  // The architecture that the device's code was compiled for, such as 90. It may be older than the
  // device.
  static const char* Architecture(int* architecture) {
    cudaFuncAttributes attributes{};
    const char* error = Message(cudaFuncGetAttributes(&attributes, kEntry));
    *architecture = attributes.ptxVersion;
    return error;
  }

  // Counts the blocks that fit on one processor: zero if the device cannot run the kernel.
  static int BlocksPerProcessor() {
    int blocks = 0;
    if (Permit()) return 0;
    const auto error =
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kEntry, K::kThreads, kSharedBytes);
    return Message(error) ? 0 : blocks;
  }

  // Counts the clusters that run at once: zero if the device cannot run the kernel.
  static int ClustersPerDevice() {
    int clusters = 0;
    const Launcher launcher(K::kClusterBlocks);
    if (Permit()) return 0;
    const auto error = cudaOccupancyMaxActiveClusters(&clusters, kEntry, &launcher.config_);
    return Message(error) ? 0 : clusters;
  }

 private:
  static constexpr void (*kEntry)(Call, Arguments...) = Entry<K, Arguments...>;
  static constexpr int kSharedBytes =
      std::is_empty_v<typename K::Shared> ? 0 : sizeof(typename K::Shared);

  explicit Launcher(int64_t blocks) {
    config_.gridDim = dim3(blocks);
    config_.blockDim = dim3(K::kThreads);
    config_.dynamicSmemBytes = kSharedBytes;
    config_.attrs = attributes_;
    if (K::kClusterBlocks > 1) {
      Add(cudaLaunchAttributeClusterDimension).clusterDim = {K::kClusterBlocks, 1, 1};
    }
  }

  cudaLaunchAttributeValue& Add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  // Asks for more than a kernel gets by default. That belongs to the context, which the caller may
  // have changed, so it is done for each launch.
  static const char* Permit() {
    cudaError_t error = cudaSuccess;
    if (kSharedBytes > 48 * 1024) {
      error =
          cudaFuncSetAttribute(kEntry, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
    }
    if (K::kClusterBlocks > 8 && error == cudaSuccess) {
      error = cudaFuncSetAttribute(kEntry, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    }
    if (K::kResidentBlocks > 1 && error == cudaSuccess) {
      error = cudaFuncSetAttribute(kEntry, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
    }
    return Message(error);
  }

  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute attributes_[2]{};
};

}  // namespace mhc::cuda
