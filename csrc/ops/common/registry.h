// Defines ops. One function serves every device, and is its own fake implementation.
#pragma once
#include "ops/common/autograd.h"

namespace metaltile {

class Registry {
 public:
  explicit Registry(torch::Library& library) : library_(library) {}

  // Without a gradient rule, the op raises when a gradient is asked of it.
  template <typename F>
  void op(const std::string& schema, F function, Gradient gradient = {}) {
    define(schema, [&] { return kernel(schema, function); }, autograd_kernel(std::move(gradient)));
  }

  // An op that gradient rules call. Differentiating through it, for a second derivative, raises.
  template <typename F>
  void backward_op(const std::string& schema, F function) {
    define(schema, [&] { return kernel(schema, function); }, not_differentiable());
  }

  // An op that only calls other ops, and so needs no rule and no fake implementation.
  template <typename F>
  void composite(const std::string& schema, F function) {
    library_.def(schema.c_str(), kernel(schema, function), {at::Tag::pt2_compliant_tag});
  }

  // An op whose kernel is for inference. When a gradient is wanted, `composed` computes the same
  // from ops that have one.
  template <typename F, typename G>
  void inference_op(const std::string& schema, F function, G composed) {
    op(schema, function, {.by_composition = true});
    composite(std::string(schema).insert(schema.find('('), ".composed"), composed);
  }

  // Defines `name(arguments) -> Tensor` and its `out` overload, from one function that takes the
  // arguments, of types `Args`, and then an optional `out`.
  template <typename... Args, typename F>
  void elementwise(const std::string& name, const std::string& arguments, F function,
                   Gradient gradient) {
    op(
        name + "(" + arguments + ") -> Tensor",
        [function](Args... args) -> Tensor { return function(args..., std::nullopt); },
        std::move(gradient));
    const char* keywords = arguments.find('*') == std::string::npos ? ", *" : "";
    op(name + ".out(" + arguments + keywords + ", Tensor(a!) out) -> ()",
       [function](Args... args, const Tensor& out) -> void { function(args..., out); });
    accept_negated_views(name + ".out");
  }

  // Under autocast, the op's floating arguments take the autocast dtype, except those named.
  void autocast(const std::string& name, std::vector<std::string> except = {});
  // Under autocast, the op runs in float32 on each device where torch's op of this name does.
  void autocast_like(const std::string& name, const c10::OperatorName& namesake);

 private:
  // torch.ops passes None on as an undefined tensor, which `function` would take for an absent
  // optional one.
  template <typename F, typename... Args>
  static torch::CppFunction kernel(const std::string& schema, F function,
                                   c10::guts::typelist::typelist<Args...>*) {
    return torch::CppFunction([function, schema](Args... args) {
      const bool none[] = {is_none(args)...};
      for (size_t i = 0; i < sizeof...(Args); ++i)
        if (none[i]) refuse_none(schema, i);
      try {
        return function(args...);
      } catch (const c10::NotImplementedError& error) {
        claim_refusal(schema, error);
        throw;
      }
    });
  }
  template <typename F>
  static torch::CppFunction kernel(const std::string& schema, F function) {
    using Traits = c10::guts::infer_function_traits_t<std::remove_pointer_t<F>>;
    return kernel(schema, function, static_cast<typename Traits::parameter_types*>(nullptr));
  }
  static bool is_none(const Tensor& tensor) { return !tensor.defined(); }
  static bool is_none(const auto&) { return false; }

  void define(const std::string& schema, const std::function<torch::CppFunction()>& make_kernel,
              torch::CppFunction autograd);
  void accept_negated_views(const std::string& out_overload);
  static torch::CppFunction not_differentiable();
  static void refuse_none(const std::string& schema, size_t position);

  torch::Library& library_;
};

} // namespace metaltile

// Opens the block that defines a family's ops, on a Registry called `ops`.
#define DEFINE_OPS(ops)                        \
  static void define_family(Registry& ops);    \
  TORCH_LIBRARY_FRAGMENT(metaltile, library) { \
    Registry registry(library);                \
    define_family(registry);                   \
  }                                            \
  static void define_family(Registry& ops)
