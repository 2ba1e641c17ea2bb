// Linear layers, fused with the norm before them and the residual or gate after them. A few tokens
// go through our kernels, as vectors or on matrix tiles; more, or a call that needs gradients, go
// through torch's product.
#include "backends/recorder.h"
#include "ops/common/matmul.h"
#include "ops/common/matvec.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

using Tensors = c10::SmallVector<Tensor, MOST_MATRICES>;

Traits traits_of(const Tensor& x) {
  return backend_of(x.device()).traits(x.device());
}

bool suits_tiles(const NormedInput& input) {
  // A CPU's 16-bit matrix instructions are beyond our kernels, and torch uses them.
  if (input.x.is_cpu() && !is_slow_on_cpu(input.x.scalar_type())) return false;
  return input.x.element_size() == 2 && input.tokens() <= MOST_ROWS &&
      input.tokens() >= traits_of(input.x).least_tiled_tokens;
}

bool suits_kernel(const NormedInput& input) {
  return !input.x.is_meta() && input.x.numel() > 0 &&
      (input.tokens() <= MOST_TOKENS || suits_tiles(input));
}

// Which kernel multiplies an input that `suits_kernel`, and how it shares out the matrices' rows.
class Plan {
 public:
  // Each of `heights` is that of `together` matrices, of which a block takes the same rows.
  Plan(const NormedInput& input, c10::IntArrayRef heights, int64_t together)
      : input_(input),
        heights_(heights),
        tiled_(suits_tiles(input)),
        block_rows_((tiled_ ? STRIP_ROWS : TEAM_ROWS) / together) {
    const Traits traits = traits_of(input.x);
    if (!tiled_ || traits.simd_width == 1) return;
    // Small matrices get smaller blocks, as long as each still has a core of the GPU to itself.
    const int64_t cores = traits.resident_groups / 4, step = block_rows_ / 4;
    while (block_rows_ > step && blocks_of(heights, block_rows_ - step) <= cores)
      block_rows_ -= step;
  }

  uint32_t block_rows() const { return block_rows_; }
  // The blocks of the matrices before this one.
  int64_t first_block(size_t matrix) const {
    return blocks_of(heights_.slice(0, std::min(matrix, heights_.size())), block_rows_);
  }
  int64_t blocks() const { return first_block(heights_.size()); }

  bool tiled() const { return tiled_; }
  // The kernel's G or M. Vectors are spread evenly over the fewest passes: six as three and three.
  const char* at_a_time() const {
    static_assert(MOST_TOKENS == GROUP_TOKENS && MOST_ROWS == 4 * GROUP_TOKENS);
    constexpr const char* NUMBERS[MOST_TOKENS_AT_ONCE] = {"1", "2", "3", "4"};
    const int64_t tokens = input_.tokens();
    if (tiled_) return tokens <= GROUP_TOKENS ? "1" : "4";
    return NUMBERS[ceil_div(tokens, ceil_div(tokens, MOST_TOKENS_AT_ONCE)) - 1];
  }

  Launch launch(const Call& call, const Variant& kernel) const {
    const c10::Device device = input_.x.device();
    const int64_t width = input_.x.size(-1);
    if (!tiled_) {
      return matvec_launch(call, kernel, device, blocks(), width,
                           matvec_teams(device, blocks(), width));
    }
    REQUIRE(call, blocks() * STRIP_ROWS <= INT32_MAX, "the result must have under 2^30 elements");
    Teams teams = Teams::on_whole_rows(MATVEC_ELEMENTS);
    teams.least_threads = teams.most_threads = traits_of(input_.x).strip_threads;
    Launch launch(kernel, device, Matrix({blocks(), width}, 1), teams);
    launch.costs(STRIP_ROWS * ceil_div(input_.tokens(), GROUP_TOKENS));
    return launch;
  }

 private:
  static int64_t blocks_of(c10::IntArrayRef heights, int64_t block_rows) {
    int64_t blocks = 0;
    for (const int64_t height : heights) blocks += ceil_div(height, block_rows);
    return blocks;
  }

  const NormedInput& input_;
  const c10::IntArrayRef heights_;
  const bool tiled_;
  int64_t block_rows_;
};

// Every threadgroup would repeat the norm, which for many tokens costs more than a launch.
bool needs_separate_norm(const NormedInput& input) {
  return input.weight.defined() && input.tokens() > MOST_TOKENS;
}

void check_bias(Call& call, std::string_view name, const Tensor& bias, const Tensor& weight) {
  call.data(name, bias, weight.sym_sizes().slice(0, 1), weight.scalar_type());
}

// `biases` is as long as `weights`. A residual comes only with one matrix and no norm.
Tensors project(Call& call, const NormedInput& input, c10::ArrayRef<Tensor> weights,
                c10::ArrayRef<Tensor> biases, const Tensor& residual) {
  if (needs_separate_norm(input))
    return project(call, {call, input.normed(), {}, 0, 0}, weights, biases, residual);
  const ScalarType t = input.x.scalar_type(), y = promoted_with(input.x, residual);
  Tensors outputs;
  c10::SmallVector<int64_t, MOST_MATRICES> heights;
  for (const Tensor& weight : weights) {
    heights.push_back(weight.size(0));
    outputs.push_back(call.empty(with_last(input.x.sym_sizes(), weight.size(0)), y));
  }
  const Plan plan(input, heights, 1);
  if (plan.blocks() == 0) return outputs;

  Launch launch = plan.launch(call,
                              variant(plan.tiled() ? "tiled_linear" : "linear",
                                      {plan.at_a_time(), t, input.weight_dtype(), y}));
  LinearParams p{};
  p.block_rows = plan.block_rows();
  p.blocks = launch.grid();
  p.x = input.bind(launch);
  p.residual = launch.element_rows(residual);
  for (size_t i = 0; i < MOST_MATRICES; ++i) {
    const bool present = i < weights.size();
    p.matrices[i].stride = launch.strided<Operand>(present ? weights[i] : Tensor()).stride;
    p.matrices[i].first_block = plan.first_block(i);
    p.matrices[i].rows = present ? weights[i].size(0) : 0;
    p.matrices[i].has_bias = launch.element_rows(present ? biases[i] : Tensor()).stride != ABSENT;
    launch.elements(present ? outputs[i] : Tensor());
  }
  launch.run(p);
  return outputs;
}

Tensor project_gated(Call& call, const NormedInput& input, const Tensor& gate_weight,
                     const Tensor& up_weight, uint32_t activation) {
  const Tensor& x = input.x;
  if (!x.is_meta() && needs_separate_norm(input))
    return project_gated(call, {call, input.normed(), {}, 0, 0}, gate_weight, up_weight,
                         activation);
  const Tensor y = call.empty(with_last(x.sym_sizes(), gate_weight.sym_size(0)), x.scalar_type());
  if (!needs_work(y)) return y;

  const int64_t rows = gate_weight.size(0);
  const Plan plan(input, rows, 2);
  Launch launch = plan.launch(call,
                              variant(plan.tiled() ? "tiled_gated_linear" : "gated_linear",
                                      {plan.at_a_time(), x.scalar_type(), input.weight_dtype()}));
  const GatedLinearParams p{launch.grid(),
                            input.bind(launch),
                            launch.strided<Operand>(gate_weight),
                            launch.strided<Operand>(up_weight),
                            uint32_t(rows),
                            activation,
                            plan.block_rows()};
  launch.elements(y).run(p);
  return y;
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
  return project_gated(call, input, gate_weight, up_weight, activation);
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
