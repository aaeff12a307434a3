// Built with MHC_TRT_STATIC: the creators enter TensorRT's global registry when the library is
// opened, as `trtexec --staticPlugins`, Polygraphy, Triton and LD_PRELOAD expect.
#include <dlfcn.h>

#include "tensorrt/log.h"

extern "C" nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count);

namespace mhc::trt {
namespace {

// Looks up TensorRT's `getPluginRegistry` at run time. We do not link TensorRT, as pip's copy lies
// outside the loader's path, and the lean runtime serves too.
void* FindRegistryGetter() {
  constexpr char kGetter[] = "getPluginRegistry";
  if (void* getter = dlsym(RTLD_DEFAULT, kGetter)) return getter;
  for (int already_open : {RTLD_NOLOAD, 0}) {
    for (const std::string name : {"libnvinfer.so.", "libnvinfer_lean.so."}) {
      const std::string file = name + std::to_string(NV_TENSORRT_MAJOR);
      void* library = dlopen(file.c_str(), RTLD_LAZY | already_open);
      if (library) return dlsym(library, kGetter);
    }
  }
  return nullptr;
}

Error Register() {
  const auto getter = reinterpret_cast<nvinfer1::IPluginRegistry* (*)()>(FindRegistryGetter());
  if (!getter) {
    return "No plugin was registered, as libnvinfer.so." + std::to_string(NV_TENSORRT_MAJOR) +
           " was not found. Load TensorRT first, or add its folder to LD_LIBRARY_PATH.";
  }
  nvinfer1::IPluginRegistry& registry = *getter();
  int32_t count = 0;
  nvinfer1::IPluginCreatorInterface* const* creators = getCreators(count);
  for (int32_t i = 0; i < count; ++i) {
    auto& creator = static_cast<nvinfer1::IPluginCreatorV3One&>(*creators[i]);
    const char *name = creator.getPluginName(), *size = creator.getPluginNamespace();
    // Another model's library may have this op at this size, and then it is the same plugin.
    if (registry.getCreator(name, creator.getPluginVersion(), size)) continue;
    if (!registry.registerCreator(creator, size)) {
      return Error("TensorRT refused to register ") + name + " for " + size + ".";
    }
  }
  return {};
}

[[maybe_unused]] const int32_t status = Attempt(Register);

}  // namespace
}  // namespace mhc::trt
