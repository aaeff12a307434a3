// TensorRT's symbolic extents, as far as a plugin that only copies them and makes constants needs.
#pragma once

#include <NvInferRuntime.h>

#include <cstdlib>
#include <deque>

// An extent whose `value` the plugin sees only if it is `constant`.
class Extent final : public nvinfer1::IDimensionExpr {
 public:
  Extent(int64_t value, bool constant) {
    state_.value = value;
    state_.constant = constant;
    mImpl = &state_;
  }
  int64_t value() const { return state_.value; }

 private:
  struct : nvinfer1::apiv::VDimensionExpr {
    bool isConstant() const override { return constant; }
    int64_t getConstantValue() const override { return constant ? value : INT64_MIN; }
    bool isSizeTensor() const override { return false; }
    int64_t value;
    bool constant;
  } state_;
};

class Extents final : public nvinfer1::IExprBuilder {
 public:
  Extents() { mImpl = &state_; }
  const Extent* Add(int64_t value, bool constant) {
    return &state_.made.emplace_back(value, constant);
  }

 private:
  using Expr = nvinfer1::IDimensionExpr;
  struct : nvinfer1::apiv::VExprBuilder {
    const Expr* constant(int64_t value) override { return &made.emplace_back(value, true); }
    const Expr* operation(nvinfer1::DimensionOperation, const Expr&, const Expr&) override {
      std::abort();
    }
    const Expr* declareSizeTensor(int32_t, const Expr&, const Expr&) override { std::abort(); }
    std::deque<Extent> made;
  } state_;
};
