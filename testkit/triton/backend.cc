// Stands in for Triton's ONNX Runtime backend, on the CPU.
//
// Like NVIDIA's, it opens the config's library, joins a batch's requests along the first axis,
// takes a tensor of shape [1] for a scalar, and hands the states of a sequence back to the server.
// It is not in Python because the server offers states only to native backends.

#include <dlfcn.h>
#include <onnxruntime_c_api.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

// The server's wheel has no headers. Its objects are opaque, and each call returns an error or
// null.
using Handle = void*;
extern "C" {
Handle TRITONSERVER_ErrorNew(int code, const char* message);
const char* TRITONSERVER_ErrorMessage(Handle error);
Handle TRITONSERVER_MessageSerializeToJson(Handle message, const char** text, size_t* size);
uint32_t TRITONSERVER_DataTypeByteSize(int type);
Handle TRITONBACKEND_ModelConfig(Handle model, uint32_t version, Handle* message);
Handle TRITONBACKEND_ModelRepository(Handle model, int* kind, const char** folder);
Handle TRITONBACKEND_ModelInstanceModel(Handle instance, Handle* model);
Handle TRITONBACKEND_ModelInstanceState(Handle instance, void** state);
Handle TRITONBACKEND_ModelInstanceSetState(Handle instance, void* state);
Handle TRITONBACKEND_ModelInstanceReportBatchStatistics(Handle instance, uint64_t rows, uint64_t,
                                                        uint64_t, uint64_t, uint64_t);
Handle TRITONBACKEND_RequestInput(Handle request, const char* name, Handle* input);
Handle TRITONBACKEND_RequestRelease(Handle request, uint32_t flags);
Handle TRITONBACKEND_InputProperties(Handle input, const char** name, int* type,
                                     const int64_t** shape, uint32_t* rank, uint64_t* bytes,
                                     uint32_t* buffers);
Handle TRITONBACKEND_InputBuffer(Handle input, uint32_t index, const void** data, uint64_t* bytes,
                                 int* memory, int64_t* device);
Handle TRITONBACKEND_ResponseNew(Handle* response, Handle request);
Handle TRITONBACKEND_ResponseOutput(Handle response, Handle* output, const char* name, int type,
                                    const int64_t* shape, uint32_t rank);
Handle TRITONBACKEND_ResponseSend(Handle response, uint32_t flags, Handle error);
Handle TRITONBACKEND_OutputBuffer(Handle output, void** data, uint64_t bytes, int* memory,
                                  int64_t* device);
Handle TRITONBACKEND_StateNew(Handle* state, Handle request, const char* name, int type,
                              const int64_t* shape, uint32_t rank);
Handle TRITONBACKEND_StateBuffer(Handle state, void** data, uint64_t bytes, int* memory,
                                 int64_t* device);
Handle TRITONBACKEND_StateUpdate(Handle state);
}

