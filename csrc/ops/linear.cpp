// Linear layers, fused with the norm before them and the residual or gate after them. A few tokens
// go through our matrix-vector kernels; more, or a call that needs gradients, go through torch's
// product.
#include "backends/recorder.h"
#include "ops/common/matmul.h"
#include "ops/common/matvec.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

using Tensors = c10::SmallVector<Tensor, MOST_MATRICES>;

bool suits_kernel(const NormedInput& input) {
  return !input.x.is_meta() && input.x.numel() > 0 && input.tokens() <= MOST_TOKENS;
}

// The kernel's M. The tokens are spread evenly over the fewest passes: six go as three and three.
const char* tokens_at_a_time(const NormedInput& input) {
  constexpr const char* NUMBERS[MOST_TOKENS_AT_ONCE] = {"1", "2", "3", "4"};
  const int64_t tokens = input.tokens();
  return NUMBERS[ceil_div(tokens, ceil_div(tokens, MOST_TOKENS_AT_ONCE)) - 1];
}

void check_bias(Call& call, std::string_view name, const Tensor& bias, const Tensor& weight) {
  call.data(name, bias, weight.sym_sizes().slice(0, 1), weight.scalar_type());
}

// `biases` is as long as `weights`. A residual comes only with one matrix and no norm.
Tensors project(Call& call, const NormedInput& input, c10::ArrayRef<Tensor> weights,
                c10::ArrayRef<Tensor> biases, const Tensor& residual) {
  const ScalarType t = input.x.scalar_type(), y = promoted_with(input.x, residual);
  LinearParams p{};
  Tensors outputs;
  int64_t blocks = 0;
  for (size_t i = 0; i < MOST_MATRICES; ++i) {
    p.matrices[i].first_block = blocks;
    if (i >= weights.size()) continue;
    outputs.push_back(call.empty(with_last(input.x.sym_sizes(), weights[i].size(0)), y));
    blocks += ceil_div(weights[i].size(0), TEAM_ROWS);
  }
  if (blocks == 0) return outputs;

  const Variant& kernel = variant("linear", {tokens_at_a_time(input), t, input.weight_dtype(), y});
  const c10::Device device = input.x.device();
  const int64_t width = input.x.size(-1);
  Launch launch =
      matvec_launch(call, kernel, device, blocks, width, matvec_teams(device, blocks, width));
  p.blocks = launch.grid();
  p.x = input.bind(launch);
  p.residual = launch.element_rows(residual);
  for (size_t i = 0; i < MOST_MATRICES; ++i) {
    const bool present = i < weights.size();
    p.matrices[i].stride = launch.strided<Operand>(present ? weights[i] : Tensor()).stride;
    p.matrices[i].rows = present ? weights[i].size(0) : 0;
    p.matrices[i].has_bias = launch.element_rows(present ? biases[i] : Tensor()).stride != ABSENT;
    launch.elements(present ? outputs[i] : Tensor());
  }
  launch.run(p);
  return outputs;
}

template <bool Composed>
Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& given_bias,
              const OptionalTensor& given_residual) {
  Call call("linear");
  const Tensor bias = or_undefined(given_bias), residual = or_undefined(given_residual);
  const NormedInput input(call, x, {}, 0, 0);
  input.check_matrix(call, "weight", weight);
  check_bias(call, "bias", bias, weight);
  const Shape shape = with_last(x.sym_sizes(), weight.sym_size(0));
  call.data("residual", residual, shape);
  if (!Composed && x.is_meta()) return call.empty(shape, promoted_with(x, residual));
  if (!Composed && suits_kernel(input)) return project(call, input, weight, bias, residual)[0];
  const Tensor y = torch_linear(Composed, x, weight, bias);
  if (!residual.defined()) return y;
  Recording::add("aten::add", x.device());
  return y.add(residual).contiguous();
}

