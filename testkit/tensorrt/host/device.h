// Where the host keeps tensors: on the GPU, or for the emulator in memory that a sanitizer guards.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>

#ifdef HOST_ON_GPU

inline void Check(cudaError_t status) {
  if (status != cudaSuccess) throw std::logic_error(cudaGetErrorString(status));
}

inline void* Allocate(size_t bytes) {
  void* memory = nullptr;
  Check(cudaMalloc(&memory, bytes));
  return memory;
}

inline void Free(void* memory) { cudaFree(memory); }

inline void Copy(void* to, const void* from, size_t bytes) {
  Check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
  Check(cudaDeviceSynchronize());
}

// Under graph capture, which refuses allocation and synchronisation.
inline int Enqueue(const std::function<int(cudaStream_t)>& enqueue) {
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  const int status = enqueue(stream);
  Check(cudaStreamEndCapture(stream, &graph));
  Check(cudaGraphInstantiate(&executable, graph, 0));
  Check(cudaGraphLaunch(executable, stream));
  Check(cudaStreamSynchronize(stream));
  Check(cudaGraphExecDestroy(executable));
  Check(cudaGraphDestroy(graph));
  Check(cudaStreamDestroy(stream));
  return status;
}

#else

inline void* Allocate(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes)) throw std::bad_alloc();
  return memory;
}

inline void Free(void* memory) { std::free(memory); }
inline void Copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
inline int Enqueue(const std::function<int(cudaStream_t)>& enqueue) { return enqueue(nullptr); }

#endif

class Buffer {
 public:
  explicit Buffer(const std::string& content) : bytes_(content.size()), data_(Allocate(bytes_)) {
    if (bytes_) Copy(data_, content.data(), bytes_);
  }
  // All ones, which is NaN in every dtype: TensorRT zeroes neither outputs nor the workspace.
  explicit Buffer(size_t bytes) : Buffer(std::string(bytes, '\xff')) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { Free(data_); }

  void* data() const { return data_; }
  std::string Read() const {
    std::string content(bytes_, 0);
    if (bytes_) Copy(content.data(), data_, bytes_);
    return content;
  }

 private:
  size_t bytes_;
  void* data_;
};
