// Linear layers, fused with the norm before them and the residual or gate after them. A few tokens
// go through our kernels, as vectors or on matrix tiles; more, or a call that needs gradients, go
// through torch's product, for which packed weights are unpacked a slice at a time.
#include "backends/recorder.h"
#include "ops/common/matmul.h"
#include "ops/common/matvec.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

using Tensors = c10::SmallVector<Tensor, MOST_MATRICES>;
using Weights = c10::SmallVector<Weight, MOST_MATRICES>;
using OptionalTensors = std::optional<std::vector<Tensor>>;

bool suits_tiles(const NormedInput& input, const Weight& weight) {
  // A CPU's 16-bit matrix instructions are beyond our kernels, and torch uses them.
  if (input.x.is_cpu() && !is_slow_on_cpu(input.x.scalar_type())) return false;
  if (weight.is_packed() && (!weight.is_common() || input.weight_dtype() != input.x.scalar_type()))
    return false;
  return input.x.element_size() == 2 && input.tokens() <= MOST_ROWS &&
      input.tokens() >= traits_of(input.x).least_tiled_tokens;
}

// Several passes over packed weights cost less than unpacking them.
bool suits_kernel(const NormedInput& input, const Weight& weight) {
  return !input.x.is_meta() && input.x.numel() > 0 &&
      (input.tokens() <= (weight.is_packed() ? MOST_ROWS : MOST_TOKENS) ||
       suits_tiles(input, weight));
}

struct Kernels {
  std::string_view plain, tiled, packed, packed_tiled;
};
constexpr Kernels LINEAR = {"linear", "tiled_linear", "packed_linear", "packed_tiled_linear"};
constexpr Kernels GATED = {"gated_linear", "tiled_gated_linear", "packed_gated_linear",
                           "packed_tiled_gated_linear"};

