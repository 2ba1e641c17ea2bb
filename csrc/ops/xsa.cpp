// The projection of exclusive self-attention.
#include "ops/common/heads.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

// Returns the dtype of the result.
ScalarType check(Call& call, const Tensor& y, const Tensor& v, double eps, const Tensor& strength) {
  call.data("y", y);
  call.dims("y", y, 4, HEADS_LAYOUT);
  call.has_rows("y", y);
  check_shared_heads(call, "v", v, y);
  call.shape("v", v, {y.sym_size(0), v.sym_size(1), y.sym_size(2), y.sym_size(3)});
  call.epsilon(eps);
  call.data("strength", strength, {y.sym_size(1)});
  return c10::promoteTypes(y.scalar_type(), v.scalar_type());
}

// Adds the buffers that both kernels start with. In the backward pass `out` is its gradient.
XsaParams bind_inputs(const Call& call, Launch& launch, const Tensor& y, const Tensor& v,
                      const Tensor& out, const Tensor& strength, double eps) {
  XsaParams p{.grid = head_rows(call, launch, y),
              .y = launch.strided<HeadStrides>(y),
              .v = launch.strided<HeadStrides>(v),
              .out = launch.strided<HeadStrides>(out),
              .strength = {0, SCALAR_ON_HOST, 1.0f},
              .sharing = uint32_t(y.size(1) / v.size(1)),
              .eps = float(eps)};
  if (strength.defined())
    p.strength = {strength.stride(0), scalar_kind(strength.scalar_type()), 0.0f};
  launch.elements(strength);
  return p;
}

Tensor xsa_project(const Tensor& y, const Tensor& v, double eps,
                   const OptionalTensor& given_strength) {
  Call call("xsa_project");
  const Tensor strength = or_undefined(given_strength);
  const ScalarType dtype = check(call, y, v, eps, strength);
  const Tensor out = heads_like(y, dtype);
  if (!needs_work(out)) return out;
  Launch launch = head_rows_launch(variant("xsa_project", {dtype}), y);
  launch.run(bind_inputs(call, launch, y, v, out, strength, eps));
  return out;
}

// The gradients of v and of the strength are not yet summed: they have an entry for each row of y.
std::tuple<Tensor, Tensor, Tensor> xsa_project_backward(const Tensor& grad, const Tensor& y,
                                                        const Tensor& v, double eps,
                                                        const OptionalTensor& given_strength,
                                                        bool for_y, bool for_v, bool for_strength) {
  Call call("xsa_project_backward");
  const Tensor strength = or_undefined(given_strength);
  const ScalarType dtype = check(call, y, v, eps, strength);
  call.data("grad", grad, y.sym_sizes());
  const Tensor dy = for_y ? heads_like(y, dtype) : Tensor(),
               dv = for_v ? heads_like(y, dtype) : Tensor();
  const Tensor d_strength = for_strength ? call.empty(without_last(y), at::kFloat) : Tensor();
  if (!needs_work(y)) return {dy, dv, zeroed(d_strength)};
  Launch launch = head_rows_launch(variant("xsa_project_backward", {dtype}), y);
  XsaParams p = bind_inputs(call, launch, y, v, grad, strength, eps);
  p.dy = launch.strided<HeadStrides>(dy);
  p.dv = launch.strided<HeadStrides>(dv);
  p.dy_wanted = for_y;
  p.dv_wanted = for_v;
  p.d_strength_wanted = for_strength;
  launch.elements(d_strength).run(p);
  return {dy, dv, d_strength};
}

void gradient(Backward& b) {
  // In float32 where several heads share v, so that their sum is rounded only once.
  const c10::SymInt heads = b.shape("y")[1], shared = b.shape("v")[1];
  const bool summed = b.needs("v") && heads != shared;
  const Tensor v = summed ? b["v"].toTensor().to(at::kFloat) : b["v"].toTensor();
  const auto grads = call_op("xsa_project_backward",
                             {b.grad(), b["y"], v, b["eps"], b["strength"], b.needs("y"),
                              b.needs("v"), b.needs("strength")});
  b.set("y", grads[0]);
  b.set(
      "v",
      summed ? grads[1].toTensor().unflatten_symint(1, {shared, heads / shared}).sum(2) : grads[1]);
  if (b.needs("strength")) b.set("strength", grads[2].toTensor().sum(c10::IntArrayRef{0, 2}));
}

} // namespace

DEFINE_OPS(ops) {
  ops.op("xsa_project(Tensor y, Tensor v, float eps=1e-06, *, Tensor? strength=None) -> Tensor",
         xsa_project, {{"y", "v", "strength"}, gradient});
  ops.backward_op(
      "xsa_project_backward(Tensor grad, Tensor y, Tensor v, float eps, Tensor? strength,"
      " bool for_y, bool for_v, bool for_strength) -> (Tensor d_y, Tensor d_v, Tensor d_strength)",
      xsa_project_backward);
}

} // namespace metaltile