namespace {

constexpr int kInternalError = 1;
constexpr uint32_t kFinalResponse = 1, kReleaseAll = 1;
// Triton's number for each of ONNX's types, up to double.
constexpr int kTritonType[] = {0, 11, 2, 6, 3, 7, 8, 9, 13, 1, 10, 12};

using Value = std::shared_ptr<OrtValue>;

const OrtApi& Ort() {
  static const OrtApi* api = [] {
    void* library = dlopen(std::getenv("MHC_TEST_ONNXRUNTIME"), RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    auto base = reinterpret_cast<decltype(&OrtGetApiBase)>(dlsym(library, "OrtGetApiBase"));
    return base()->GetApi(ORT_API_VERSION);
  }();
  return *api;
}

void Check(OrtStatus* status) {
  if (status) throw std::runtime_error(Ort().GetErrorMessage(status));
}

void Check(Handle error) {
  if (error) throw std::runtime_error(TRITONSERVER_ErrorMessage(error));
}

// Calls a function that returns its result through a last parameter.
template <typename Result, typename Function, typename... Arguments>
Result Get(Function function, Arguments... arguments) {
  Result result{};
  Check(function(arguments..., &result));
  return result;
}

struct Tensor {
  std::string name;
  ONNXTensorElementDataType type;
  size_t rank;
};

class Model {
 public:
  explicit Model(Handle model) {
    const char* text;
    size_t size;
    Check(TRITONSERVER_MessageSerializeToJson(Get<Handle>(TRITONBACKEND_ModelConfig, model, 1),
                                              &text, &size));
    config_.assign(text, size);
    auto* options = Get<OrtSessionOptions*>(Ort().CreateSessionOptions);
    Check(Ort().SetIntraOpNumThreads(options, 1));
    const std::string key = "\"op_library_filename\":[\"";
    if (size_t at = config_.find(key); at != std::string::npos) {
      at += key.size();
      const std::string library = config_.substr(at, config_.find('"', at) - at);
      Check(Ort().RegisterCustomOpsLibrary_V2(options, library.c_str()));
    }
    static auto* env = Get<OrtEnv*>(Ort().CreateEnv, ORT_LOGGING_LEVEL_ERROR, "stand-in");
    int kind;
    const std::string folder = Get<const char*>(TRITONBACKEND_ModelRepository, model, &kind);
    session_ =
        Get<OrtSession*>(Ort().CreateSession, env, (folder + "/1/model.onnx").c_str(), options);
    inputs_ = Describe(Ort().SessionGetInputCount, Ort().SessionGetInputName,
                       Ort().SessionGetInputTypeInfo);
    outputs_ = Describe(Ort().SessionGetOutputCount, Ort().SessionGetOutputName,
                        Ort().SessionGetOutputTypeInfo);
  }

  // Runs the requests as one batch, and fills their responses.
  void Run(const std::vector<Handle>& requests, const std::vector<Handle>& responses) const {
    std::vector<int64_t> rows(requests.size());
    std::vector<Value> owned;
    std::vector<const OrtValue*> feeds;
    std::vector<const char*> feed_names, result_names;
    for (const Tensor& input : inputs_) {
      feeds.push_back(owned.emplace_back(Join(input, requests, rows)).get());
      feed_names.push_back(input.name.c_str());
    }
    for (const Tensor& output : outputs_) result_names.push_back(output.name.c_str());
    std::vector<OrtValue*> results(outputs_.size());
    Check(Ort().Run(session_, nullptr, feed_names.data(), feeds.data(), feeds.size(),
                    result_names.data(), results.size(), results.data()));
    for (size_t i = 0; i < results.size(); ++i) {
      Share(outputs_[i], Value(results[i], Ort().ReleaseValue), requests, responses, rows);
    }
  }

 private:
  template <typename Count, typename Name, typename Type>
  std::vector<Tensor> Describe(Count count, Name name, Type type) const {
    std::vector<Tensor> tensors;
    for (size_t i = 0; i < Get<size_t>(count, session_); ++i) {
      auto* info = Get<const OrtTensorTypeAndShapeInfo*>(Ort().CastTypeInfoToTensorInfo,
                                                         Get<OrtTypeInfo*>(type, session_, i));
      tensors.push_back({Get<char*>(name, session_, i, allocator_),
                         Get<ONNXTensorElementDataType>(Ort().GetTensorElementType, info),
                         Get<size_t>(Ort().GetDimensionsCount, info)});
    }
    return tensors;
  }

  // Returns one input of all requests as one tensor, and notes each request's count of rows.
  Value Join(const Tensor& tensor, const std::vector<Handle>& requests,
             std::vector<int64_t>& rows) const {
    std::string bytes;
    std::vector<int64_t> joined;
    for (size_t i = 0; i < requests.size(); ++i) {
      Handle input = Get<Handle>(TRITONBACKEND_RequestInput, requests[i], tensor.name.c_str());
      const int64_t* shape;
      uint32_t rank, buffers;
      Check(
          TRITONBACKEND_InputProperties(input, nullptr, nullptr, &shape, &rank, nullptr, &buffers));
      rows[i] = shape[0];
      if (i == 0) joined.assign(shape, shape + rank);
      if (i > 0) joined[0] += shape[0];
      for (uint32_t buffer = 0; buffer < buffers; ++buffer) {
        const void* data;
        uint64_t size;
        int memory = 0;
        int64_t device = 0;
        Check(TRITONBACKEND_InputBuffer(input, buffer, &data, &size, &memory, &device));
        bytes.append(static_cast<const char*>(data), size);
      }
    }
    Value value(Get<OrtValue*>(Ort().CreateTensorAsOrtValue, allocator_, joined.data(),
                               tensor.rank ? joined.size() : 0, tensor.type),
                Ort().ReleaseValue);
    if (Get<size_t>(Ort().GetTensorSizeInBytes, value.get()) != bytes.size()) {
      throw std::runtime_error(tensor.name + ": its data does not fit its shape");
    }
    std::memcpy(Get<void*>(Ort().GetTensorMutableData, value.get()), bytes.data(), bytes.size());
    return value;
  }

  // Gives each request its rows of one output: in its response, or as its sequence's next state.
  void Share(const Tensor& tensor, const Value& value, const std::vector<Handle>& requests,
             const std::vector<Handle>& responses, const std::vector<int64_t>& rows) const {
    auto* info = Get<OrtTensorTypeAndShapeInfo*>(Ort().GetTensorTypeAndShape, value.get());
    std::vector<int64_t> shape(Get<size_t>(Ort().GetDimensionsCount, info));
    Check(Ort().GetDimensions(info, shape.data(), shape.size()));
    Ort().ReleaseTensorTypeAndShapeInfo(info);
    if (shape.empty()) shape = {1};
    auto* from = static_cast<char*>(Get<void*>(Ort().GetTensorMutableData, value.get()));
    const char* name = tensor.name.c_str();
    const int type = kTritonType[tensor.type];
    const bool is_state = config_.find("\"output_name\":\"" + tensor.name + '"') != config_.npos;
    for (size_t i = 0; i < requests.size(); ++i) {
      if (requests.size() > 1) shape[0] = rows[i];
      uint64_t size = TRITONSERVER_DataTypeByteSize(type);
      for (int64_t length : shape) size *= length;
      Handle target;
      void* to;
      int memory = 0;
      int64_t device = 0;
      if (is_state) {
        Check(TRITONBACKEND_StateNew(&target, requests[i], name, type, shape.data(), shape.size()));
        Check(TRITONBACKEND_StateBuffer(target, &to, size, &memory, &device));
      } else {
        Check(TRITONBACKEND_ResponseOutput(responses[i], &target, name, type, shape.data(),
                                           shape.size()));
        Check(TRITONBACKEND_OutputBuffer(target, &to, size, &memory, &device));
      }
      std::memcpy(to, from, size);
      from += size;
      if (is_state) Check(TRITONBACKEND_StateUpdate(target));
    }
  }

  std::string config_;  // as JSON
  OrtAllocator* allocator_ = Get<OrtAllocator*>(Ort().GetAllocatorWithDefaultOptions);
  OrtSession* session_;
  std::vector<Tensor> inputs_, outputs_;
};

}  // namespace

// A model lives as long as the server's process.
extern "C" Handle TRITONBACKEND_ModelInstanceInitialize(Handle instance) try {
  auto* model = new Model(Get<Handle>(TRITONBACKEND_ModelInstanceModel, instance));
  return TRITONBACKEND_ModelInstanceSetState(instance, model);
} catch (const std::exception& error) {
  return TRITONSERVER_ErrorNew(kInternalError, error.what());
}

extern "C" Handle TRITONBACKEND_ModelInstanceExecute(Handle instance, Handle* first,
                                                     uint32_t count) {
  const std::vector<Handle> requests(first, first + count);
  std::vector<Handle> responses(count);
  Handle failure = nullptr;
  try {
    for (uint32_t i = 0; i < count; ++i) {
      Check(TRITONBACKEND_ResponseNew(&responses[i], requests[i]));
    }
    static_cast<Model*>(Get<void*>(TRITONBACKEND_ModelInstanceState, instance))
        ->Run(requests, responses);
    Check(TRITONBACKEND_ModelInstanceReportBatchStatistics(instance, count, 0, 0, 0, 0));
  } catch (const std::exception& error) {
    failure = TRITONSERVER_ErrorNew(kInternalError, error.what());
  }
  for (uint32_t i = 0; i < count; ++i) {
    TRITONBACKEND_ResponseSend(responses[i], kFinalResponse, failure);
    TRITONBACKEND_RequestRelease(requests[i], kReleaseAll);
  }
  return nullptr;
}