// Which kernel multiplies an input that `suits_kernel`, and how it shares out the matrices' rows.
class Plan {
 public:
  // Each of `heights` is that of `together` matrices, of which a block takes the same rows. All
  // have the format of `weight`.
  Plan(const NormedInput& input, const Weight& weight, c10::IntArrayRef heights, int64_t together)
      : input_(input),
        weight_(weight),
        heights_(heights),
        tiled_(suits_tiles(input, weight)),
        block_rows_((tiled_ ? STRIP_ROWS : team_rows(input.x, weight)) / together) {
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

  // Of the kernels with these names. A dense one takes `dtypes` after the input's.
  template <typename... Dtypes>
  Launch launch(const Call& call, const Kernels& kernels, Dtypes... dtypes) const {
    const ScalarType t = input_.x.scalar_type();
    const char* count = at_a_time();
    if (!weight_.is_packed())
      return launch_of(call,
                       variant(tiled_ ? kernels.tiled : kernels.plain, {count, t, dtypes...}));
    return launch_of(call,
                     tiled_ ? variant(kernels.packed_tiled, {weight_.format(), count, t})
                            : variant(kernels.packed, {weight_.format(), count}));
  }

 private:
  // The kernel's G or M. Vectors are spread evenly over the fewest passes: six as three and three.
  const char* at_a_time() const {
    static_assert(MOST_TOKENS == GROUP_TOKENS && MOST_ROWS == 4 * GROUP_TOKENS);
    constexpr const char* NUMBERS[MOST_TOKENS_AT_ONCE] = {"1", "2", "3", "4"};
    const int64_t tokens = input_.tokens();
    if (tiled_) return tokens <= GROUP_TOKENS ? "1" : "4";
    if (weight_.is_packed() && tokens > (weight_.is_common() ? 2 : 1)) return "4";
    return NUMBERS[ceil_div(tokens, ceil_div(tokens, MOST_TOKENS_AT_ONCE)) - 1];
  }

  Launch launch_of(const Call& call, const Variant& kernel) const {
    const Tensor& x = input_.x;
    if (!tiled_)
      return matvec_launch(call, kernel, x, weight_, blocks(), matvec_teams(x, weight_, blocks()));
    REQUIRE(call, blocks() * STRIP_ROWS <= INT32_MAX, "the result must have under 2^30 elements");
    Teams teams = Teams::on_whole_rows(MATVEC_ELEMENTS);
    teams.least_threads = teams.most_threads = traits_of(input_.x).strip_threads;
    Launch launch(kernel, x.device(), Matrix({blocks(), x.size(-1)}, 1), teams);
    launch.costs(STRIP_ROWS * ceil_div(input_.tokens(), GROUP_TOKENS));
    return launch;
  }

  static int64_t blocks_of(c10::IntArrayRef heights, int64_t block_rows) {
    int64_t blocks = 0;
    for (const int64_t height : heights) blocks += ceil_div(height, block_rows);
    return blocks;
  }

  const NormedInput& input_;
  const Weight& weight_;
  const c10::IntArrayRef heights_;
  const bool tiled_;
  int64_t block_rows_;
};

// Every threadgroup would repeat the norm, which for many tokens costs more than a launch.
bool needs_separate_norm(const NormedInput& input) {
  return input.weight.defined() && input.tokens() > MOST_TOKENS;
}

// `biases` is as long as `weights`. A residual comes only with one matrix and no norm.
Tensors project(Call& call, const NormedInput& input, c10::ArrayRef<Weight> weights,
                c10::ArrayRef<Tensor> biases, const Tensor& residual) {
  if (needs_separate_norm(input))
    return project(call, {call, input.normed(), {}, 0, 0}, weights, biases, residual);
  const ScalarType y = promoted_with(input.x, residual);
  Tensors outputs;
  c10::SmallVector<int64_t, MOST_MATRICES> heights;
  for (const Weight& weight : weights) {
    heights.push_back(weight.size(0));
    outputs.push_back(call.empty(with_last(input.x.sym_sizes(), weight.size(0)), y));
  }
  const Plan plan(input, weights[0], heights, 1);
  if (plan.blocks() == 0) return outputs;

  Launch launch = plan.launch(call, LINEAR, input.weight_dtype(), y);
  LinearParams p{};
  p.block_rows = plan.block_rows();
  p.blocks = launch.grid();
  p.x = input.bind(launch);
  p.residual = launch.element_rows(residual);
  p.types = types_of(weights[0], input.x, input.weight, residual, y);
  for (size_t i = 0; i < MOST_MATRICES; ++i) {
    const bool present = i < weights.size();
    p.matrices[i].layout = present ? weights[i].bind(launch) : weights[0].absent().bind(launch);
    p.matrices[i].first_block = plan.first_block(i);
    p.matrices[i].rows = present ? heights[i] : 0;
    p.matrices[i].has_bias = launch.element_rows(present ? biases[i] : Tensor()).stride != ABSENT;
    launch.elements(present ? outputs[i] : Tensor());
  }
  launch.run(p);
  return outputs;
}

Tensor project_gated(Call& call, const NormedInput& input, const Weight& gate, const Weight& up,
                     const Gating& gating) {
  const Tensor& x = input.x;
  if (!x.is_meta() && needs_separate_norm(input))
    return project_gated(call, {call, input.normed(), {}, 0, 0}, gate, up, gating);
  const Tensor y = call.empty(with_last(x.sym_sizes(), gate.sym_size(0)), x.scalar_type());
  if (!needs_work(y)) return y;

  const int64_t rows = gate.size(0);
  const Plan plan(input, gate, rows, 2);
  Launch launch = plan.launch(call, GATED, input.weight_dtype());
  const GatedLinearParams p{launch.grid(),
                            input.bind(launch),
                            gate.bind(launch),
                            up.bind(launch),
                            types_of(gate, x, input.weight, {}, x.scalar_type()),
                            uint32_t(rows),
                            gating,
                            plan.block_rows()};
  launch.elements(y).run(p);
  return y;
}

Tensor linear_of(Call& call, bool composed, const Tensor& x, const Weight& weight,
                 const OptionalTensor& given_bias, const OptionalTensor& given_residual) {
  const Tensor bias = or_undefined(given_bias), residual = or_undefined(given_residual);
  const NormedInput input(call, x, {}, 0, 0);
  input.check_matrix(call, "weight", weight);
  call.data("bias", bias, {weight.sym_size(0)}, x.scalar_type());
  const Shape shape = with_last(x.sym_sizes(), weight.sym_size(0));
  call.data("residual", residual, shape);
  if (!composed && x.is_meta()) return call.empty(shape, promoted_with(x, residual));
  if (!composed && suits_kernel(input, weight))
    return project(call, input, weight, bias, residual)[0];
  const Tensor y = weight.linear(composed, x, bias);
  if (!residual.defined()) return y;
  Recording::add("aten::add", x.device());
  return y.add(residual).contiguous();
}

std::vector<Tensor> multi_linear_of(Call& call, bool composed, const NormedInput& input,
                                    c10::ArrayRef<Weight> weights,
                                    const OptionalTensors& given_biases) {
  const Tensor& x = input.x;
  REQUIRE(call, !weights.empty() && weights.size() <= MOST_MATRICES,
          "weights must hold 1 to 3 matrices, but holds ", weights.size());
  REQUIRE(call, !given_biases || given_biases->size() == weights.size(),
          "biases must hold one for each of the weights, but holds ", given_biases->size());
  Tensors biases(weights.size());
  if (given_biases) biases.assign(given_biases->begin(), given_biases->end());
  for (size_t i = 0; i < weights.size(); ++i) {
    input.check_matrix(call, "each of weights", weights[i]);
    call.data("each of biases", biases[i], {weights[i].sym_size(0)}, x.scalar_type());
  }
  if (!composed && suits_kernel(input, weights[0])) {
    const Tensors outputs = project(call, input, weights, biases, {});
    return {outputs.begin(), outputs.end()};
  }
  const bool fake = !composed && x.is_meta();
  const Tensor normed = fake ? x : input.normed();
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < weights.size(); ++i) {
    outputs.push_back(
        fake ? call.empty(with_last(x.sym_sizes(), weights[i].sym_size(0)), x.scalar_type())
             : weights[i].linear(composed, normed, biases[i]));
  }
  return outputs;
}

