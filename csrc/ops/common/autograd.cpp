#include "ops/common/autograd.h"

#include <ATen/FuncTorchTLS.h>
#include <torch/csrc/autograd/custom_function.h>

#include <deque>
#include <mutex>

namespace metaltile {
namespace {

using c10::IValue;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

template <typename F>
void for_each_tensor(const IValue& value, F f) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) f(value.toTensor());
  } else if (value.isTensorList()) {
    for (const IValue& item : value.toListRef()) f(item.toTensor());
  }
}

std::string_view short_name(const c10::OperatorHandle& op) {
  const std::string_view name = op.schema().name();
  return name.substr(name.find("::") + 2);
}

// The arguments and then the outputs are numbered as one list.
size_t position_of(const c10::FunctionSchema& schema, std::string_view name) {
  size_t position = 0;
  for (const auto* list : {&schema.arguments(), &schema.returns()}) {
    for (const c10::Argument& argument : *list) {
      if (argument.name() == name) return position;
      ++position;
    }
  }
  TORCH_INTERNAL_ASSERT(false, schema.name(), " has nothing called ", name);
}

// What a graph node keeps of a call, apart from its tensors.
struct Record {
  c10::OperatorHandle op;
  const Gradient& gradient;
};

// Saved data must be plain values for compiled autograd, so a node names its op by number.
std::mutex records_mutex;
std::deque<Record> records;

int64_t number_of(const c10::OperatorHandle& op, const Gradient& gradient) {
  std::lock_guard lock(records_mutex);
  const auto found = std::find_if(records.begin(), records.end(), [&](const Record& record) {
    return &record.gradient == &gradient;
  });
  const int64_t number = found - records.begin();
  if (found == records.end()) records.push_back({op, gradient});
  return number;
}

const Record& record_numbered(int64_t number) {
  std::lock_guard lock(records_mutex);
  return records[number];
}

class Context : public Backward {
 public:
  Context(AutogradContext* ctx, const variable_list& grads)
      : ctx_(ctx),
        grads_(grads),
        record_(record_numbered(ctx->saved_data["op"].toInt())),
        values_(ctx->saved_data["values"].toTupleRef().elements().vec()),
        first_input_(ctx->saved_data["first_input"].toIntVector()),
        gradients(first_input_.back() + 1) {
    values_.resize(values_.size() + grads.size());
    const variable_list saved = ctx->get_saved_variables();
    auto next = saved.begin();
    for (const size_t i : ctx->saved_data["saved"].toIntVector()) {
      const bool is_argument = i + 1 < first_input_.size();
      const int64_t count = is_argument ? first_input_[i + 1] - first_input_[i] : 1;
      const bool is_list =
          is_argument && schema().arguments()[i].type()->kind() == c10::TypeKind::ListType;
      if (count > 0)
        values_[i] = is_list ? IValue(variable_list(next, next + count)) : IValue(*next);
      next += count;
    }
  }

  void apply_rule() { record_.gradient.rule(*this); }

  std::string_view op() const override { return short_name(record_.op); }
  const IValue& operator[](std::string_view name) const override { return values_[position(name)]; }
  Shape shape(std::string_view name) const override {
    const IValue& value = (*this)[name];
    if (value.isTensor()) return Shape(value.toTensor().sym_sizes());
    const auto sizes = value.toTupleRef().elements()[0].toSymIntVector();
    return Shape(sizes.begin(), sizes.end());
  }
  ScalarType dtype(std::string_view name) const override {
    const IValue& value = (*this)[name];
    return value.isTensor() ? value.toTensor().scalar_type()
                            : value.toTupleRef().elements()[1].toScalarType();
  }
  IValue grad(size_t output) const override {
    return grads_[output].defined() ? IValue(grads_[output]) : IValue();
  }
  bool needs(std::string_view name, size_t item) const override {
    const size_t i = position(name);
    const int64_t input = first_input_[i] + item;
    return input < first_input_[i + 1] && ctx_->needs_input_grad(input);
  }
  void set(std::string_view name, const IValue& gradient, size_t item) override {
    if (needs(name, item) && gradient.isTensor()) {
      gradients[first_input_[position(name)] + item] = gradient.toTensor();
    }
  }

 private:
  const c10::FunctionSchema& schema() const { return record_.op.schema(); }
  size_t position(std::string_view name) const { return position_of(schema(), name); }

  AutogradContext* ctx_;
  const variable_list& grads_;
  const Record& record_;
  std::vector<IValue> values_;
  std::vector<int64_t> first_input_; // of each argument among the tensors, and then their count

 public:
  variable_list gradients; // one for each tensor, and an undefined one for the `Forward`
};

struct Forward {
  const c10::OperatorHandle& op;
  const Gradient& gradient;
  c10::DispatchKeySet keys;
  Stack arguments;
};

void redispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// Keeps only a tensor's shape and dtype, so that the graph does not hold on to its memory.
IValue without_tensors(const IValue& value) {
  if (value.isTensorList()) return {};
  if (!value.isTensor()) return value;
  const Tensor& tensor = value.toTensor();
  if (!tensor.defined()) return {};
  return c10::ivalue::Tuple::create(tensor.sym_sizes(), tensor.scalar_type());
}

} // namespace

// Outside the unnamed namespace, since its name shows as a tensor's `grad_fn`.
struct Fused : torch::autograd::Function<Fused> {
  static variable_list forward(AutogradContext* ctx, at::TensorList, const Forward* call) {
    Stack outputs = call->arguments;
    redispatch(call->op, call->keys, &outputs);

    std::vector<IValue> values;
    std::vector<int64_t> first_input = {0};
    for (const IValue& argument : call->arguments) {
      values.push_back(without_tensors(argument));
      first_input.push_back(first_input.back());
      for_each_tensor(argument, [&](const Tensor&) { ++first_input.back(); });
    }
    variable_list saved, results;
    std::vector<std::string> names = call->gradient.saves;
    if (call->gradient.revise_saves) call->gradient.revise_saves(call->arguments, names);
    std::vector<int64_t> positions;
    for (const std::string& name : names) {
      const size_t i = position_of(call->op.schema(), name), count = call->arguments.size();
      positions.push_back(i);
      for_each_tensor(i < count ? call->arguments[i] : outputs[i - count],
                      [&](const Tensor& tensor) { saved.push_back(tensor); });
    }
    ctx->save_for_backward(std::move(saved));
    ctx->saved_data["op"] = number_of(call->op, call->gradient);
    ctx->saved_data["values"] = c10::ivalue::Tuple::create(std::move(values));
    ctx->saved_data["first_input"] = first_input;
    ctx->saved_data["saved"] = positions;
    ctx->set_materialize_grads(false);
    for (IValue& output : outputs) results.push_back(std::move(output).toTensor());
    return results;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    Context context(ctx, grads);
    const auto is_defined = [](const Tensor& grad) { return grad.defined(); };
    if (std::any_of(grads.begin(), grads.end(), is_defined)) context.apply_rule();
    return std::move(context.gradients);
  }
};

namespace {

constexpr std::string_view NO_TORCH_FUNC =
    ": torch.func cannot differentiate this op; use torch.autograd.grad, or the op's mt.reference";

// Torch refuses a C++ autograd function under torch.func, without saying whose it is.
void refuse_torch_func(std::string_view name) {
  try {
    if (const auto& transforms = at::functorch::functorchTLSAccessor())
      transforms->checkSupportsCppAutogradFunction();
  } catch (const c10::Error&) {
    TORCH_CHECK_NOT_IMPLEMENTED(false, name, NO_TORCH_FUNC);
  }
}

struct Kernel : c10::OperatorKernel {
  explicit Kernel(Gradient gradient) : gradient(std::move(gradient)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const c10::ArrayRef<IValue> arguments = torch::jit::last(*stack, count);
    bool wanted = false;
    for (const IValue& argument : arguments) {
      for_each_tensor(argument, [&](const Tensor& tensor) {
        wanted = wanted || tensor.requires_grad();
        TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(0).defined(), short_name(op),
                                    ": forward-mode gradients are not supported");
      });
    }
    if (!wanted || !at::GradMode::is_enabled()) return redispatch(op, keys, stack);
    if (gradient.by_composition) {
      auto& dispatcher = c10::Dispatcher::singleton();
      return dispatcher.findSchemaOrThrow(op.schema().name().c_str(), "composed").callBoxed(stack);
    }
    TORCH_CHECK(gradient.refusal.empty(), gradient.refusal);
    TORCH_CHECK(gradient.rule, short_name(op),
                op.schema().overload_name() == "out" ? ": out=" : ": this op",
                " has no gradient, but an argument requires one; call it under torch.no_grad()");

    refuse_torch_func(short_name(op));
    const Forward call{op, gradient, keys, arguments.vec()};
    torch::jit::drop(*stack, count);
    variable_list inputs;
    for (const IValue& argument : call.arguments) {
      for_each_tensor(argument, [&](const Tensor& tensor) { inputs.push_back(tensor); });
    }
    for (Tensor& output : Fused::apply(at::TensorList(inputs), &call)) {
      stack->emplace_back(std::move(output));
    }
  }

  const Gradient gradient;
};

} // namespace

void claim_refusal(std::string_view schema, const c10::Error& error) {
  if (error.msg().find(NO_TORCH_FUNC) != std::string::npos)
    refuse_torch_func(schema.substr(0, schema.find_first_of(".(")));
}

Stack call_op(std::string_view name, Stack arguments) {
  const std::string full_name = c10::str("metaltile::", name);
  c10::Dispatcher::singleton().findSchemaOrThrow(full_name.c_str(), "").callBoxed(arguments);
  return arguments;
}

torch::CppFunction autograd_kernel(Gradient gradient) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(gradient)));
}

} // namespace metaltile
