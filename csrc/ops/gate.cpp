// Gated activations: F(gate) * up.
#include "params/gate.h"

#include <ATen/ops/result_type_native.h>

#include "ops/common/map.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

struct Names {
  const char* gate;
  const char* up;
};
constexpr Names GATE_AND_UP = {"gate", "up"}, B_AND_A = {"b", "a"};

// Mixed inputs go through float32.
ScalarType kernel_dtype(const Tensor& gate, const Tensor& up) {
  return gate.scalar_type() == up.scalar_type() ? gate.scalar_type() : at::kFloat;
}

Shape checked_shape(Call& call, Names names, const Tensor& gate, const Tensor& up) {
  call.data(names.gate, gate);
  call.data(names.up, up);
  Shape shape(gate.sym_sizes());
  call.broadcast(shape, names.up, up);
  return shape;
}

Tensor gated(const char* op, const char* function, Names names, const Tensor& gate,
             const Tensor& up, const OptionalTensor& out, Clamp clamp = {}) {
  Call call(op);
  const Shape shape = checked_shape(call, names, gate, up);
  const Tensor y = call.result(out, shape, at::native::result_type(gate, up), {gate, up});
  if (!needs_work(y)) return y;
  Launch launch(variant("gated", {function, kernel_dtype(gate, up)}), y.device(),
                Matrix::fitting(y.sizes(), {gate, up, y}), Teams::on_pieces());
  launch.run(GatedParams{.rows = launch.grid(),
                         .gate = launch.rows(gate),
                         .up = launch.rows(up),
                         .y = launch.rows(y),
                         .clamp = clamp});
  return y;
}

Tensor sigmoid_mul(const Tensor& a, const Tensor& b, const OptionalTensor& out) {
  return gated("sigmoid_mul", "Sigmoid", B_AND_A, b, a, out);
}

Tensor silu_mul(const Tensor& gate, const Tensor& up, const OptionalTensor& out) {
  return gated("silu_mul", "Silu", GATE_AND_UP, gate, up, out);
}

Tensor gelu_mul(const Tensor& gate, const Tensor& up, std::string_view approximate,
                const OptionalTensor& out) {
  return gated("gelu_mul", gelu_function("gelu_mul", approximate), GATE_AND_UP, gate, up, out);
}

Tensor clamped_silu_mul(const Tensor& gate, const Tensor& up, double alpha, double limit,
                        const OptionalTensor& out) {
  const Call call("clamped_silu_mul");
  call.positive("alpha", alpha);
  call.positive("limit", limit);
  return gated("clamped_silu_mul", "ClampedSilu", GATE_AND_UP, gate, up, out,
               {float(alpha), float(limit)});
}

// Both gradients have the broadcast shape.
std::tuple<Tensor, Tensor> gated_backward(const Tensor& grad, const Tensor& gate, const Tensor& up,
                                          std::string_view function, bool for_gate, bool for_up,
                                          double alpha, double limit) {
  Call call("gated_backward");
  const Shape shape = checked_shape(call, GATE_AND_UP, gate, up);
  call.data("grad", grad, shape);
  const ScalarType dtype = kernel_dtype(gate, up);
  const Tensor d_gate = for_gate ? call.empty(shape, dtype) : Tensor();
  const Tensor d_up = for_up ? call.empty(shape, dtype) : Tensor();
  if (needs_work(grad)) {
    Launch launch(variant("gated_backward", {function, dtype}), grad.device(),
                  Matrix::fitting(grad.sizes(), {grad, gate, up}), Teams::on_pieces());
    launch.run(GatedBackwardParams{.rows = launch.grid(),
                                   .dy = launch.rows(grad),
                                   .gate = launch.rows(gate),
                                   .up = launch.rows(up),
                                   .d_gate = launch.rows(d_gate),
                                   .d_up = launch.rows(d_up),
                                   .clamp = {float(alpha), float(limit)}});
  }
  return {d_gate, d_up};
}

void gradient(Backward& b) {
  const auto [gate, up] = b.op() == "sigmoid_mul" ? B_AND_A : GATE_AND_UP;
  const bool clamped = b.op() == "clamped_silu_mul";
  const char* function = clamped ? "ClampedSilu"
      : b.op() == "sigmoid_mul"  ? "Sigmoid"
      : b.op() == "silu_mul"     ? "Silu"
                                 : gelu_function(b.op(), b["approximate"].toStringView());
  const auto grads = call_op("gated_backward",
                             {b.grad(), b[gate], b[up], function, b.needs(gate), b.needs(up),
                              clamped ? b["alpha"] : 0.0, clamped ? b["limit"] : 0.0});
  b.set(gate, grads[0]);
  b.set(up, grads[1]);
}

} // namespace

DEFINE_OPS(ops) {
  using T = const Tensor&;
  ops.elementwise<T, T>("sigmoid_mul", "Tensor a, Tensor b", sigmoid_mul, {{"a", "b"}, gradient});
  ops.elementwise<T, T>("silu_mul", "Tensor gate, Tensor up", silu_mul, {{"gate", "up"}, gradient});
  ops.elementwise<T, T, std::string_view>("gelu_mul",
                                          "Tensor gate, Tensor up, str approximate='none'",
                                          gelu_mul, {{"gate", "up"}, gradient});
  ops.elementwise<T, T, double, double>("clamped_silu_mul",
                                        "Tensor gate, Tensor up, float alpha=1.702, float limit=7.",
                                        clamped_silu_mul, {{"gate", "up"}, gradient});
  ops.backward_op(
      "gated_backward(Tensor grad, Tensor gate, Tensor up, str function, bool for_gate,"
      " bool for_up, float alpha=0., float limit=0.) -> (Tensor d_gate, Tensor d_up)",
      gated_backward);
}

} // namespace metaltile
