// The few CUDA calls that must mean something for ONNX Runtime's CUDA provider to start and run.
//
// There is one sm_90 device, whose memory is the host's. The provider's own kernels are counted
// and not run. Calls that a real device refuses while a graph is captured are refused here too.
// rig.py adds a function that returns 0, which is success, for every other symbol.
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kSuccess = 0, kOutOfMemory = 2, kRefusedInCapture = 900;
constexpr int kHostToDevice = 1, kDeviceToHost = 2;
constexpr size_t kMemory = size_t{80} << 30;
constexpr int kProcessors = 132, kMajor = 9;

// `counts` in rig.py reads these, in this order.
struct Counts {
  int64_t kernels, bytes_to_device, bytes_to_host, captures, replays;
} counts;
bool capturing;

int Handle(void** handle) {
  *handle = std::malloc(1);
  return kSuccess;
}

int Allocate(void** memory, size_t bytes) {
  if (capturing) return kRefusedInCapture;
  *memory = std::aligned_alloc(256, (bytes / 256 + 1) * 256);
  return *memory ? kSuccess : kOutOfMemory;
}

int Release(void* memory) {
  std::free(memory);
  return kSuccess;
}

int Copy(void* to, const void* from, size_t bytes, int kind) {
  if (kind == kHostToDevice) counts.bytes_to_device += bytes;
  if (kind == kDeviceToHost) counts.bytes_to_host += bytes;
  if (bytes) std::memmove(to, from, bytes);
  return kSuccess;
}

int Launch() {
  ++counts.kernels;
  return kSuccess;
}

int Wait() { return capturing ? kRefusedInCapture : kSuccess; }

template <class T>
int Answer(T* place, T value) {
  *place = value;
  return kSuccess;
}

// The runtime and the driver number their attributes alike.
int Attribute(int* value, int attribute) {
  constexpr int kCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76, kMostShared = 97;
  if (attribute == kMostShared) return Answer(value, 227 << 10);
  if (attribute == kCapabilityMajor) return Answer(value, kMajor);
  if (attribute == kCapabilityMinor) return Answer(value, 0);
  return Answer(value, attribute == kCount ? kProcessors : 1024);
}

// The start of cudaDeviceProp. CUDA 13 dropped two fields, of which the first left padding.
struct Properties {
  char name[256], identity[32];
  size_t memory, shared_memory;
  int registers, warp;
  size_t pitch;
  int threads, block[3], grid[3], clock;
  size_t constant_memory;
  int major, minor;
  size_t texture_alignments[2];
#if RUNTIME_MAJOR < 13
  int overlaps;
#endif
  int processors;
};

int Describe(Properties* device) {
  *device = {"Stand-in",       {},
             kMemory,          48 << 10,
             1 << 16,          32,
             size_t{1} << 31,  1024,
             {1024, 1024, 64}, {INT32_MAX, 65535, 65535}};
  device->major = kMajor;
  device->processors = kProcessors;
  return kSuccess;
}

}  // namespace

extern "C" {

Counts* StandInCounts() { return &counts; }

// The driver.
int cuDriverGetVersion(int* version) {
  const char* chosen = std::getenv("MHC_STAND_IN_DRIVER");
  return Answer(version, chosen ? std::atoi(chosen) : 13020);
}
int cuDeviceGetCount(int* count) { return Answer(count, 1); }
int cuDeviceGet(int* device, int ordinal) { return Answer(device, ordinal); }
int cuDeviceGetAttribute(int* value, int attribute, int) { return Attribute(value, attribute); }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return Answer(bytes, kMemory); }
int cuCtxGetCurrent(void** context) { return Answer<void*>(context, &counts); }

// The device.
int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int* version) { return Answer(version, RUNTIME_MAJOR * 1000); }
int cudaGetDeviceCount(int* count) { return Answer(count, 1); }
int cudaGetDevice(int* device) { return Answer(device, 0); }
int cudaDeviceGetAttribute(int* value, int attribute, int) { return Attribute(value, attribute); }
int cudaGetDeviceProperties(Properties* device, int) { return Describe(device); }
int cudaGetDeviceProperties_v2(Properties* device, int) { return Describe(device); }
const char* cudaGetErrorName(int) { return "cudaErrorStandIn"; }
const char* cudaGetErrorString(int error) {
  return error == kRefusedInCapture ? "not permitted while a graph is captured" : "no memory";
}

// Memory.
int cudaMemGetInfo(size_t* free, size_t* total) { return Answer(free, *total = kMemory); }
int cudaMalloc(void** memory, size_t bytes) { return Allocate(memory, bytes); }
int cudaMallocHost(void** memory, size_t bytes) { return Allocate(memory, bytes); }
int cudaHostAlloc(void** memory, size_t bytes, unsigned) { return Allocate(memory, bytes); }
int cudaFree(void* memory) { return Release(memory); }
int cudaFreeHost(void* memory) { return Release(memory); }
int cudaMemcpy(void* to, const void* from, size_t bytes, int kind) {
  return capturing ? kRefusedInCapture : Copy(to, from, bytes, kind);
}
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void*) {
  return Copy(to, from, bytes, kind);
}

// Streams, kernels and graphs.
int cudaStreamCreate(void** stream) { return Handle(stream); }
int cudaStreamCreateWithFlags(void** stream, unsigned) { return Handle(stream); }
int cudaStreamCreateWithPriority(void** stream, unsigned, int) { return Handle(stream); }
int cudaEventCreate(void** event) { return Handle(event); }
int cudaEventCreateWithFlags(void** event, unsigned) { return Handle(event); }
int cudaStreamSynchronize(void*) { return Wait(); }
int cudaDeviceSynchronize() { return Wait(); }
int cudaLaunchHostFunc(void*, void (*function)(void*), void* data) {
  function(data);
  return kSuccess;
}
int __cudaPushCallConfiguration() { return Launch(); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return Answer(blocks, 1); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  return Answer(blocks, 1);
}
int cudaFuncGetAttributes(size_t* static_shared_bytes) {
  return Answer<size_t>(static_shared_bytes, 0);
}
int cudaEventElapsedTime(float* milliseconds) { return Answer(milliseconds, 1.0f); }
int cudaEventSynchronize(void*) { return Wait(); }
int cudaLaunchKernelExC() { return Launch(); }
int cudaStreamBeginCapture(void*, int) { return Answer(&capturing, true); }
int cudaStreamIsCapturing(void*, int* status) { return Answer<int>(status, capturing); }
int cudaStreamEndCapture(void*, void** graph) {
  capturing = false;
  ++counts.captures;
  return Handle(graph);
}
int cudaGraphInstantiate(void** executable) { return Handle(executable); }
int cudaGraphLaunch(void*, void*) { return Answer(&counts.replays, counts.replays + 1); }

// The libraries on top.
int cublasCreate_v2(void** handle) { return Handle(handle); }
int cublasLtCreate(void** handle) { return Handle(handle); }
int cudnnCreate(void** handle) { return Handle(handle); }
size_t cudnnGetVersion() { return 91000; }

}  // extern "C"