// The normed input of a gated product that has gradients. For a few tokens, whose time goes on
// reading packed weights, it is float32. No step is then rounded but the last, as in the fused
// kernel.
Tensor with_gradient(const NormedInput& input, const Weight& weight) {
  const c10::SymInt most = input.x.sym_size(-1) * MOST_TOKENS;
  if (!weight.is_packed() || !TORCH_GUARD_OR_FALSE(input.x.sym_numel().sym_le(most)))
    return input.normed();
  return input.normed(at::kFloat).to(at::kFloat);
}

Tensor gated_linear_of(Call& call, bool composed, const NormedInput& input,
                       const Weight& gate_weight, const Weight& up_weight, const Gating& gating) {
  input.check_matrix(call, "gate_weight", gate_weight);
  up_weight.check(call, "up_weight", gate_weight.shape(), input.x.scalar_type());
  if (composed || !(input.x.is_meta() || suits_kernel(input, gate_weight))) {
    const Tensor normed = composed ? with_gradient(input, gate_weight) : input.normed();
    const Tensor gate = gate_weight.linear(composed, normed),
                 up = up_weight.linear(composed, normed);
    if (composed) return composed_gate(gating, gate, up).to(input.x.scalar_type());
    const auto [activation, clamp] = gating;
    if (activation == ACTIVATION_CLAMPED_SILU)
      return call_op("clamped_silu_mul", {gate, up, clamp.alpha, clamp.limit})[0].toTensor();
    return (activation == ACTIVATION_SILU
                ? call_op("silu_mul", {gate, up})
                : call_op("gelu_mul", {gate, up, gelu_form(activation)}))[0]
        .toTensor();
  }
  return project_gated(call, input, gate_weight, up_weight, gating);
}

template <bool Composed>
Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
              const OptionalTensor& residual) {
  Call call("linear");
  return linear_of(call, Composed, x, weight, bias, residual);
}

template <bool Composed>
std::vector<Tensor> multi_linear(const Tensor& x, at::TensorList weights,
                                 const OptionalTensors& biases, const OptionalTensor& norm_weight,
                                 double eps, double weight_offset) {
  Call call("multi_linear");
  return multi_linear_of(call, Composed, {call, x, norm_weight, eps, weight_offset},
                         Weights(weights.begin(), weights.end()), biases);
}

template <bool Composed>
Tensor gated_linear(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight,
                    const OptionalTensor& norm_weight, double eps, double weight_offset,
                    GATING_PARAMETERS) {
  Call call("gated_linear");
  return gated_linear_of(call, Composed, {call, x, norm_weight, eps, weight_offset}, gate_weight,
                         up_weight, gating_of(call, activation, alpha, limit));
}

Tensor packed_linear(const Tensor& x, PACKED_PARAMETERS, const OptionalTensor& bias,
                     const OptionalTensor& residual) {
  Call call("packed_linear");
  return linear_of(call, false, x, {call, PACKED_ARGUMENTS}, bias, residual);
}

// grad weight
Tensor packed_linear_backward(const Tensor& grad, PACKED_PARAMETERS) {
  Call call("packed_linear_backward");
  const Weight weight(call, PACKED_ARGUMENTS);
  weight.check_dims(call, "weight", 2, "[outputs, width]");
  call.at_least_dims("grad", grad, 1, "[..., outputs]");
  call.data("grad", grad, with_last(grad.sym_sizes(), weight.sym_size(0)));
  const Tensor dx = call.empty(with_last(grad.sym_sizes(), weight.sym_size(1)), grad.scalar_type());
  if (!needs_work(dx)) return dx;
  const Tensor rows = dx.view({-1, weight.size(1)});
  weight.multiply(rows, grad.reshape({rows.size(0), weight.size(0)}), false);
  return dx;
}

