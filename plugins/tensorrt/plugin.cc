#include "tensorrt/plugin.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <functional>
#include <memory>

#include "tensorrt/fields.h"
#include "tensorrt/log.h"
#include "tensorrt/tactics.h"

#define MHC_RETURN_IF_ERROR(call) \
  if (Error error = (call); !error.empty()) return error

namespace mhc::trt {
namespace {

using nvinfer1::DataType;
using nvinfer1::Dims;
using nvinfer1::DimsExprs;

DataType TypeOf(DType dtype) {
  if (dtype == DType::kFp32) return DataType::kFLOAT;
  return dtype == DType::kBf16 ? DataType::kBF16 : DataType::kHALF;
}

Shape ShapeOf(const Dims& dims) { return {dims.d, static_cast<size_t>(std::max(dims.nbDims, 0))}; }

// Returns the constant extents, with -1 for each one that is not known until run time.
Dims KnownExtents(const DimsExprs& expressions) {
  Dims dims{};
  dims.nbDims = expressions.nbDims;
  for (int32_t axis = 0; axis < dims.nbDims; ++axis) {
    const nvinfer1::IDimensionExpr& extent = *expressions.d[axis];
    dims.d[axis] = extent.isConstant() ? extent.getConstantValue() : -1;
  }
  return dims;
}

// Warns once in each process, as every layer would say the same at every run. The Python logger in
// tensorrt/bindings.py picks this warning out by the words "tuned schedule".
void WarnOfFallback(const char* schedule) {
  static std::atomic_flag warned = ATOMIC_FLAG_INIT;
  if (warned.test_and_set()) return;
  const Error warning =
      Error("This GPU cannot run the engine's tuned schedule, ") + schedule +
      ", so the mHC kernels choose their own. An engine built here may be faster.";
  Log(warning.c_str(), nvinfer1::ILogger::Severity::kWARNING);
}

const Plugin::Desc& Plain(const Plugin::Desc& desc) { return desc; }
const Plugin::Desc& Plain(const Plugin::DynamicDesc& desc) { return desc.desc; }

}  // namespace

Error Identity::Explain(const Error& error) const {
  return error.empty() ? error : Error(op.name) + " for " + plugin_namespace + ": " + error;
}

Error Identity::CheckDevice() const {
  const char* problem = kernel.problem();
  return problem ? Explain(problem) : Error();
}

Plugin::Plugin(const Identity& identity, const Recipe& recipe)
    : identity_(identity), recipe_(recipe), fields_(StoredFields(op_, recipe_)) {
  stored_.nbFields = static_cast<int32_t>(fields_.size());
  stored_.fields = fields_.data();
  description_ = Error(op_.name) + " " + identity_.plugin_namespace;
  for (const Attribute& attribute : op_.attributes) {
    char value[32];
    std::snprintf(value, sizeof value, "=%.9g", GetAttribute(attribute, recipe_));
    description_.append(" ").append(attribute.name).append(value);
  }
  // A library with other schedules must not take this one's timings.
  std::string timed = description_;
  for (int i = 0; i < kernel_.schedule_count; ++i) timed.append(kernel_.schedule_name(i));
  timing_id_ = std::to_string(std::hash<std::string>{}(timed));
}

nvinfer1::IPluginCapability* Plugin::getCapabilityInterface(
    nvinfer1::PluginCapabilityType type) noexcept {
  switch (type) {
    case nvinfer1::PluginCapabilityType::kCORE:
      return static_cast<nvinfer1::IPluginV3OneCore*>(this);
    case nvinfer1::PluginCapabilityType::kBUILD:
      return static_cast<nvinfer1::IPluginV3OneBuild*>(this);
    case nvinfer1::PluginCapabilityType::kRUNTIME:
      return static_cast<nvinfer1::IPluginV3OneRuntime*>(this);
  }
  return nullptr;
}

nvinfer1::IPluginV3* Plugin::clone() noexcept {
  std::unique_ptr<Plugin> copy;
  const int32_t failed = Attempt([&] {
    copy = std::make_unique<Plugin>(identity_, recipe_);
    copy->tactics_ = tactics_;
    copy->tactic_ = tactic_;
    return Error();
  });
  return failed ? nullptr : copy.release();
}

nvinfer1::IPluginV3* Plugin::attachToContext(nvinfer1::IPluginResourceContext*) noexcept {
  return Attempt([&] { return identity_.CheckDevice(); }) ? nullptr : clone();
}

Error Plugin::CheckCounts(int32_t inputs, int32_t outputs) const {
  if (inputs == static_cast<int32_t>(op_.inputs.size) && outputs == getNbOutputs()) return {};
  return identity_.Explain("it has " + std::to_string(op_.inputs.size) + " inputs and " +
                           std::to_string(op_.outputs.size) + " outputs, not " +
                           std::to_string(inputs) + " and " + std::to_string(outputs) + ".");
}

Error Plugin::CheckType(const Tensor& tensor, DataType type) const {
  const DType wanted = tensor.dtype(kernel_.size);
  if (type == TypeOf(wanted)) return {};
  return identity_.Explain(Error(tensor.name) + " must be " + DTypeName(wanted) +
                           ". To change a model's dtype, export it again with --dtype.");
}

template <class AnyDesc>
Error Plugin::CheckTensors(const AnyDesc* inputs, const AnyDesc* outputs) const {
  const Shape first = ShapeOf(Plain(inputs[0]).dims);
  for (const auto& [tensors, descs] : {std::pair(op_.inputs, inputs), {op_.outputs, outputs}}) {
    for (size_t i = 0; i < tensors.size; ++i) {
      const Desc& desc = Plain(descs[i]);
      MHC_RETURN_IF_ERROR(CheckType(tensors[i], desc.type));
      MHC_RETURN_IF_ERROR(CheckShape(op_, kernel_.size, tensors[i], ShapeOf(desc.dims), first));
    }
  }
  return {};
}

int64_t Plugin::Tokens(const Dims& first_input) const {
  const Shape shape = ShapeOf(first_input);
  return shape.size < op_.inputs[0].rank ? 0 : CountTokens(op_.token_axes(shape));
}

int32_t Plugin::getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                                   int32_t input_count) const noexcept {
  return Attempt([&]() -> Error {
    MHC_RETURN_IF_ERROR(CheckCounts(input_count, output_count));
    for (int32_t i = 0; i < input_count; ++i) {
      MHC_RETURN_IF_ERROR(CheckType(op_.inputs[i], inputs[i]));
    }
    for (int32_t i = 0; i < output_count; ++i) {
      outputs[i] = TypeOf(op_.outputs[i].dtype(kernel_.size));
    }
    return {};
  });
}

