// Takes plugins through the life cycle that TensorRT documents for IPluginV3.
//
//   host LIBRARY FOLDER...
//
// Each folder holds a `job` and its inputs, and gets a `report` and outputs. See client.py.
#include <dlfcn.h>

#include <fstream>
#include <iostream>
#include <memory>
#include <sstream>
#include <vector>

#include "device.h"
#include "expressions.h"

using namespace nvinfer1;

namespace {

// The plugin's refusal. Any other exception is a fault.
struct Refusal {
  const char* call;
};

#define REQUIRE(object, call, ...)                     \
  if ((object).call(__VA_ARGS__) != 0) throw Refusal { \
      #call                                            \
    }

struct Log final : ILogger, ILoggerFinder {
  void log(Severity, const char* message) noexcept override { text += message; }
  ILogger* findLogger() override { return this; }
  std::string text;
} messages;

// Fields with their own copies of names and data, as in an engine.
struct Fields {
  void Add(const std::string& name, PluginFieldType type, int32_t length, const std::string& data) {
    const char* kept_name = texts.emplace_back(name).c_str();
    list.emplace_back(kept_name, texts.emplace_back(data).data(), type, length);
  }
  std::deque<std::string> texts;
  std::vector<PluginField> list;
};

class Handle {
 public:
  Handle(IPluginV3* plugin, const char* call) : plugin_(plugin) {
    if (!plugin) throw Refusal{call};
  }
  Handle Clone() const { return {plugin_->clone(), "clone"}; }
  auto& core() const { return As<IPluginV3OneCore>(PluginCapabilityType::kCORE); }
  auto& build() const { return As<IPluginV3OneBuild>(PluginCapabilityType::kBUILD); }
  auto& runtime() const { return As<IPluginV3OneRuntime>(PluginCapabilityType::kRUNTIME); }

