// RMS norms, with or without the residual add before them.
#include "ops/common/norm.h"

#include "ops/common/launch.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// Returns a + b and its norm. If `b` is undefined, the norm is of `a`, and the sum is undefined.
Pair normalise(Call& call, Tensor a, Tensor b, const Tensor& weight, const NormOptions& options,
               std::optional<ScalarType> out_dtype) {
  const bool add = b.defined();
  const ScalarType sum =
      add ? c10::promoteTypes(a.scalar_type(), b.scalar_type()) : a.scalar_type();
  call.dtype("out_dtype", out_dtype.value_or(sum));
  const Tensor residual = add ? call.empty(a.sym_sizes(), sum) : Tensor();
  const Tensor y = call.empty(a.sym_sizes(), out_dtype.value_or(sum));
  if (!needs_work(y)) return {residual, y};

  if (a.scalar_type() != sum) std::swap(a, b);
  OneHalfType one;
  const ScalarType second = one((add ? b : a).scalar_type()), out = one(y.scalar_type());
  const ScalarType w = one(weight.defined() ? weight.scalar_type() : sum);
  Launch launch(variant("rms_norm", {add ? "true" : "false", sum, second, w, out}), y.device(),
                Matrix::by_last_dimension(y.sizes()), Teams::on_whole_rows(NORM_ELEMENTS));
  const NormParams params{.rows = launch.grid(),
                          .a = launch.rows(a),
                          .b = launch.rows(b),
                          .residual = launch.rows(residual),
                          .y = launch.rows(y),
                          .options = options};
  launch.other_rows(weight);
  launch.run(params);
  return {residual, y};
}

Tensor rms_norm(const Tensor& x, const OptionalTensor& given_weight, double eps,
                double weight_offset, std::string_view rounding,
                std::optional<ScalarType> out_dtype) {
  Call call("rms_norm");
  const Tensor weight = or_undefined(given_weight);
  call.data("x", x);
  call.has_rows("x", x);
  const NormOptions options = norm_options(call, x, "weight", weight, eps, weight_offset, rounding);
  return std::get<1>(normalise(call, x, Tensor(), weight, options, out_dtype));
}

Pair add_and_normalise(Call& call, const Tensor& a, const Tensor& b, const Tensor& weight,
                       double eps, double weight_offset, std::string_view rounding,
                       std::optional<ScalarType> out_dtype) {
  call.data("a", a);
  call.has_rows("a", a);
  call.data("b", b, a.sym_sizes());
  const NormOptions options = norm_options(call, a, "weight", weight, eps, weight_offset, rounding);
  return normalise(call, a, b, weight, options, out_dtype);
}

Pair add_rms_norm(const Tensor& a, const Tensor& b, const OptionalTensor& weight, double eps,
                  double weight_offset, std::string_view rounding,
                  std::optional<ScalarType> out_dtype) {
  Call call("add_rms_norm");
  return add_and_normalise(call, a, b, or_undefined(weight), eps, weight_offset, rounding,
                           out_dtype);
}

Pair add_rms_norm_f16norm(const Tensor& a, const Tensor& b, const Tensor& weight, double eps) {
  Call call("add_rms_norm_f16norm");
  call.data("a", a, a.sym_sizes(), at::kFloat);
  call.data("b", b, a.sym_sizes(), at::kFloat);
  return add_and_normalise(call, a, b, weight, eps, 0.0, "once", at::kHalf);
}

