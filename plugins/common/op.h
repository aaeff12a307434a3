// What every adapter needs to turn a framework's tensors and attributes into a `Call`.
// The tables are generated from mhc_export/spec.py.
#pragma once

#include <string>

#include "kernels/call.h"

namespace mhc {

template <class T>
struct Span {
  const T* data = nullptr;
  size_t size = 0;

  constexpr Span() = default;
  constexpr Span(const T* first, size_t count) : data(first), size(count) {}
  template <size_t N>
  constexpr Span(const T (&array)[N]) : data(array), size(N) {}
  constexpr const T* begin() const { return data; }
  constexpr const T* end() const { return data + size; }
  constexpr const T& operator[](size_t index) const { return data[index]; }
};

// A negative extent is one that is not known yet, and matches any other.
using Shape = Span<int64_t>;

// The length of an axis, as a polynomial in M and H.
struct Extent {
  int32_t constant, m, m_m, h, m_h;

  constexpr int64_t at(Size size) const {
    return constant + (m + m_m * size.m) * size.m + int64_t{h + m_h * size.m} * size.h;
  }
};

// An input or output of an op.
struct Tensor {
  const char* name;
  size_t field;     // the offset of its pointer in `Call`
  bool is_stream;   // it has the streams' dtype; all others are fp32
  bool has_tokens;  // any number of token axes come before `extents`
  size_t rank;      // not counting token axes
  Extent extents[2];

  constexpr DType dtype(Size size) const { return is_stream ? size.dtype : DType::kFp32; }
};

struct Attribute {
  const char* name;
  size_t field;  // its offset in `Recipe`
  bool is_integer;
};

struct Op {
  const char* name;
  Variant variant;
  Span<Tensor> inputs;  // the first one always has token axes
  Span<Tensor> outputs;
  Span<Attribute> attributes;

  // Returns the token axes, given the shape of the first input, which has passed CheckShape.
  constexpr Shape token_axes(Shape first) const {
    return {first.data, first.size - inputs[0].rank};
  }
};

extern const Span<Op> kOps;
extern const Span<Size> kSizes;  // in the order of every table of kernels
extern const Recipe kDefaultRecipe;
extern const int32_t kMaxRounds;

// A message for the user. It is empty if nothing failed.
using Error = std::string;

const Op* FindOp(const char* name);  // null if the library lacks it
const char* DTypeName(DType dtype);  // "bf16"
std::string Namespace(Size size);    // "mhc_m4_h4096_bf16": a node's plugin_namespace

// Finds the index in kSizes of the size with this namespace.
Error FindSize(const std::string& plugin_namespace, size_t* index);

// Refuses values that are not finite, or out of the attribute's range.
Error SetAttribute(const Attribute& attribute, double value, Recipe* recipe);
double GetAttribute(const Attribute& attribute, const Recipe& recipe);

// Refuses a `shape` that `tensor` cannot have, given the shape of the op's first input.
Error CheckShape(const Op& op, Size size, const Tensor& tensor, Shape shape, Shape first);

int64_t CountTokens(Shape token_axes);

// Sets the tensor's pointer in `call`.
void Bind(const Tensor& tensor, const void* data, Call* call);

}  // namespace mhc
