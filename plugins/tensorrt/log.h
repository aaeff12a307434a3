// Reports failures to TensorRT's logger, so that no exception leaves the library.
#pragma once

#include <NvInferRuntime.h>

#include <exception>

#include "common/op.h"

namespace mhc::trt {

void SetLoggerFinder(nvinfer1::ILoggerFinder* finder) noexcept;

// Writes to TensorRT's logger, or to standard error if it has given none, as when the creators
// register themselves.
void Log(const char* message,
         nvinfer1::ILogger::Severity severity = nvinfer1::ILogger::Severity::kERROR) noexcept;

// Runs `step`, which returns an `Error`, and gives TensorRT's status for it: 0 is success.
template <class Step>
int32_t Attempt(Step step) noexcept {
  try {
    const Error error = step();
    if (error.empty()) return 0;
    Log(error.c_str());
  } catch (const std::exception& error) {
    Log(error.what());
  }
  return -1;
}

}  // namespace mhc::trt
