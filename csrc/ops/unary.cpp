// The unary ops: one for each function in metal/unary.metal.
#include "ops/common/map.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

Tensor gelu(const Tensor& x, std::string_view approximate, const OptionalTensor& out) {
  return map("gelu", gelu_function("gelu", approximate), x, x.scalar_type(), out);
}

Tensor unary_backward(const Tensor& grad, const Tensor& x, std::string_view function) {
  Call call("unary_backward");
  call.data("x", x);
  call.data("grad", grad, x.sym_sizes());
  const Tensor dx = call.empty(x.sym_sizes(), x.scalar_type());
  if (!needs_work(dx)) return dx;
  Launch launch(variant("map_backward", {function, x.scalar_type(), grad.scalar_type()}),
                x.device(), Matrix::fitting(x.sizes(), {grad, x}), Teams::on_pieces());
  launch.run(MapBackwardParams{
      .rows = launch.grid(), .dy = launch.rows(grad), .x = launch.rows(x), .dx = launch.rows(dx)});
  return dx;
}

void unary_gradient(Backward& b) {
  std::string function(b.op());
  function[0] = std::toupper(function[0]);
  if (function == "Gelu") function = gelu_function("gelu", b["approximate"].toStringView());
  b.set("x", call_op("unary_backward", {b.grad(), b["x"], function})[0]);
}

// The op of torch's that decides what ours does under autocast.
c10::OperatorName namesake(const std::string& name) {
  if (name == "square") return {"aten::pow", "Tensor_Scalar"};
  return {"aten::" + (name == "recip" ? "reciprocal" : name), ""};
}

// An op for each, under its name in lower case. GELU takes an argument, and is defined apart.
constexpr const char* FUNCTIONS[] = {
    "Abs",   "Acos", "Acosh",  "Asin",     "Asinh", "Atan",   "Atanh", "Ceil",    "Cos",
    "Cosh",  "Erf",  "Erfinv", "Exp",      "Exp2",  "Expm1",  "Floor", "Log",     "Log10",
    "Log1p", "Log2", "Neg",    "Recip",    "Relu",  "Round",  "Rsqrt", "Sigmoid", "Sign",
    "Silu",  "Sin",  "Sinh",   "Softplus", "Sqrt",  "Square", "Tan",   "Tanh",    "Trunc"};

} // namespace

DEFINE_OPS(ops) {
  for (const char* function : FUNCTIONS) {
    std::string name = function;
    name[0] = std::tolower(name[0]);
    const auto run = [=](const Tensor& x, const OptionalTensor& out) {
      return map(name, function, x, x.scalar_type(), out);
    };
    ops.elementwise<const Tensor&>(name, "Tensor x", run, {{"x"}, unary_gradient});
    ops.autocast_like(name, namesake(name));
  }
  ops.elementwise<const Tensor&, std::string_view>("gelu", "Tensor x, str approximate='none'", gelu,
                                                   {{"x"}, unary_gradient});
  ops.backward_op("unary_backward(Tensor grad, Tensor x, str function) -> Tensor", unary_backward);
}

} // namespace metaltile
