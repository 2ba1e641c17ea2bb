// Sums of tensors, scaled by one number or by one for each row.
#include "params/fma.h"

#include <ATen/native/TypeProperties.h>
#include <ATen/ops/result_type_native.h>

#include "ops/common/launch.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

// Call it after the values are checked: a CPU scalar must not choose the device.
void check_scalar(Call& call, Shape& shape, std::string_view argument, const Tensor& scalar) {
  call.dtype(argument, scalar.scalar_type());
  if (scalar.dim() == 0 && scalar.is_cpu()) return;
  call.on_device(argument, scalar);
  REQUIRE(call, scalar.dim() == 0 || scalar.sym_size(-1) == 1, argument,
          " must have one element, or one for each row ([..., 1]), but has shape ",
          scalar.sym_sizes());
  call.broadcast(shape, argument, scalar);
}

// The first dimension of the result that may lie within a kernel's row. A row has one value of each
// scalar, so this is after the last dimension along which any of them changes.
size_t first_split(const Tensor& result, c10::ArrayRef<Tensor> scalars) {
  int64_t split = 0;
  for (const Tensor& scalar : scalars) {
    for (int64_t d = 0; d < scalar.dim(); ++d) {
      if (scalar.size(d) > 1) split = std::max(split, result.dim() - scalar.dim() + d + 1);
    }
  }
  return split;
}

Tensor fma(const char* op, const char* scalar_name, bool sigmoid, const Tensor& scalar,
           const Tensor& value, const Tensor& base, const OptionalTensor& out) {
  Call call(op);
  call.data("value", value);
  call.data("base", base);
  Shape shape(value.sym_sizes());
  call.broadcast(shape, "base", base);
  check_scalar(call, shape, scalar_name, scalar);
  const Tensor y = call.result(out, shape, at::native::result_type({scalar, value, base}),
                               {scalar, value, base});
  if (!needs_work(y)) return y;

  OneHalfType one;
  const ScalarType v = one(value.scalar_type()), b = one(base.scalar_type());
  const ScalarType wide = v == b && v == y.scalar_type() ? v : at::kFloat;
  Launch launch(variant("scalar_fma", {v, b, wide}), y.device(),
                Matrix::fitting(y.sizes(), {value, base, y}, first_split(y, scalar)),
                Teams::on_pieces());
  launch.run(FmaParams{.rows = launch.grid(),
                       .value = launch.rows(value),
                       .base = launch.rows(base),
                       .y = launch.rows(y),
                       .scalar = launch.scalar(scalar),
                       .sigmoid = sigmoid});
  return y;
}

Tensor scalar_fma(const Tensor& scalar, const Tensor& value, const Tensor& base,
                  const OptionalTensor& out) {
  return fma("scalar_fma", "scalar", false, scalar, value, base, out);
}

Tensor sigmoid_scalar_fma(const Tensor& gate, const Tensor& value, const Tensor& base,
                          const OptionalTensor& out) {
  return fma("sigmoid_scalar_fma", "gate", true, gate, value, base, out);
}

Tensor scalar_fma_chain8(at::TensorList scalars, at::TensorList values, const OptionalTensor& out) {
  Call call("scalar_fma_chain8");
  REQUIRE(call, scalars.size() == CHAIN_LENGTH, "scalars must hold 8 tensors, but holds ",
          scalars.size());
  REQUIRE(call, values.size() == CHAIN_LENGTH, "values must hold 8 tensors, but holds ",
          values.size());
  Shape shape;
  const auto item = [](std::string list, size_t k) { return list + '[' + char('0' + k) + ']'; };
  for (size_t k = 0; k < CHAIN_LENGTH; ++k) {
    call.data(item("values", k), values[k]);
    call.broadcast(shape, item("values", k), values[k]);
  }
  for (size_t k = 0; k < CHAIN_LENGTH; ++k)
    check_scalar(call, shape, item("scalars", k), scalars[k]);
  std::vector<Tensor> inputs = values.vec();
  inputs.insert(inputs.end(), scalars.begin(), scalars.end());
  const Tensor y = call.result(out, shape, at::native::result_type(inputs), inputs);
  if (!needs_work(y)) return y;

  ScalarType v = values[0].scalar_type();
  for (const Tensor& value : values) v = c10::promoteTypes(v, value.scalar_type());
  inputs.resize(CHAIN_LENGTH);
  inputs.push_back(y);
  Launch launch(variant("fma_chain", {v, v == y.scalar_type() ? v : at::kFloat}), y.device(),
                Matrix::fitting(y.sizes(), inputs, first_split(y, scalars)),
                Teams::on_pieces(CHAIN_ELEMENTS));
  ChainParams params{launch.grid()};
  for (size_t k = 0; k < CHAIN_LENGTH; ++k) params.values[k] = launch.rows(values[k]);
  params.y = launch.rows(y);
  for (size_t k = 0; k < CHAIN_LENGTH; ++k) params.scalars[k] = launch.scalar(scalars[k]);
  launch.run(params);
  return y;
}

