// The `Kernel` for one size: it checks a call, and enqueues the launches of a schedule.
#pragma once

#include <initializer_list>
#include <map>
#include <mutex>

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/collapse.cuh"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/partials.cuh"
#include "kernels/cuda/post.cuh"
#include "kernels/cuda/schedule.h"

namespace mhc::cuda {

template <int M, int H, DType kDType>
class KernelFor {
 public:
  static constexpr Kernel Get() {
    return {{M, H, kDType}, kScheduleCount, ScheduleName, Supports, WorkspaceBytes, Launch, Choice};
  }

 private:
  using D = Dims<M, H, kDType>;
  // Grids and tokens are counted in 32 bits.
  static constexpr int64_t kMaxTokens = (int64_t{1} << 30) / D::kSlices;

  struct Device {
    Capacity capacity;
    bool sm90;
  };

  static const char* ScheduleName(int schedule) {
    return schedule >= 0 && schedule < kScheduleCount ? kScheduleNames[schedule] : "auto";
  }

  static bool Supports(const Variant& variant, int schedule) {
    Device device;
    if (schedule < kAutoSchedule || schedule >= kScheduleCount || Describe(&device)) return false;
    return schedule == kAutoSchedule || CanRun(Schedule(schedule), variant, M, device.capacity);
  }

  static int Choice(const Variant& variant, int64_t tokens, Capacity* capacity) {
    Device device;
    if (Describe(&device)) return kAutoSchedule;
    *capacity = device.capacity;
    return Choose(variant, M, tokens, true, device.capacity);
  }

  static size_t WorkspaceBytes(const Variant& variant, int64_t tokens) {
    const int rows = RowCount(variant, M);
    if (!rows) return 0;
    return PartialsOffset<D>(Min(Max<int64_t>(tokens, 0), kMaxTokens), 0, rows) * sizeof(float);
  }

  static const char* Launch(const Call& call, int forced, void* workspace, void* stream) {
    if (call.tokens < 0 || call.tokens > kMaxTokens) {
      return "a launch takes 0 to 2^30 / ceil(H / 128) tokens: split the batch";
    }
    if (forced < kAutoSchedule || forced >= kScheduleCount) return "there is no such schedule";
    if (call.tokens == 0) return nullptr;
    Device device;
    if (const char* error = Describe(&device)) return error;
    const Capacity& capacity = device.capacity;
    const bool aligned = IsAligned(call);
    const Schedule schedule = forced == kAutoSchedule
                                  ? Choose(call.variant, M, call.tokens, aligned, capacity)
                                  : Schedule(forced);
    if (!CanRun(schedule, call.variant, M, capacity)) {
      return "this schedule does not run this op and size on this GPU: choose another";
    }
    if (schedule == kScalar) return TwoLaunches<1>(call, device, workspace, stream);
    if (!aligned) return "this schedule needs tensors aligned to 16 bytes: choose `scalar`";
    if (schedule == kPrefill8) return OneLaunch<8>(call, capacity.clusters_of_8, false, stream);
    if (schedule != kSplit) {
      return OneLaunch<16>(call, capacity.clusters_of_16, schedule == kDecode, stream);
    }
    return TwoLaunches<D::kVectorises ? D::kVector : 1>(call, device, workspace, stream);
  }

  // Whether every tensor that is moved in vectors allows it.
  static bool IsAligned(const Call& call) {
    uintptr_t bits = 0;
    for (const void* tensor :
         std::initializer_list<const void*>{call.x, call.residual, call.post, call.comb, call.fn,
                                            call.norm_weight, call.residual_out, call.hidden}) {
      bits |= reinterpret_cast<uintptr_t>(tensor);
    }
    return bits % kVectorBytes == 0;
  }