// `x` is what was normalised. The weight's gradient is in float32.
Pair rms_norm_backward(const Tensor& grad, const OptionalTensor& grad_residual, const Tensor& x,
                       const OptionalTensor& given_weight, double eps, double weight_offset,
                       bool for_x, bool for_weight) {
  Call call("rms_norm_backward");
  const Tensor weight = or_undefined(given_weight), passed = or_undefined(grad_residual);
  call.data("x", x);
  call.has_rows("x", x);
  call.data("grad", grad, x.sym_sizes());
  call.data("grad_residual", passed, x.sym_sizes());
  const NormOptions options = norm_options(call, x, "weight", weight, eps, weight_offset, "once");
  const Tensor dx = for_x ? call.empty(x.sym_sizes(), x.scalar_type()) : Tensor();
  Tensor dw =
      for_weight && weight.defined() ? call.empty(weight.sym_sizes(), at::kFloat) : Tensor();
  if (!needs_work(x)) return {dx, zeroed(dw)};

  OneHalfType one;
  const ScalarType input = one(x.scalar_type()), out = one(grad.scalar_type());
  const ScalarType w = one(weight.defined() ? weight.scalar_type() : input);
  const Matrix matrix = Matrix::by_last_dimension(x.sizes());
  Teams teams = Teams::on_whole_rows(NORM_BACKWARD_ELEMENTS);
  teams.resident = dw.defined();
  Launch launch(variant("rms_norm_backward", {input, w, out}), x.device(), matrix, teams);
  const int64_t count = launch.grid().count;
  const Tensor shares = dw.defined() ? call.empty({count, matrix.width}, at::kFloat) : Tensor();
  const NormBackwardParams params{.rows = launch.grid(),
                                  .dy = launch.rows(grad),
                                  .d_residual = launch.rows(passed),
                                  .x = launch.rows(x),
                                  .dx = launch.rows(dx),
                                  .dw_shares = launch.other_rows(shares),
                                  .options = options,
                                  .all_rows = uint64_t(matrix.rows)};
  launch.other_rows(weight);
  launch.run(params);
  return {dx, dw.defined() ? summed_to(shares, weight.sizes()) : dw};
}

void norm_gradient(Backward& b) {
  const auto grads = call_op("rms_norm_backward",
                             {b.grad(),
                              {},
                              b["x"],
                              b["weight"],
                              b["eps"],
                              b["weight_offset"],
                              b.needs("x"),
                              b.needs("weight")});
  b.set("x", grads[0]);
  b.set("weight", grads[1]);
}

// The backward pass usually reads the saved residual. With rounding "once" the norm is of a + b
// before it is rounded to 16 bits, and the gradient of a weight of another dtype is precise enough
// to show the difference. In that case a and b are saved instead.
void keep_terms_if_needed(c10::ArrayRef<c10::IValue> arguments, std::vector<std::string>& saves) {
  const Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
  const Tensor weight = arguments[2].isNone() ? Tensor() : arguments[2].toTensor();
  const ScalarType sum = c10::promoteTypes(a.scalar_type(), b.scalar_type());
  if (weight.defined() && weight.requires_grad() && weight.scalar_type() != sum &&
      sum != at::kFloat && arguments[5].toStringView() == "once") {
    saves = {"a", "b", "weight"};
  }
}

void add_norm_gradient(Backward& b) {
  c10::IValue d_sum = b.grad(0);
  if (!b.grad(1).isNone()) {
    const c10::IValue offset = b.op() == "add_rms_norm" ? b["weight_offset"] : 0.0;
    const Tensor sum = b["a"].isTensor() ? b["a"].toTensor().to(at::kFloat).add(b["b"].toTensor())
                                         : b["residual"].toTensor();
    const auto grads = call_op("rms_norm_backward",
                               {b.grad(1), d_sum, sum, b["weight"], b["eps"], offset,
                                b.needs("a") || b.needs("b"), b.needs("weight")});
    d_sum = grads[0];
    b.set("weight", grads[1]);
  }
  b.set("a", d_sum);
  b.set("b", d_sum);
}

} // namespace

DEFINE_OPS(ops) {
  const std::string options =
      "Tensor? weight=None, float eps=1e-06, *, float weight_offset=0., str rounding='once',"
      " ScalarType? out_dtype=None)";
  const std::string pair = " -> (Tensor residual, Tensor normed)";
  ops.op("rms_norm(Tensor x, " + options + " -> Tensor", rms_norm,
         {{"x", "weight"}, norm_gradient});
  ops.op("add_rms_norm(Tensor a, Tensor b, " + options + pair, add_rms_norm,
         {{"residual", "weight"}, add_norm_gradient, keep_terms_if_needed});
  ops.op("add_rms_norm_f16norm(Tensor a, Tensor b, Tensor weight, float eps=1e-06)" + pair,
         add_rms_norm_f16norm, {{"residual", "weight"}, add_norm_gradient});
  ops.backward_op(
      "rms_norm_backward(Tensor grad, Tensor? grad_residual, Tensor x, Tensor? weight, float eps,"
      " float weight_offset, bool for_x, bool for_weight) -> (Tensor d_x, Tensor d_weight)",
      rms_norm_backward);
}

} // namespace metaltile
