#include "tensorrt/fields.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <set>

namespace mhc::trt {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldType;

constexpr char kFormatName[] = "format";

// Reads a number through a copy, since stored fields need not be aligned.
template <class T>
double Load(const void* data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return static_cast<double>(value);
}

// Reads a field of any numeric type, since a float that was written as `2` arrives as an integer.
std::optional<double> Number(const PluginField& field) {
  if (!field.data || field.length != 1) return {};
  switch (field.type) {
    case PluginFieldType::kFLOAT32:
      return Load<float>(field.data);
    case PluginFieldType::kFLOAT64:
      return Load<double>(field.data);
    case PluginFieldType::kINT32:
      return Load<int32_t>(field.data);
    case PluginFieldType::kINT64:
      return Load<int64_t>(field.data);
    default:
      return {};
  }
}

Error ReadField(const Op& op, const std::string& name, const PluginField& field, Recipe* recipe) {
  const auto* attribute = std::find_if(op.attributes.begin(), op.attributes.end(),
                                       [&](const Attribute& own) { return name == own.name; });
  const bool is_format = name == kFormatName;
  if (!is_format && attribute == op.attributes.end()) return "There is no field " + name + ".";
  const std::optional<double> value = Number(field);
  if (!value) return "The field " + name + " must be one number.";
  if (is_format) {
    if (*value == kStoredFormat) return {};
    return "The engine was built by a later mhc-export. Use the library that it was built with.";
  }
  if (attribute->is_integer && *value != std::floor(*value)) {
    return "The field " + name + " must be a whole number.";
  }
  return SetAttribute(*attribute, *value, recipe);
}

}  // namespace

std::vector<PluginField> AttributeFields(const Op& op, const Recipe* recipe) {
  std::vector<PluginField> fields;
  for (const Attribute& attribute : op.attributes) {
    const char* data = recipe ? reinterpret_cast<const char*>(recipe) + attribute.field : nullptr;
    const auto type = attribute.is_integer ? PluginFieldType::kINT32 : PluginFieldType::kFLOAT32;
    fields.emplace_back(attribute.name, data, type, 1);
  }
  return fields;
}

std::vector<PluginField> StoredFields(const Op& op, const Recipe& recipe) {
  std::vector<PluginField> fields = AttributeFields(op, &recipe);
  fields.emplace(fields.begin(), kFormatName, &kStoredFormat, PluginFieldType::kINT32, 1);
  return fields;
}

Error ReadFields(const Op& op, Span<PluginField> fields, Recipe* recipe) {
  std::set<std::string> seen;
  for (const PluginField& field : fields) {
    const std::string name = field.name ? field.name : "without a name";
    if (!seen.insert(name).second) return "The field " + name + " is given twice.";
    if (Error error = ReadField(op, name, field, recipe); !error.empty()) return error;
  }
  for (const Attribute& attribute : op.attributes) {
    if (!seen.count(attribute.name)) return Error("The field ") + attribute.name + " is missing.";
  }
  return {};
}

}  // namespace mhc::trt
