// The library's entry points: a creator for each op at each size.
#include <deque>

#include "tensorrt/fields.h"
#include "tensorrt/log.h"
#include "tensorrt/plugin.h"

#define MHC_EXPORT extern "C" __attribute__((visibility("default")))

namespace mhc::trt {
namespace {

class Creator final : public nvinfer1::IPluginCreatorV3One {
 public:
  explicit Creator(const Identity& identity)
      : identity_(identity), fields_(AttributeFields(identity.op, nullptr)) {
    names_.nbFields = static_cast<int32_t>(fields_.size());
    names_.fields = fields_.data();
  }

  const char* getPluginName() const noexcept override { return identity_.op.name; }
  const char* getPluginVersion() const noexcept override { return MHC_PLUGIN_VERSION; }
  const char* getPluginNamespace() const noexcept override {
    return identity_.plugin_namespace.c_str();
  }
  const nvinfer1::PluginFieldCollection* getFieldNames() noexcept override { return &names_; }

  nvinfer1::IPluginV3* createPlugin(const char*, const nvinfer1::PluginFieldCollection* given,
                                    nvinfer1::TensorRTPhase phase) noexcept override {
    Plugin* plugin = nullptr;
    Attempt([&] {
      if (phase == nvinfer1::TensorRTPhase::kRUNTIME) {  // an engine is being loaded
        if (Error error = identity_.CheckDevice(); !error.empty()) return error;
      }
      Span<nvinfer1::PluginField> fields;
      if (given && given->nbFields > 0) fields = {given->fields, size_t(given->nbFields)};
      Recipe recipe = kDefaultRecipe;
      const Error error = ReadFields(identity_.op, fields, &recipe);
      if (error.empty()) plugin = new Plugin(identity_, recipe);
      return identity_.Explain(error);
    });
    return plugin;
  }

 private:
  const Identity identity_;
  const std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection names_;
};

struct Creators {
  Creators() {
    for (int size = 0; size < cuda::kKernelCount; ++size) {
      for (const Op& op : kOps) {
        list.push_back(&owned.emplace_back(Identity{op, cuda::kKernels[size]}));
      }
    }
  }

  std::deque<Creator> owned;
  std::vector<nvinfer1::IPluginCreatorInterface*> list;
};

}  // namespace
}  // namespace mhc::trt

MHC_EXPORT void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  mhc::trt::SetLoggerFinder(finder);
}

MHC_EXPORT nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  nvinfer1::IPluginCreatorInterface* const* list = nullptr;
  count = 0;
  mhc::trt::Attempt([&] {
    static const mhc::trt::Creators creators;
    count = static_cast<int32_t>(creators.list.size());
    list = creators.list.data();
    return mhc::Error();
  });
  return list;
}

// Returns the headers' major version. Interfaces differ between majors, which TensorRT ignores.
MHC_EXPORT int32_t MhcTensorRtMajor() { return NV_TENSORRT_MAJOR; }