template <bool Composed>
std::vector<Tensor> multi_linear(const Tensor& x, at::TensorList weights,
                                 const std::optional<std::vector<Tensor>>& given_biases,
                                 const OptionalTensor& norm_weight, double eps,
                                 double weight_offset) {
  Call call("multi_linear");
  const NormedInput input(call, x, norm_weight, eps, weight_offset);
  REQUIRE(call, !weights.empty() && weights.size() <= MOST_MATRICES,
          "weights must hold 1 to 3 matrices, but holds ", weights.size());
  REQUIRE(call, !given_biases || given_biases->size() == weights.size(),
          "biases must hold one for each of the weights, but holds ", given_biases->size());
  Tensors biases(weights.size());
  if (given_biases) biases.assign(given_biases->begin(), given_biases->end());
  for (size_t i = 0; i < weights.size(); ++i) {
    input.check_matrix(call, "each of weights", weights[i]);
    check_bias(call, "each of biases", biases[i], weights[i]);
  }
  if (!Composed && suits_kernel(input)) {
    const Tensors outputs = project(call, input, weights, biases, {});
    return {outputs.begin(), outputs.end()};
  }
  const bool fake = !Composed && x.is_meta();
  const Tensor normed = fake ? x : input.normed();
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < weights.size(); ++i) {
    outputs.push_back(
        fake ? call.empty(with_last(x.sym_sizes(), weights[i].sym_size(0)), x.scalar_type())
             : torch_linear(Composed, normed, weights[i], biases[i]));
  }
  return outputs;
}

template <bool Composed>
Tensor gated_linear(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight,
                    const OptionalTensor& norm_weight, double eps, double weight_offset,
                    std::string_view activation_name) {
  Call call("gated_linear");
  const NormedInput input(call, x, norm_weight, eps, weight_offset);
  input.check_matrix(call, "gate_weight", gate_weight);
  call.data("up_weight", up_weight, gate_weight.sym_sizes(), x.scalar_type());
  const uint32_t activation = activation_of(call, activation_name);
  if (Composed || !(x.is_meta() || suits_kernel(input))) {
    const Tensor normed = input.normed();
    const Tensor gate = torch_linear(Composed, normed, gate_weight);
    const Tensor up = torch_linear(Composed, normed, up_weight);
    if (Composed) return composed_gate(activation, gate, up);
    return (activation == ACTIVATION_SILU
                ? call_op("silu_mul", {gate, up})
                : call_op("gelu_mul", {gate, up, gelu_form(activation)}))[0]
        .toTensor();
  }
  const Tensor y = call.empty(with_last(x.sym_sizes(), gate_weight.sym_size(0)), x.scalar_type());
  if (!needs_work(y)) return y;

  const int64_t rows = gate_weight.size(0), blocks = ceil_div(rows, TEAM_ROWS / 2);
  const Variant& kernel =
      variant("gated_linear", {tokens_at_a_time(input), x.scalar_type(), input.weight_dtype()});
  Launch launch = matvec_launch(call, kernel, x.device(), blocks, x.size(-1),
                                matvec_teams(x.device(), blocks, x.size(-1)));
  const GatedLinearParams p{launch.grid(),
                            input.bind(launch),
                            launch.strided<Operand>(gate_weight),
                            launch.strided<Operand>(up_weight),
                            uint32_t(rows),
                            activation};
  launch.elements(y).run(p);
  return y;
}

} // namespace

TORCH_LIBRARY_FRAGMENT(metaltile_host, library) {
  library.def("most_tokens", []() -> int64_t { return MOST_TOKENS; });
  library.def("most_rows", []() -> int64_t { return MOST_ROWS; });
}

DEFINE_OPS(ops) {
  const std::string norm = NORM_ARGUMENTS;
  ops.inference_op(
      "linear(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None) -> Tensor",
      linear<false>, linear<true>);
  ops.inference_op(
      "multi_linear(Tensor x, Tensor[] weights, Tensor[]? biases=None, " + norm + ") -> Tensor[]",
      multi_linear<false>, multi_linear<true>);
  ops.inference_op("gated_linear(Tensor x, Tensor gate_weight, Tensor up_weight, " + norm +
                       ", str activation='silu') -> Tensor",
                   gated_linear<false>, gated_linear<true>);
  ops.autocast("linear", {"residual"});
  ops.autocast("multi_linear", {"norm_weight"});
  ops.autocast("gated_linear", {"norm_weight"});
}

} // namespace metaltile
