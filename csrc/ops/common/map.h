// The host side of metal/lib/map.h: any function of one element.
#pragma once
#include "ops/common/launch.h"
#include "params/map.h"

namespace metaltile {

// `function` is the name that the kernel source gives it.
inline Tensor map(std::string_view op, std::string_view function, const Tensor& x, ScalarType dtype,
                  const OptionalTensor& out) {
  Call call(op);
  call.data("x", x);
  const Tensor y = call.result(out, x.sym_sizes(), dtype, x);
  if (!needs_work(y)) return y;
  Launch launch(variant("map", {function, x.scalar_type(), dtype}), x.device(),
                Matrix::fitting(x.sizes(), {x, y}), Teams::on_pieces());
  launch.run(MapParams{.rows = launch.grid(), .x = launch.rows(x), .y = launch.rows(y)});
  return y;
}

// The kernel source's name for a form of GELU.
inline const char* gelu_function(std::string_view op, std::string_view approximate) {
  return Call(op).option("approximate", approximate, {"none", "tanh"}) ? "GeluTanh" : "Gelu";
}

} // namespace metaltile