// The gradients of scalar * value: the scalar's in float32, the value's in the shape of `grad`.
std::tuple<Tensor, Tensor> scale_backward(const Tensor& grad, const Tensor& scalar,
                                          const Tensor& value, bool sigmoid, bool for_scalar,
                                          bool for_value) {
  Call call("scale_backward");
  call.data("grad", grad);
  call.data("value", value);
  Shape shape(grad.sym_sizes());
  call.broadcast(shape, "value", value);
  check_scalar(call, shape, "scalar", scalar);
  call.shape("grad", grad, shape);
  const ScalarType v = value.scalar_type();
  const Tensor d_value = for_value ? call.empty(shape, v) : Tensor();
  if (!needs_work(grad)) {
    return {for_scalar ? zeroed(call.empty(scalar.sym_sizes(), at::kFloat)) : Tensor(), d_value};
  }

  const Matrix matrix = Matrix::fitting(grad.sizes(), {grad, value}, first_split(grad, scalar));
  Launch launch(variant("scale_backward", {v, v == grad.scalar_type() ? v : at::kFloat}),
                grad.device(), matrix, Teams::on_pieces());
  const ScaleBackwardParams params{.rows = launch.grid(),
                                   .dy = launch.rows(grad),
                                   .value = launch.rows(value),
                                   .d_value = launch.rows(d_value),
                                   .scalar = launch.scalar(scalar),
                                   .sigmoid = sigmoid,
                                   .d_scalar_wanted = for_scalar};
  // Each piece of each row writes its own share of the scalar's gradient.
  if (!shape.empty()) {
    std::fill(shape.begin() + matrix.split, shape.end(), 1);
    shape.back() = int64_t(launch.grid().pieces);
  }
  const Tensor shares = for_scalar ? call.empty(shape, at::kFloat) : Tensor();
  launch.elements(shares).run(params);
  return {for_scalar ? summed_to(shares, scalar.sizes()) : Tensor(), d_value};
}

void product_gradient(Backward& b, const char* scalar, const char* value, bool sigmoid,
                      size_t k = 0) {
  if (!b.needs(scalar, k) && !b.needs(value, k)) return;
  const auto saved = [&](const char* name) {
    return b[name].isList() ? b[name].toListRef()[k] : b[name];
  };
  const auto grads = call_op(
      "scale_backward",
      {b.grad(), saved(scalar), saved(value), sigmoid, b.needs(scalar, k), b.needs(value, k)});
  b.set(scalar, grads[0], k);
  b.set(value, grads[1], k);
}

void fma_gradient(Backward& b) {
  const bool sigmoid = b.op() == "sigmoid_scalar_fma";
  product_gradient(b, sigmoid ? "gate" : "scalar", "value", sigmoid);
  b.set("base", b.grad());
}

void chain_gradient(Backward& b) {
  for (size_t k = 0; k < CHAIN_LENGTH; ++k) product_gradient(b, "scalars", "values", false, k);
}

} // namespace

DEFINE_OPS(ops) {
  using T = const Tensor&;
  ops.elementwise<T, T, T>("scalar_fma", "Tensor scalar, Tensor value, Tensor base", scalar_fma,
                           {{"scalar", "value"}, fma_gradient});
  ops.elementwise<T, T, T>("sigmoid_scalar_fma", "Tensor gate, Tensor value, Tensor base",
                           sigmoid_scalar_fma, {{"gate", "value"}, fma_gradient});
  ops.elementwise<at::TensorList, at::TensorList>(
      "scalar_fma_chain8", "Tensor[] scalars, Tensor[] values", scalar_fma_chain8,
      {{"scalars", "values"}, chain_gradient});
  ops.backward_op(
      "scale_backward(Tensor grad, Tensor scalar, Tensor value, bool sigmoid, bool for_scalar,"
      " bool for_value) -> (Tensor d_scalar, Tensor d_value)",
      scale_backward);
}

} // namespace metaltile
