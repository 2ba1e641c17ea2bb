// Casts between float32, float16 and bfloat16.
#include "ops/common/map.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

void define_cast(Registry& ops, const char* name, const char* function, ScalarType dtype,
                 Gradient gradient) {
  const auto run = [=](const Tensor& x, const OptionalTensor& out) {
    return map(name, function, x, dtype, out);
  };
  ops.elementwise<const Tensor&>(name, "Tensor x", run, std::move(gradient));
}

void cast_gradient(Backward& b) {
  b.set("x", b.grad());
}

void silu_gradient(Backward& b) {
  b.set("x", call_op("unary_backward", {b.grad(), b["x"], "Silu"})[0]);
}

} // namespace

DEFINE_OPS(ops) {
  define_cast(ops, "cast_to_f32", "Identity", at::kFloat, {{}, cast_gradient});
  define_cast(ops, "cast_f32_f16", "Identity", at::kHalf, {{}, cast_gradient});
  define_cast(ops, "cast_f32_bf16", "Identity", at::kBFloat16, {{}, cast_gradient});
  define_cast(ops, "silu_cast_to_f32", "Silu", at::kFloat, {{"x"}, silu_gradient});
}

} // namespace metaltile
