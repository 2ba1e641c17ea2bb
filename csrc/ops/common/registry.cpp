#include "ops/common/registry.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/common/memory.h"

namespace metaltile {
namespace {

using c10::DispatchKey;

void refuse_none_in(const c10::FunctionSchema& schema, size_t position) {
  TORCH_CHECK(false, schema.name().substr(schema.name().rfind(':') + 1), ": ",
              schema.arguments()[position].name(), " must be a tensor, but is None");
}

// A call whose every tensor is None has no device, and so ends here too.
void no_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool required = op.schema().arguments()[i].type()->kind() == c10::TypeKind::TensorType;
    if (required && !arguments[i].toTensor().defined()) refuse_none_in(op.schema(), i);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, op.schema().name(), " runs on dense mps, cuda and cpu tensors, but got ",
      keys.highestPriorityTypeId(),
      " ones. torch.library.register_kernel can supply an implementation for another device.");
}

// For an op that writes to its arguments. Torch's own handling of lazily negated views expects such
// an op to write to one tensor and return it, and crashes on one that returns nothing.
void with_negated_views(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::vector<std::pair<Tensor, Tensor>> copies_back;
  auto argument = op.schema().arguments().begin();
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    const bool written = argument++->alias_info();
    if (value->isTensor() && value->toTensor().defined() && value->toTensor().is_neg()) {
      const Tensor resolved = value->toTensor().resolve_neg();
      if (written) copies_back.emplace_back(value->toTensor(), resolved);
      *value = resolved;
    }
    if (value->isTensorList()) {
      c10::List<Tensor> resolved;
      for (const Tensor& item : value->toTensorVector()) resolved.push_back(item.resolve_neg());
      *value = resolved;
    }
  }
  op.callBoxed(stack);
  for (const auto& [view, resolved] : copies_back) copy_into(view, resolved);
}

struct Autocast : c10::OperatorKernel {
  Autocast(c10::DeviceType device, std::vector<std::string> except,
           std::optional<ScalarType> fixed_dtype = {})
      : device(device), except(std::move(except)), fixed_dtype(fixed_dtype) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard inside(
        at::autocast::get_autocast_dispatch_key_from_device_type(device));
    const ScalarType dtype = fixed_dtype.value_or(at::autocast::get_autocast_dtype(device));
    auto value = stack->end() - op.schema().arguments().size();
    for (const c10::Argument& argument : op.schema().arguments()) {
      if (std::find(except.begin(), except.end(), argument.name()) == except.end()) {
        *value = cast(*value, dtype);
      }
      ++value;
    }
    op.callBoxed(stack);
  }

  c10::IValue cast(const c10::IValue& value, ScalarType dtype) const {
    if (value.isTensor()) {
      const Tensor& tensor = value.toTensor();
      if (!at::autocast::is_eligible(tensor, device) || tensor.scalar_type() == dtype) return value;
      // Converted as it is, an expanded mask would take memory for every score.
      const Tensor stored = unexpanded(tensor);
      const Tensor converted = at::autocast::cached_cast(dtype, stored, device);
      return stored.is_same(tensor) ? converted : converted.expand_symint(tensor.sym_sizes());
    }
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) list.push_back(cast(item, dtype));
    return list;
  }

  const c10::DeviceType device;
  const std::vector<std::string> except;
  const std::optional<ScalarType> fixed_dtype;
};

} // namespace

void Registry::define(const std::string& schema,
                      const std::function<torch::CppFunction()>& make_kernel,
                      torch::CppFunction autograd) {
  const std::string name = schema.substr(0, schema.find('('));
  library_.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  for (DispatchKey key :
       {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::MPS, DispatchKey::Meta}) {
    library_.impl(name.c_str(), key, make_kernel());
  }
  library_.impl(name.c_str(), DispatchKey::CompositeExplicitAutograd,
                torch::CppFunction::makeFromBoxedFunction<&no_kernel>());
  library_.impl(name.c_str(), DispatchKey::Autograd, std::move(autograd));
  if (schema.find('!') != std::string::npos && !name.ends_with(".out")) accept_negated_views(name);
}

torch::CppFunction Registry::not_differentiable() {
  return torch::autograd::autogradNotImplementedFallback();
}

void Registry::refuse_none(const std::string& schema, size_t position) {
  refuse_none_in(torch::schema(schema.c_str()), position);
}

void Registry::autocast(const std::string& name, std::vector<std::string> except) {
  for (c10::DeviceType device : {c10::kCPU, c10::kCUDA, c10::kMPS}) {
    library_.impl(
        name.c_str(), at::autocast::get_autocast_dispatch_key_from_device_type(device),
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Autocast>(device, except)));
  }
}

void Registry::autocast_like(const std::string& name, const c10::OperatorName& namesake) {
  const auto theirs = c10::Dispatcher::singleton().findSchema(namesake);
  for (c10::DeviceType device : {c10::kCPU, c10::kCUDA, c10::kMPS}) {
    const DispatchKey key = at::autocast::get_autocast_dispatch_key_from_device_type(device);
    if (!theirs || !theirs->hasKernelForDispatchKey(key)) continue;
    library_.impl(name.c_str(), key,
                  torch::CppFunction::makeFromBoxedFunctor(
                      std::make_unique<Autocast>(device, std::vector<std::string>(), at::kFloat)));
  }
}

void Registry::accept_negated_views(const std::string& out_overload) {
  library_.impl(out_overload.c_str(), DispatchKey::Negative,
                torch::CppFunction::makeFromBoxedFunction<&with_negated_views>());
}

} // namespace metaltile
