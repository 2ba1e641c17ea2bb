// One autograd kernel for all ops. Each op says only what it saves, and its rule.
#pragma once
#include "ops/common/checks.h"

namespace metaltile {

// What an op's gradient rule is given. Arguments and outputs go by their names in the schema.
class Backward {
 public:
  virtual ~Backward() = default;
  // The op's name, without the namespace.
  virtual std::string_view op() const = 0;
  // An argument that is no tensor, or a tensor that was saved.
  virtual const c10::IValue& operator[](std::string_view name) const = 0;
  // Of any tensor argument.
  virtual Shape shape(std::string_view name) const = 0;
  virtual ScalarType dtype(std::string_view name) const = 0;
  // None for an output that the loss does not depend on.
  virtual c10::IValue grad(size_t output = 0) const = 0;
  // `item` counts within a list of tensors.
  virtual bool needs(std::string_view name, size_t item = 0) const = 0;
  // Torch sums the gradient over broadcast dimensions, and converts it to the argument's dtype.
  virtual void set(std::string_view name, const c10::IValue& gradient, size_t item = 0) = 0;
};

struct Gradient {
  std::vector<std::string> saves;
  void (*rule)(Backward&) = nullptr;
  // Optional: given a call's arguments, it changes the list of tensors to save.
  void (*revise_saves)(c10::ArrayRef<c10::IValue>, std::vector<std::string>&) = nullptr;
  // In place of a rule: when a gradient is wanted, the op's overload `composed` runs instead.
  bool by_composition = false;
  // Optional, with neither: the error of a call that wants a gradient.
  std::string refusal = {};
};

// Calls one of our ops through the dispatcher, so that torch.compile can trace a rule.
torch::jit::Stack call_op(std::string_view name, torch::jit::Stack arguments);

// If the error is an inner op's refusal of torch.func, raises it in the name of this schema's op.
void claim_refusal(std::string_view schema, const c10::Error& error);

torch::CppFunction autograd_kernel(Gradient gradient);

} // namespace metaltile
