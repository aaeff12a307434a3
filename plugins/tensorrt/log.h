// How failures leave the library: as a message to TensorRT's logger, and never as an exception.
#pragma once

#include <NvInferRuntime.h>

#include <exception>

#include "common/op.h"

namespace mhc::trt {

void SetLoggerFinder(nvinfer1::ILoggerFinder* finder) noexcept;

// To standard error if TensorRT has given no logger, as when the creators register themselves.
void LogError(const char* message) noexcept;

// Runs `step`, which returns an `Error`, and gives TensorRT's status for it: 0 is success.
template <class Step>
int32_t Attempt(Step step) noexcept {
  try {
    const Error error = step();
    if (error.empty()) return 0;
    LogError(error.c_str());
  } catch (const std::exception& error) {
    LogError(error.what());
  }
  return -1;
}

}  // namespace mhc::trt