int32_t Plugin::getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*,
                                int32_t, DimsExprs* outputs, int32_t output_count,
                                nvinfer1::IExprBuilder& builder) noexcept {
  return Attempt([&]() -> Error {
    MHC_RETURN_IF_ERROR(CheckCounts(input_count, output_count));
    const Dims first = KnownExtents(inputs[0]);
    for (int32_t i = 0; i < input_count; ++i) {
      const Dims dims = KnownExtents(inputs[i]);
      MHC_RETURN_IF_ERROR(
          CheckShape(op_, kernel_.size, op_.inputs[i], ShapeOf(dims), ShapeOf(first)));
    }
    const size_t token_axes = op_.token_axes(ShapeOf(first)).size;
    for (int32_t i = 0; i < output_count; ++i) {
      const Tensor& tensor = op_.outputs[i];
      if (token_axes + tensor.rank > Dims::MAX_DIMS) {
        return identity_.Explain(Error(tensor.name) +
                                 " would have more axes than TensorRT allows.");
      }
      outputs[i].nbDims = static_cast<int32_t>(token_axes + tensor.rank);
      std::copy_n(inputs[0].d, token_axes, outputs[i].d);
      for (size_t axis = 0; axis < tensor.rank; ++axis) {
        outputs[i].d[token_axes + axis] = builder.constant(tensor.extents[axis].at(kernel_.size));
      }
    }
    return {};
  });
}

