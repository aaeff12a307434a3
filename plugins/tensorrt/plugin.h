// One layer of an engine: any op at any of the library's sizes, over the CUDA kernels.
#pragma once

#include <NvInferRuntime.h>

#include <string>
#include <vector>

#include "common/op.h"
#include "kernels/cuda/launch.h"

namespace mhc::trt {

// An op at one size. TensorRT finds a plugin by the op's name, this namespace and the version.
struct Identity {
  const Op& op;
  const cuda::Kernel& kernel;
  std::string plugin_namespace = Namespace(kernel.size);

  // Puts the op's name and size before `error`, unless that is empty.
  Error Explain(const Error& error) const;
  // Refuses a GPU that the library was not built for, or a driver older than its CUDA runtime.
  // The first call for a device allocates, which `enqueue` must not do.
  Error CheckDevice() const;
};

class Plugin final : public nvinfer1::IPluginV3,
                     public nvinfer1::IPluginV3OneCore,
                     public nvinfer1::IPluginV3OneBuild,
                     public nvinfer1::IPluginV3OneRuntime {
 public:
  using Desc = nvinfer1::PluginTensorDesc;
  using DynamicDesc = nvinfer1::DynamicPluginTensorDesc;

  Plugin(const Identity& identity, const Recipe& recipe);
  Plugin(const Plugin&) = delete;  // the stored fields point into the object

  nvinfer1::IPluginCapability* getCapabilityInterface(
      nvinfer1::PluginCapabilityType type) noexcept override;
  nvinfer1::IPluginV3* clone() noexcept override;

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return MHC_PLUGIN_VERSION; }
  const char* getPluginNamespace() const noexcept override {
    return identity_.plugin_namespace.c_str();
  }

  int32_t getNbOutputs() const noexcept override { return static_cast<int32_t>(op_.outputs.size); }
  int32_t getOutputDataTypes(nvinfer1::DataType* outputs, int32_t output_count,
                             const nvinfer1::DataType* inputs,
                             int32_t input_count) const noexcept override;
  int32_t getOutputShapes(const nvinfer1::DimsExprs* inputs, int32_t input_count,
                          const nvinfer1::DimsExprs* shape_inputs, int32_t shape_input_count,
                          nvinfer1::DimsExprs* outputs, int32_t output_count,
                          nvinfer1::IExprBuilder& builder) noexcept override;
  bool supportsFormatCombination(int32_t position, const DynamicDesc* tensors, int32_t input_count,
                                 int32_t output_count) noexcept override;
  int32_t configurePlugin(const DynamicDesc* inputs, int32_t input_count,
                          const DynamicDesc* outputs, int32_t output_count) noexcept override;
  size_t getWorkspaceSize(const DynamicDesc* inputs, int32_t input_count,
                          const DynamicDesc* outputs, int32_t output_count) const noexcept override;
  int32_t getNbTactics() noexcept override { return static_cast<int32_t>(tactics_.size()); }
  int32_t getValidTactics(int32_t* tactics, int32_t count) noexcept override;
  const char* getTimingCacheID() noexcept override { return timing_id_.c_str(); }
  const char* getMetadataString() noexcept override { return description_.c_str(); }

  int32_t setTactic(int32_t tactic) noexcept override;
  int32_t onShapeChange(const Desc* inputs, int32_t input_count, const Desc* outputs,
                        int32_t output_count) noexcept override;
  int32_t enqueue(const Desc* input_descs, const Desc* output_descs, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override;
  nvinfer1::IPluginV3* attachToContext(nvinfer1::IPluginResourceContext*) noexcept override;
  const nvinfer1::PluginFieldCollection* getFieldsToSerialize() noexcept override {
    return &stored_;
  }

 private:
  Error CheckCounts(int32_t inputs, int32_t outputs) const;
  Error CheckType(const Tensor& tensor, nvinfer1::DataType type) const;
  template <class AnyDesc>
  Error CheckTensors(const AnyDesc* inputs, const AnyDesc* outputs) const;
  int64_t Tokens(const nvinfer1::Dims& first_input) const;

  const Identity identity_;
  const Op& op_ = identity_.op;
  const cuda::Kernel& kernel_ = identity_.kernel;
  const Recipe recipe_;
  const std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection stored_;
  std::string description_, timing_id_;
  std::vector<int32_t> tactics_;
  int32_t tactic_ = 0;
};

}  // namespace mhc::trt
