// The part of the CUDA runtime that the kernels' launcher uses, over the emulator. It refuses what
// a real device refuses.
#pragma once

#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "machine.h"

#define CUDART_VERSION 13000
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  dim3(unsigned count = 1) : x(count) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }

using cudaStream_t = struct CUstream_st*;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInsufficientDriver,
  cudaErrorInvalidDeviceFunction,
  cudaErrorNoKernelImageForDevice
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributeNonPortableClusterSizeAllowed,
  cudaFuncAttributePreferredSharedMemoryCarveout
};
enum cudaLaunchAttributeID {
  cudaLaunchAttributeClusterDimension,
  cudaLaunchAttributeCooperative,
  cudaLaunchAttributeProgrammaticStreamSerialization
};

struct cudaFuncAttributes {
  int ptxVersion;
};

union cudaLaunchAttributeValue {
  struct {
    unsigned x, y, z;
  } clusterDim;
  int cooperative;
  int programmaticStreamSerializationAllowed;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  cudaLaunchAttributeValue val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulator {

struct Permissions {
  size_t shared_bytes = 48 * 1024;
  unsigned cluster_blocks = 8;
};

template <class Function>
Permissions& PermissionsOf(Function function) {
  static std::map<Function, Permissions> permissions;
  return permissions[function];
}

inline bool Describe(const cudaLaunchConfig_t& config, const Permissions& allowed, Grid* grid) {
  *grid = {config.gridDim.x, config.blockDim.x, 1, config.dynamicSmemBytes, false, false};
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].id == cudaLaunchAttributeClusterDimension) {
      grid->cluster_blocks = config.attrs[i].val.clusterDim.x;
    } else if (config.attrs[i].id == cudaLaunchAttributeCooperative) {
      grid->cooperative = config.attrs[i].val.cooperative;
    } else {
      grid->overlaps = config.attrs[i].val.programmaticStreamSerializationAllowed;
    }
  }
  // A processor holds one block here.
  if (grid->cooperative && grid->blocks > static_cast<unsigned>(settings.processors)) return false;
  return grid->blocks > 0 && grid->blocks < 1u << 31 && grid->blocks % grid->cluster_blocks == 0 &&
         grid->threads <= 1024 && grid->threads % 32 == 0 &&
         grid->shared_bytes <= allowed.shared_bytes &&
         grid->cluster_blocks <= allowed.cluster_blocks &&
         grid->cluster_blocks <= static_cast<unsigned>(settings.largest_cluster) &&
         (settings.architecture >= 90 || config.numAttrs == grid->cooperative);
}

}  // namespace emulator

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "the emulated device refused"; }

// Each combination of settings is a device of its own.
inline cudaError_t cudaGetDevice(int* ordinal) {
  static std::map<std::vector<int>, int> devices;
  const emulator::Settings& s = emulator::settings;
  if (s.architecture == 0) return cudaErrorInsufficientDriver;
  const std::vector key{s.architecture, s.processors, s.shared_bytes, s.largest_cluster};
  *ordinal = devices.emplace(key, devices.size()).first->second;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const emulator::Settings& s = emulator::settings;
  const int values[] = {s.processors, s.architecture / 10, s.architecture % 10};
  *value = values[attribute];
  return cudaSuccess;
}

template <class Function>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Function) {
  attributes->ptxVersion = emulator::settings.architecture;
  return attributes->ptxVersion < 80 ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

template <class Function>
cudaError_t cudaFuncSetAttribute(Function function, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return cudaSuccess;
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) {
    emulator::PermissionsOf(function).cluster_blocks = value ? 16 : 8;
  } else if (value <= emulator::settings.shared_bytes) {
    emulator::PermissionsOf(function).shared_bytes = value;
  } else {
    return cudaErrorInvalidValue;
  }
  return cudaSuccess;
}

template <class Function>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function function, int,
                                                          size_t shared_bytes) {
  *blocks = shared_bytes <= emulator::PermissionsOf(function).shared_bytes;
  return cudaSuccess;
}

template <class Function>
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, Function function,
                                           const cudaLaunchConfig_t* config) {
  emulator::Grid grid;
  if (!Describe(*config, emulator::PermissionsOf(function), &grid)) return cudaErrorInvalidValue;
  *clusters = emulator::settings.processors / grid.cluster_blocks;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*function)(Parameters...),
                               Arguments... arguments) {
  emulator::Grid grid;
  if (!Describe(*config, emulator::PermissionsOf(function), &grid)) return cudaErrorInvalidValue;
  emulator::Run(grid, [&] { function(arguments...); });
  return cudaSuccess;
}
