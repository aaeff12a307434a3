// Lets PyTorch's dispatcher reach the kernels with no Python on the way.
//
// This file knows no op. Python, which has their declarations, attaches an empty table to each,
// and handles every call that the table does not: it checks the call, builds the library, and adds
// a row that describes the tensors and names the kernel. Later calls that fit a row, with any
// token axes, are launched from here. So errors, gradients and fp64 are written once, in Python.
//
// torch's stable C++ interface would not serve: it can neither ask whether a tensor needs a
// gradient nor pass a call on below autograd. This file is built for each version of torch.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <vector>

#include "outputs.h"

namespace at {
// From ATen/Parallel.h, whose other declarations depend on how torch was built.
TORCH_API int get_num_threads();
}  // namespace at

// The entry points that a row calls: two of plugins/c/mhc.h, and one of torch's CUDA library.
struct MhcFunctions {
  const char* (*launch)(const void* kernel, int64_t tokens, const void* const* tensors,
                        int schedule, int threads, void* workspace, void* stream);
  size_t (*workspace_bytes)(const void* kernel, int64_t tokens);
  int32_t (*current_stream)(int32_t device, void** stream);
};

// What one input or output must be.
struct MhcLayout {
  int64_t dtype;       // fp32, bf16 or fp16, from 0
  int64_t has_tokens;  // any number of token axes come before `extents`
  int64_t rank;
  int64_t extents[2];
};

namespace {

using c10::DispatchKey;
using torch::jit::Stack;

constexpr c10::ScalarType kDTypes[] = {c10::kFloat, c10::kBFloat16, c10::kHalf};
constexpr int kAutoSchedule = -1;

// One kernel, and the calls that it serves.
struct Row {
  c10::Device device;
  std::vector<MhcLayout> inputs, outputs;  // the first input has token axes
  std::vector<double> attributes;
  const void* kernel;
  MhcFunctions functions;
  const Row* next;

  c10::IntArrayRef TokenAxes(const at::Tensor& first) const {
    return first.sizes().slice(0, first.dim() - inputs[0].rank);
  }

