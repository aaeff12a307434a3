#include "tensorrt/log.h"

#include <atomic>
#include <cstdio>

namespace mhc::trt {
namespace {

std::atomic<nvinfer1::ILoggerFinder*> logger_finder;

}  // namespace

void SetLoggerFinder(nvinfer1::ILoggerFinder* finder) noexcept { logger_finder = finder; }

void Log(const char* message, nvinfer1::ILogger::Severity severity) noexcept {
  try {
    nvinfer1::ILoggerFinder* finder = logger_finder;
    if (nvinfer1::ILogger* logger = finder ? finder->findLogger() : nullptr) {
      return logger->log(severity, message);
    }
  } catch (...) {  // findLogger may throw, and the message must still be seen
  }
  std::fprintf(stderr, "mhc: %s\n", message);
}

}  // namespace mhc::trt
