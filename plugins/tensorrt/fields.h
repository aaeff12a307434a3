// Converts a `Recipe` to and from TensorRT's plugin fields, as an ONNX node or an engine has them.
#pragma once

#include <NvInferRuntime.h>

#include <vector>

#include "common/op.h"

namespace mhc::trt {

// Engines store the op's attributes under their own names, and this number as "format".
inline constexpr int32_t kStoredFormat = 1;

// Returns a field for each attribute. They point into `recipe`, or hold no data if that is null.
std::vector<nvinfer1::PluginField> AttributeFields(const Op& op, const Recipe* recipe);

// Returns the fields that an engine stores. They point into `recipe`.
std::vector<nvinfer1::PluginField> StoredFields(const Op& op, const Recipe& recipe);

// Fills `recipe` from `fields`, which must give each attribute once, as one number. There are no
// defaults: they would be wrong for most models.
Error ReadFields(const Op& op, Span<nvinfer1::PluginField> fields, Recipe* recipe);

}  // namespace mhc::trt
