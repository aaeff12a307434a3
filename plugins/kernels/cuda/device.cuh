// Launches a kernel on the current device, and asks how many of its blocks fit there.
// A kernel is a class with `Main`, `Shared`, `kThreads` and `kClusterBlocks`.
#pragma once

#include "kernels/call.h"
#include "kernels/cuda/hardware.cuh"

namespace mhc::cuda {

template <class K, class... Arguments>
__global__ void __launch_bounds__(K::kThreads)
    Entry(const __grid_constant__ Call call, Arguments... arguments) {
  K::Main(call, arguments...);
}

// Null, or a static message. The error is cleared, so that a later call does not report it again.
inline const char* Message(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    return "the library was not built for this GPU: build it again with this GPU's --arch";
  }
  return cudaGetErrorString(error);
}

template <class K, class... Arguments>
class Launcher {
 public:
  // `overlaps`: the device's code is for sm_90 or later, and so waits for the previous kernel.
  static const char* Launch(int64_t blocks, bool overlaps, void* stream, const Call& call,
                            Arguments... arguments) {
    Launcher launcher(blocks);
    launcher.config_.stream = static_cast<cudaStream_t>(stream);
    if (overlaps) {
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

  // Zero if the device cannot run the kernel.
  static int BlocksPerProcessor() {
    int blocks = 0;
    if (Permit()) return 0;
    const auto error =
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kEntry, K::kThreads, kSharedBytes);
    return Message(error) ? 0 : blocks;
  }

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
    return Message(error);
  }

  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute attributes_[2]{};
};

}  // namespace mhc::cuda