  bool Fits(const c10::IValue* arguments) const {
    const at::Tensor& first = arguments[0].toTensor();
    if (!first.defined() || first.dim() < inputs[0].rank) return false;
    for (const MhcLayout& layout : inputs) {
      const at::Tensor& tensor = arguments++->toTensor();
      const auto tokens = layout.has_tokens ? TokenAxes(first) : c10::IntArrayRef();
      if (!tensor.defined() || tensor.device() != device || tensor.layout() != c10::kStrided ||
          tensor.scalar_type() != kDTypes[layout.dtype] ||
          tensor.dim() != static_cast<int64_t>(tokens.size()) + layout.rank ||
          tensor.sizes().slice(0, tokens.size()) != tokens ||
          tensor.sizes().slice(tokens.size()) != c10::IntArrayRef(layout.extents, layout.rank)) {
        return false;
      }
    }
    for (double value : attributes) {
      const c10::IValue& given = *arguments++;
      if (value != (given.isInt() ? given.toInt() : given.toDouble())) return false;
    }
    return true;
  }
};

at::Tensor Allocate(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device) {
  if (!device.is_cpu()) return at::empty(shape, c10::dtype(dtype).device(device));
  return at::detail::empty_generic(shape, &mhc::torch_adapter::OutputAllocator::Get(),
                                   c10::DispatchKeySet(DispatchKey::CPU), dtype, std::nullopt);
}

// Runs the kernel, and replaces the `count` arguments at the top of the stack by its outputs.
void Launch(const Row& row, size_t count, Stack* stack) {
  c10::IValue* const arguments = &stack->end()[-count];
  c10::OptionalDeviceGuard guard;
  if (!row.device.is_cpu()) guard.reset_device(row.device);

  c10::SmallVector<const void*, 16> addresses;
  for (size_t i = 0; i < row.inputs.size(); ++i) {
    if (!arguments[i].toTensor().is_contiguous()) {
      arguments[i] = arguments[i].toTensor().contiguous();
    }
    addresses.push_back(arguments[i].toTensor().const_data_ptr());
  }
  const c10::IntArrayRef token_axes = row.TokenAxes(arguments[0].toTensor());
  const int64_t tokens = c10::multiply_integers(token_axes);
  c10::SmallVector<at::Tensor, 5> outputs;
  for (const MhcLayout& layout : row.outputs) {
    c10::SmallVector<int64_t, 6> shape(token_axes.begin(), token_axes.end());
    shape.append(layout.extents, layout.extents + layout.rank);
    outputs.push_back(Allocate(shape, kDTypes[layout.dtype], row.device));
    addresses.push_back(outputs.back().mutable_data_ptr());
  }

  at::Tensor workspace;
  void* stream = nullptr;
  if (!row.device.is_cpu()) {
    TORCH_CHECK(!row.functions.current_stream(row.device.index(), &stream), "No CUDA stream.");
    if (const int64_t bytes = row.functions.workspace_bytes(row.kernel, tokens)) {
      workspace = Allocate({bytes}, c10::kByte, row.device);
    }
  }
  const char* error = row.functions.launch(
      row.kernel, tokens, addresses.data(), kAutoSchedule, at::get_num_threads(),
      workspace.defined() ? workspace.mutable_data_ptr() : nullptr, stream);
  TORCH_CHECK(!error, error);

  stack->resize(stack->size() - count);
  for (at::Tensor& output : outputs) stack->emplace_back(std::move(output));
}

// An op's rows, newest first. They are never removed, so reading them needs no lock.
struct Table {
  const int* enabled;
  std::atomic<const Row*> rows{nullptr};
};

// Serves the keys CPU and CUDA.
class Kernel : public c10::OperatorKernel {
 public:
  explicit Kernel(const Table* table) : table_(table) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    for (const Row* row = *table_->enabled ? table_->rows.load() : nullptr; row; row = row->next) {
      if (row->Fits(&stack->end()[-count])) return Launch(*row, count, stack);
    }
    op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
  }

 private:
  const Table* table_;
};

// Serves their autograd keys. Python's kernel is called only if there is something to record.
void SkipAutograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!argument.isTensor()) break;
    const at::Tensor& tensor = argument.toTensor();
    if ((tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined()) {
      return op.callBoxedForDispatchKey(DispatchKey::Autograd, *stack);
    }
  }
  const at::AutoDispatchBelowAutograd below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace

#pragma GCC visibility push(default)

// Gives the op of this name ("mhc::pre") a table for good. Its rows count while `*enabled`.
extern "C" void* mhc_torch_attach(const char* name, const int* enabled) {
  auto* table = new Table{enabled};
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto serve = [&](DispatchKey key, c10::KernelFunction kernel) {
    new c10::RegistrationHandleRAII(dispatcher.registerImpl({name, ""}, key, std::move(kernel),
                                                            std::nullopt, nullptr, __FILE__));
  };
  for (DispatchKey key : {DispatchKey::CPU, DispatchKey::CUDA}) {
    serve(key, c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(table)));
  }
  if (dispatcher.findSchemaOrThrow(name, "").hasKernelForDispatchKey(DispatchKey::Autograd)) {
    for (DispatchKey key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
      serve(key, c10::KernelFunction::makeFromBoxedFunction<SkipAutograd>());
    }
  }
  return table;
}

// Adds a row. `gpu` is the index of a CUDA device, or -1 for the CPU. Calls must not overlap.
extern "C" void mhc_torch_add(void* attached, int gpu, const MhcLayout* layouts, int inputs,
                              int outputs, const double* attributes, int attribute_count,
                              const void* kernel, const MhcFunctions* functions) {
  auto* table = static_cast<Table*>(attached);
  table->rows = new Row{gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, gpu),
                        {layouts, layouts + inputs},
                        {layouts + inputs, layouts + inputs + outputs},
                        {attributes, attributes + attribute_count},
                        kernel,
                        *functions,
                        table->rows};
}

#pragma GCC visibility pop
