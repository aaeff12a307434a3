// The standard schedules of one size and one kind of gates: it enqueues their launches.
#pragma once

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/collapse.cuh"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/partials.cuh"
#include "kernels/cuda/post.cuh"
#include "kernels/cuda/schedule.h"
#include "kernels/cuda/tuning.h"

namespace mhc::cuda {

// Launches the standard schedules. Its functions mean what those of `Kernel` do. Schedules and
// token counts have been checked.
template <class D>
class Standard {
 public:
  static const char* Problem() {
    Device device;
    return Describe(&device);
  }

  static bool Supports(const Variant& variant, int schedule) {
    Device device;
    if (Describe(&device)) return false;
    return schedule == kAutoSchedule || CanRun<D>(Schedule(schedule), variant, device.capacity);
  }

  static size_t WorkspaceBytes(const Variant& variant, int64_t tokens) {
    const int rows = RowCount<D>(variant);
    if (!rows) return 0;
    return Max<size_t>(PartialsOffset<D>(tokens, 0, rows) * sizeof(float),
                       ClusterKernel<D, 16>::WorkspaceBytes(tokens));
  }

  static const char* Launch(const Call& call, int forced, void* workspace, void* stream) {
    Device device;
    if (const char* error = Describe(&device)) return error;
    const Capacity& capacity = device.capacity;
    const bool aligned = IsAligned(call);
    const Schedule schedule = forced == kAutoSchedule
                                  ? Choose<D>(call.variant, call.tokens, aligned, capacity)
                                  : Schedule(forced);
    if (!CanRun<D>(schedule, call.variant, capacity)) return kCannotRun;
    if (schedule == kScalar) return TwoLaunches<1>(call, device, workspace, stream);
    if (!aligned) return kNeedsAlignment;
    if (schedule == kPrefill8) {
      return OneLaunch<8>(call, capacity.clusters_of_8, false, workspace, stream);
    }
    if (schedule != kSplit) {
      return OneLaunch<16>(call, capacity.clusters_of_16, schedule == kDecode, workspace, stream);
    }
    return TwoLaunches<D::kVectorises ? D::kVector : 1>(call, device, workspace, stream);
  }

 private:
  // Ops without `fn` have no gates, so every kind of gates shares their kernel.
  template <int N>
  using Post = PostKernel<Dims<D::kM, D::kH, D::kDType>, N>;

  struct Device {
    Capacity capacity;
    bool sm90;
  };

  template <int kBlocks>
  static const char* OneLaunch(const Call& call, int clusters, bool comb_apart, void* workspace,
                               void* stream) {
    if constexpr (ClusterKernel<D, kBlocks>::kExists) {
      if (const char* error = D::kGenerated ? CheckWorkspace(workspace) : nullptr) return error;
      const int per_run = comb_apart ? 2 : 1;
      const ClusterPlan plan{ClusterRuns(call.tokens, clusters / per_run), comb_apart,
                             kPrefetchTiles, static_cast<float*>(workspace)};
      return Launcher<ClusterKernel<D, kBlocks>, ClusterPlan>::Launch(
          int64_t{plan.runs.count} * per_run * kBlocks, true, stream, call, plan);
    } else {
      return kCannotRun;
    }
  }

  // Launches the partial sums and then the collapse. An op without `fn` needs only one launch.
  template <int N>
  static const char* TwoLaunches(Call call, const Device& device, void* workspace, void* stream) {
    if (call.variant.stage == Stage::kNone) {
      const int64_t blocks = call.tokens * Post<N>::kBlocksPerToken;
      return Launcher<Post<N>>::Launch(blocks, device.sm90, stream, call);
    }
    auto* partials = static_cast<float*>(workspace);
    if (RowCount<D>(call.variant)) {
      if (const char* error = CheckWorkspace(workspace)) return error;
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

  static const char* Probe(int ordinal, Device* device) {
    int architecture = 0, processors = 0;
    if (const char* error = Launcher<Post<1>>::Architecture(&architecture)) return error;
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

  static const char* Describe(Device* device) { return Remembered<Device, Probe>(device); }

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
