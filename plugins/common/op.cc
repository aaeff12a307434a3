#include "common/op.h"

#include <cfloat>
#include <cstdio>
#include <cstring>

namespace mhc {
namespace {

std::string Format(const char* format, double value) {
  char text[32];
  std::snprintf(text, sizeof text, format, value);
  return text;
}

std::string Text(int64_t value) { return Format("%.0f", static_cast<double>(value)); }

std::string Text(Shape shape) {
  std::string text;
  for (int64_t extent : shape) text.append(text.empty() ? "" : ", ").append(Text(extent));
  return text;
}

bool Match(int64_t a, int64_t b) { return a == b || a < 0 || b < 0; }

}  // namespace

const Op* FindOp(const char* name) {
  for (const Op& op : kOps) {
    if (std::strcmp(op.name, name) == 0) return &op;
  }
  return nullptr;
}

const char* DTypeName(DType dtype) {
  return dtype == DType::kFp32 ? "fp32" : dtype == DType::kBf16 ? "bf16" : "fp16";
}

std::string Namespace(Size size) {
  char text[48];
  std::snprintf(text, sizeof text, "mhc_m%d_h%d_%s", size.m, size.h, DTypeName(size.dtype));
  return text;
}

Error FindSize(const std::string& plugin_namespace, size_t* index) {
  for (*index = 0; *index < kSizes.size; ++*index) {
    if (Namespace(kSizes[*index]) == plugin_namespace) return {};
  }
  Error error = "This kernel library was built for ";
  for (Size size : kSizes) error.append(Namespace(size)).append(", ");
  return error.append("but the model needs ")
      .append(plugin_namespace)
      .append(" (M, H and dtype). Build one for it with `mhc-export kernels MODEL.onnx`.");
}

Error SetAttribute(const Attribute& attribute, double value, Recipe* recipe) {
  double low = -FLT_MAX, high = FLT_MAX;
  if (attribute.is_integer) {
    const bool rounds = attribute.field == offsetof(Recipe, sinkhorn_iters);
    low = rounds ? 1 : 0;
    high = rounds ? kMaxRounds : 1;
  }
  if (!(value >= low && value <= high)) {
    return Error("The attribute ")
        .append(attribute.name)
        .append(Format(" is %g", value))
        .append(Format(", outside %g", low))
        .append(Format(" to %g.", high));
  }
  void* field = reinterpret_cast<char*>(recipe) + attribute.field;
  if (attribute.is_integer) {
    *static_cast<int32_t*>(field) = static_cast<int32_t>(value);
  } else {
    *static_cast<float*>(field) = static_cast<float>(value);
  }
  return {};
}

double GetAttribute(const Attribute& attribute, const Recipe& recipe) {
  const void* field = reinterpret_cast<const char*>(&recipe) + attribute.field;
  if (attribute.is_integer) return *static_cast<const int32_t*>(field);
  return *static_cast<const float*>(field);
}

Error CheckShape(const Op& op, Size size, const Tensor& tensor, Shape shape, Shape first) {
  const bool tokens_known = first.size >= op.inputs[0].rank;
  const Shape tokens = tensor.has_tokens && tokens_known ? op.token_axes(first) : Shape{};
  const int64_t extents[] = {tensor.extents[0].at(size), tensor.extents[1].at(size)};
  bool fits = shape.size == tokens.size + tensor.rank;
  for (size_t axis = 0; fits && axis < shape.size; ++axis) {
    fits = Match(shape[axis], axis < tokens.size ? tokens[axis] : extents[axis - tokens.size]);
  }
  if (fits) return {};
  return Error(op.name)
      .append(" for ")
      .append(Namespace(size))
      .append(": ")
      .append(tensor.name)
      .append(" has shape [")
      .append(Text(shape))
      .append("], but must have [")
      .append(Text(tokens))
      .append(tokens.size ? ", " : "")
      .append(Text(Shape{extents, tensor.rank}))
      .append("].");
}

int64_t CountTokens(Shape token_axes) {
  int64_t count = 1;
  for (int64_t extent : token_axes) count *= extent;
  return count;
}

void Bind(const Tensor& tensor, const void* data, Call* call) {
  std::memcpy(reinterpret_cast<char*>(call) + tensor.field, &data, sizeof data);
}

}  // namespace mhc