void packed_gradient(Backward& b) {
  const Tensor grad = b.grad().toTensor();
  const torch::jit::Stack arguments = among_packed(b, {grad.to(b.dtype("x"))});
  if (b.needs("x")) b.set("x", call_op("packed_linear_backward", arguments)[0]);
  b.set("bias", arguments[0]);
  b.set("residual", grad);
}

// Several packed matrices of one format, in a schema and in the function behind it.
constexpr const char* LISTS_SCHEMA =
    "Tensor[] codes, Tensor[] scales, Tensor[]? offsets=None, int bits=4, str kind='affine', "
    "Tensor[]? factors=None, ";
#define LISTS_PARAMETERS                                                                     \
  at::TensorList codes, at::TensorList scales, const OptionalTensors &offsets, int64_t bits, \
      std::string_view kind, const OptionalTensors &factors

Weights packed_weights(Call& call, LISTS_PARAMETERS) {
  const size_t count = codes.size();
  REQUIRE(call,
          scales.size() == count && (!offsets || offsets->size() == count) &&
              (!factors || factors->size() == count),
          "scales, offsets and factors must each hold as many tensors as codes, ", count);
  Weights weights;
  for (size_t i = 0; i < count; ++i) {
    REQUIRE(call, codes[i].defined() && scales[i].defined(), "codes and scales must not hold None");
    weights.emplace_back(call, codes[i], scales[i], offsets ? (*offsets)[i] : Tensor(), bits, kind,
                         factors ? (*factors)[i] : Tensor());
    weights[0].check_format(call, weights[i]);
  }
  return weights;
}

template <bool Composed>
std::vector<Tensor> packed_multi_linear(const Tensor& x, LISTS_PARAMETERS,
                                        const OptionalTensors& biases,
                                        const OptionalTensor& norm_weight, double eps,
                                        double weight_offset) {
  Call call("packed_multi_linear");
  const NormedInput input(call, x, norm_weight, eps, weight_offset);
  return multi_linear_of(call, Composed, input,
                         packed_weights(call, codes, scales, offsets, bits, kind, factors), biases);
}

template <bool Composed>
Tensor packed_gated_linear(const Tensor& x, LISTS_PARAMETERS, const OptionalTensor& norm_weight,
                           double eps, double weight_offset, GATING_PARAMETERS) {
  Call call("packed_gated_linear");
  const NormedInput input(call, x, norm_weight, eps, weight_offset);
  const Weights both = packed_weights(call, codes, scales, offsets, bits, kind, factors);
  REQUIRE(call, both.size() == 2, "codes must hold the gate's and up's, but holds ", both.size());
  return gated_linear_of(call, Composed, input, both[0], both[1],
                         gating_of(call, activation, alpha, limit));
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
                       GATING_SCHEMA + ") -> Tensor",
                   gated_linear<false>, gated_linear<true>);
  ops.autocast("linear", {"residual"});
  ops.autocast("multi_linear", {"norm_weight"});
  ops.autocast("gated_linear", {"norm_weight"});

  ops.op(c10::str("packed_linear(Tensor x, ", PACKED_SCHEMA,
                  ", Tensor? bias=None, Tensor? residual=None) -> Tensor"),
         packed_linear, {with_packed(), packed_gradient});
  ops.backward_op(c10::str("packed_linear_backward(Tensor grad, ", PACKED_SCHEMA, ") -> Tensor"),
                  packed_linear_backward);
  ops.inference_op(c10::str("packed_multi_linear(Tensor x, ", LISTS_SCHEMA,
                            "Tensor[]? biases=None, ", norm, ") -> Tensor[]"),
                   packed_multi_linear<false>, packed_multi_linear<true>);
  ops.inference_op(
      c10::str("packed_gated_linear(Tensor x, ", LISTS_SCHEMA, norm, GATING_SCHEMA, ") -> Tensor"),
      packed_gated_linear<false>, packed_gated_linear<true>);
  ops.autocast("packed_linear", with_packed({"residual"}));
  for (const char* name : {"packed_multi_linear", "packed_gated_linear"})
    ops.autocast(name, with_packed({"factors", "norm_weight"}));
}

} // namespace metaltile