 private:
  template <class Capability>
  Capability& As(PluginCapabilityType type) const {
    return *static_cast<Capability*>(plugin_->getCapabilityInterface(type));
  }
  std::unique_ptr<IPluginV3> plugin_;
};

// Token axes are dynamic. The profile's optimum is `dims`, and its largest shape is above that.
DynamicPluginTensorDesc Describe(DataType type, const DimsExprs& extents) {
  DynamicPluginTensorDesc tensor{};
  tensor.desc.type = type;
  tensor.desc.format = TensorFormat::kLINEAR;
  for (Dims* dims : {&tensor.desc.dims, &tensor.min, &tensor.opt, &tensor.max}) {
    dims->nbDims = extents.nbDims;
  }
  for (int axis = 0; axis < extents.nbDims; ++axis) {
    const auto& extent = static_cast<const Extent&>(*extents.d[axis]);
    const bool fixed = extent.isConstant();
    tensor.desc.dims.d[axis] = fixed ? extent.value() : -1;
    tensor.min.d[axis] = fixed ? extent.value() : 0;
    tensor.opt.d[axis] = extent.value();
    tensor.max.d[axis] = extent.value() + !fixed;
  }
  return tensor;
}

size_t Bytes(const PluginTensorDesc& tensor) {
  size_t bytes = tensor.type == DataType::kFLOAT ? 4 : 2;
  for (int axis = 0; axis < tensor.dims.nbDims; ++axis) bytes *= tensor.dims.d[axis];
  return bytes;
}

std::string ReadFile(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

class Job {
 public:
  Job(const std::string& folder, const std::vector<IPluginCreatorV3One*>& creators)
      : folder_(folder), creators_(creators), job_(folder + "/job"), report_(folder + "/report") {}

  void Run() {
    messages.text.clear();
    try {
      LifeCycle();
      report_ << "logged " << messages.text << "\n";
    } catch (const Refusal& refusal) {
      report_ << "refused " << refusal.call << " " << messages.text << "\n";
    }
  }

 private:
  template <class T = int64_t>
  T Next() {
    T value;
    if (!(job_ >> value)) throw std::logic_error("the job is cut short");
    return value;
  }

  void LifeCycle() {
    std::string name = Next<std::string>(), size = Next<std::string>(), version = "1";
    const int64_t only_tactic = Next();  // 0: every one that is offered
    std::vector<int32_t> tactics;
    Fields stored;
    {
      // The network holds a clone, and the parser's plugin and fields are gone.
      const Handle plugin =
          Create(name, version, size, ReadFields(), TensorRTPhase::kBUILD).Clone();
      report_ << "metadata " << plugin.build().getMetadataString() << "\n";
      report_ << "timing " << plugin.build().getTimingCacheID() << "\n";
      Shapes(plugin.build());
      Formats(plugin.build());
      REQUIRE(plugin.build(), configurePlugin, tensors_.data(), inputs_, &tensors_[inputs_],
              outputs_);
      tactics.resize(plugin.build().getNbTactics());
      REQUIRE(plugin.build(), getValidTactics, tactics.data(), tactics.size());
      workspace_ =
          plugin.build().getWorkspaceSize(tensors_.data(), inputs_, &tensors_[inputs_], outputs_);
      const PluginFieldCollection& fields = *plugin.runtime().getFieldsToSerialize();
      for (int i = 0; i < fields.nbFields; ++i) {
        const PluginField& field = fields.fields[i];
        const auto* data = static_cast<const char*>(field.data);
        stored.Add(field.name, field.type, field.length, std::string(data, 4 * field.length));
      }
      name = plugin.core().getPluginName();
      version = plugin.core().getPluginVersion();
      size = plugin.core().getPluginNamespace();
    }
    report_ << "offered";
    for (int32_t tactic : tactics) report_ << " " << tactic;
    report_ << "\n";
    if (only_tactic) tactics = {static_cast<int32_t>(only_tactic)};
    for (int32_t tactic : tactics) {
      // The engine's plugin is destroyed before its context's copy runs.
      const Handle attached = [&] {
        const Handle loaded = Create(name, version, size, stored, TensorRTPhase::kRUNTIME);
        REQUIRE(loaded.runtime(), setTactic, tactic);
        return Handle(loaded.runtime().attachToContext(nullptr), "attachToContext");
      }();
      Execute(attached.runtime(), tactic);
    }
  }

  Fields ReadFields() {
    Fields fields;
    for (int64_t count = Next(); count > 0; --count) {
      const auto name = Next<std::string>();
      const auto type = static_cast<PluginFieldType>(Next());
      const int32_t length = Next();
      fields.Add(name, type, length, ReadFile(folder_ + "/" + Next<std::string>()));
    }
    return fields;
  }

  Handle Create(const std::string& name, const std::string& version, const std::string& size,
                const Fields& fields, TensorRTPhase phase) {
    const PluginFieldCollection all{static_cast<int32_t>(fields.list.size()), fields.list.data()};
    for (IPluginCreatorV3One* creator : creators_) {
      if (name == creator->getPluginName() && version == creator->getPluginVersion() &&
          size == creator->getPluginNamespace()) {
        return {creator->createPlugin("layer", &all, phase), "createPlugin"};
      }
    }
    throw Refusal{"getCreator"};
  }

  void Shapes(IPluginV3OneBuild& build) {
    inputs_ = Next();
    outputs_ = build.getNbOutputs();
    Extents extents;
    std::vector<DataType> types(inputs_ + outputs_);
    std::vector<DimsExprs> shapes(inputs_ + outputs_);
    for (int i = 0; i < inputs_; ++i) {
      types[i] = static_cast<DataType>(Next());
      const int64_t dynamic_axes = Next();
      shapes[i].nbDims = Next();
      for (int axis = 0; axis < shapes[i].nbDims; ++axis) {
        shapes[i].d[axis] = extents.Add(Next(), axis >= dynamic_axes);
      }
    }
    REQUIRE(build, getOutputDataTypes, &types[inputs_], outputs_, types.data(), inputs_);
    REQUIRE(build, getOutputShapes, shapes.data(), inputs_, nullptr, 0, &shapes[inputs_], outputs_,
            extents);
    for (size_t i = 0; i < types.size(); ++i) tensors_.push_back(Describe(types[i], shapes[i]));
    for (size_t i = inputs_; i < types.size(); ++i) {
      report_ << "output " << static_cast<int>(types[i]);
      for (int axis = 0; axis < shapes[i].nbDims; ++axis) report_ << " " << tensors_[i].opt.d[axis];
      report_ << "\n";
    }
  }

  // Each tensor's own type in the linear format is taken, and nothing else.
  void Formats(IPluginV3OneBuild& build) {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      for (DataType type : {DataType::kFLOAT, DataType::kHALF, DataType::kBF16, DataType::kINT8}) {
        for (TensorFormat format : {TensorFormat::kLINEAR, TensorFormat::kCHW2}) {
          std::vector<DynamicPluginTensorDesc> offer = tensors_;
          offer[i].desc.type = type;
          offer[i].desc.format = format;
          if (build.supportsFormatCombination(i, offer.data(), inputs_, outputs_) !=
              (type == tensors_[i].desc.type && format == TensorFormat::kLINEAR)) {
            throw std::logic_error("supportsFormatCombination is wrong");
          }
        }
      }
    }
  }

  void Execute(IPluginV3OneRuntime& runtime, int32_t tactic) {
    std::vector<PluginTensorDesc> descs;
    std::deque<Buffer> buffers;
    std::vector<void*> pointers;
    for (int i = 0; i < inputs_ + outputs_; ++i) {
      descs.push_back(tensors_[i].desc);
      descs[i].dims = tensors_[i].opt;
      if (i < inputs_) {
        buffers.emplace_back(ReadFile(folder_ + "/input" + std::to_string(i)));
      } else {
        buffers.emplace_back(Bytes(descs[i]));
      }
      pointers.push_back(buffers[i].data());
    }
    const Buffer workspace(workspace_);
    REQUIRE(runtime, onShapeChange, descs.data(), inputs_, &descs[inputs_], outputs_);
    if (Enqueue([&](cudaStream_t stream) {
          return runtime.enqueue(descs.data(), &descs[inputs_], pointers.data(), &pointers[inputs_],
                                 workspace.data(), stream);
        })) {
      throw Refusal{"enqueue"};
    }
    for (int i = 0; i < outputs_; ++i) {
      const std::string name = "/output" + std::to_string(i) + "_" + std::to_string(tactic);
      std::ofstream(folder_ + name, std::ios::binary) << buffers[inputs_ + i].Read();
    }
    report_ << "ran " << tactic << "\n";
  }

  const std::string folder_;
  const std::vector<IPluginCreatorV3One*>& creators_;
  std::ifstream job_;
  std::ofstream report_;
  int32_t inputs_ = 0, outputs_ = 0;
  std::vector<DynamicPluginTensorDesc> tensors_;  // inputs, then outputs
  size_t workspace_ = 0;
};

}  // namespace

int main(int count, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) throw std::logic_error(dlerror());
  reinterpret_cast<void (*)(ILoggerFinder*)>(dlsym(library, "setLoggerFinder"))(&messages);
  using GetCreators = IPluginCreatorInterface* const* (*)(int32_t&);
  int32_t found = 0;
  const auto* list = reinterpret_cast<GetCreators>(dlsym(library, "getCreators"))(found);
  std::vector<IPluginCreatorV3One*> creators;
  for (int32_t i = 0; i < found; ++i) {
    if (std::string(list[i]->getInterfaceInfo().kind) != "PLUGIN CREATOR_V3ONE") return 1;
    creators.push_back(static_cast<IPluginCreatorV3One*>(list[i]));
  }
  for (int i = 2; i < count; ++i) Job(arguments[i], creators).Run();
}