  template <int kBlocks>
  static const char* OneLaunch(const Call& call, int clusters, bool comb_apart, void* stream) {
    if constexpr (ClusterKernel<D, kBlocks>::kExists) {
      const int per_run = comb_apart ? 2 : 1;
      const ClusterPlan plan{ClusterRuns(call.tokens, clusters / per_run), comb_apart,
                             kPrefetchTiles};
      return Launcher<ClusterKernel<D, kBlocks>, ClusterPlan>::Launch(
          int64_t{plan.runs.count} * per_run * kBlocks, true, stream, call, plan);
    } else {
      return "this size has no one-launch schedule";
    }
  }

  // An op without `fn` needs only one of them.
  template <int N>
  static const char* TwoLaunches(Call call, const Device& device, void* workspace, void* stream) {
    if (call.variant.stage == Stage::kNone) {
      using Post = PostKernel<D, N>;
      return Launcher<Post>::Launch(call.tokens * Post::kBlocksPerToken, device.sm90, stream, call);
    }
    auto* partials = static_cast<float*>(workspace);
    if (RowCount(call.variant, M)) {
      if (!workspace || reinterpret_cast<uintptr_t>(workspace) % alignof(float)) {
        return "the workspace is missing, or not aligned to 4 bytes";
      }
      if (const char* error = LaunchPartials<N>(call, device, partials, stream)) return error;
    }
    if (call.residual_out) {
      call.residual = call.residual_out;
      call.variant.has_post = call.variant.equal = false;
    }
    const auto collapse = call.variant.has_post
                              ? Launcher<CollapseKernel<D, N, true>, const float*>::Launch
                              : Launcher<CollapseKernel<D, N, N == 1>, const float*>::Launch;
    return collapse(call.tokens, device.sm90, stream, call, partials);
  }

  template <int N>
  static const char* LaunchPartials(const Call& call, const Device& device, float* partials,
                                    void* stream) {
    if constexpr (N == 1) {
      return Launcher<ScalarPartialsKernel<D>, float*>::Launch(call.tokens * D::kSlices,
                                                               device.sm90, stream, call, partials);
    } else {
      const int per_run = TensorPartialsKernel<D>::BlocksPerRun(call.variant);
      const Runs runs = SplitRuns(call.tokens, per_run, device.capacity);
      return Launcher<TensorPartialsKernel<D>, Runs, float*>::Launch(
          int64_t{runs.count} * per_run, device.sm90, stream, call, runs, partials);
    }
  }

  // The current device. It is asked once.
  static const char* Describe(Device* device) {
    static std::mutex mutex;
    static std::map<int, Device> known;
    int ordinal = 0;
    if (const char* error = Message(cudaGetDevice(&ordinal))) return error;
    const std::lock_guard lock(mutex);
    if (!known.count(ordinal)) {
      if (const char* error = Probe(ordinal, device)) return error;
      known[ordinal] = *device;
    }
    *device = known[ordinal];
    return nullptr;
  }

  static const char* Probe(int ordinal, Device* device) {
    int architecture = 0, processors = 0;
    if (const char* error = Launcher<PostKernel<D, 1>>::Architecture(&architecture)) return error;
    const auto asked = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, ordinal);
    if (const char* error = Message(asked)) return error;
    *device = {{processors, 0, 0, 0}, architecture >= 90};
    if constexpr (D::kVectorises) {
      device->capacity.split_blocks =
          processors * Launcher<TensorPartialsKernel<D>, Runs, float*>::BlocksPerProcessor();
    }
    if (device->sm90) {
      device->capacity.clusters_of_16 = Clusters<16>();
      device->capacity.clusters_of_8 = Clusters<8>();
    }
    return nullptr;
  }

  template <int kBlocks>
  static int Clusters() {
    if constexpr (ClusterKernel<D, kBlocks>::kExists) {
      return Launcher<ClusterKernel<D, kBlocks>, ClusterPlan>::ClustersPerDevice();
    } else {
      return 0;
    }
  }
};

}  // namespace mhc::cuda