bool Plugin::supportsFormatCombination(int32_t position, const DynamicDesc* tensors,
                                       int32_t input_count, int32_t output_count) noexcept {
  if (Attempt([&] { return CheckCounts(input_count, output_count); })) return false;
  const Tensor& tensor =
      position < input_count ? op_.inputs[position] : op_.outputs[position - input_count];
  const Desc& desc = tensors[position].desc;
  return desc.format == nvinfer1::TensorFormat::kLINEAR &&
         desc.type == TypeOf(tensor.dtype(kernel_.size));
}

int32_t Plugin::configurePlugin(const DynamicDesc* inputs, int32_t input_count,
                                const DynamicDesc* outputs, int32_t output_count) noexcept {
  return Attempt([&]() -> Error {
    MHC_RETURN_IF_ERROR(CheckCounts(input_count, output_count));
    MHC_RETURN_IF_ERROR(CheckTensors(inputs, outputs));
    MHC_RETURN_IF_ERROR(identity_.CheckDevice());
    tactics_ = {kAutoTactic};
    for (int schedule = 0; schedule < kernel_.schedule_count; ++schedule) {
      if (kernel_.supports(op_.variant, schedule)) {
        tactics_.push_back(TacticFor(schedule, Tokens(inputs[0].opt)));
      }
    }
    return {};
  });
}

size_t Plugin::getWorkspaceSize(const DynamicDesc* inputs, int32_t, const DynamicDesc*,
                                int32_t) const noexcept {
  return kernel_.workspace_bytes(op_.variant, Tokens(inputs[0].max));
}

int32_t Plugin::getValidTactics(int32_t* tactics, int32_t count) noexcept {
  return Attempt([&]() -> Error {
    if (count != getNbTactics()) return identity_.Explain("the number of tactics is wrong.");
    std::copy(tactics_.begin(), tactics_.end(), tactics);
    return {};
  });
}

int32_t Plugin::setTactic(int32_t tactic) noexcept {
  return Attempt([&]() -> Error {
    const int schedule = ScheduleOf(tactic);
    if (schedule < cuda::kAutoSchedule || schedule >= kernel_.schedule_count) {
      return identity_.Explain("this library has no tactic " + std::to_string(tactic) +
                               ". Use the library that the engine was built with.");
    }
    // An engine may be tuned on a whole GPU and run on a partition, which has smaller clusters.
    const bool runs = schedule == cuda::kAutoSchedule || kernel_.supports(op_.variant, schedule);
    if (!runs) WarnOfFallback(kernel_.schedule_name(schedule));
    tactic_ = runs ? tactic : kAutoTactic;
    return {};
  });
}

int32_t Plugin::onShapeChange(const Desc* inputs, int32_t input_count, const Desc* outputs,
                              int32_t output_count) noexcept {
  return Attempt([&]() -> Error {
    MHC_RETURN_IF_ERROR(CheckCounts(input_count, output_count));
    return CheckTensors(inputs, outputs);
  });
}

int32_t Plugin::enqueue(const Desc* input_descs, const Desc* output_descs,
                        const void* const* inputs, void* const* outputs, void* workspace,
                        cudaStream_t stream) noexcept {
  return Attempt([&]() -> Error {
    MHC_RETURN_IF_ERROR(CheckTensors(input_descs, output_descs));
    Call call{};
    call.variant = op_.variant;
    call.recipe = recipe_;
    call.tokens = Tokens(input_descs[0].dims);
    for (size_t i = 0; i < op_.inputs.size; ++i) Bind(op_.inputs[i], inputs[i], &call);
    for (size_t i = 0; i < op_.outputs.size; ++i) Bind(op_.outputs[i], outputs[i], &call);
    const char* error = kernel_.launch(call, ScheduleAt(tactic_, call.tokens), workspace, stream);
    return error ? identity_.Explain(error) : Error();
  });
}

}  // namespace mhc::trt
