// Rotary position embeddings, with or without a norm of each head before them.
#include "params/rope.h"

#include <ATen/ops/cat.h>

#include "ops/common/heads.h"
#include "ops/common/launch.h"
#include "ops/common/norm.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

struct Norms {
  Tensor q_weight, k_weight;
  std::optional<NormOptions> options;
};

void check(Call& call, const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin) {
  call.data("q", q);
  call.dims("q", q, 4, HEADS_LAYOUT);
  call.has_rows("q", q);
  call.dims("k", k, 4, HEADS_LAYOUT);
  const auto size = q.sym_sizes();
  call.data("k", k, {size[0], k.sym_size(1), size[2], size[3]}, q.scalar_type());
  call.dims("cos", cos, 3, "[batch or 1, tokens, rotating channels]");
  call.data("cos", cos,
            {cos.sym_size(0) == 1 ? c10::SymInt(1) : size[0], size[2], cos.sym_size(2)});
  call.data("sin", sin, cos.sym_sizes(), cos.scalar_type());
  REQUIRE(call, cos.sym_size(2) % 2 == 0 && cos.sym_size(2) <= size[3],
          "the last dimension of cos must be even and at most q's, ", size[3], ", but is ",
          cos.sym_size(2));
}

Pair rotate(Call& call, const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
            const Norms& norms, bool backward) {
  const ScalarType x = q.scalar_type(), y = c10::promoteTypes(x, cos.scalar_type());
  const Tensor q_out = heads_like(q, y), k_out = heads_like(k, y);
  if (!needs_work(q_out) && !needs_work(k_out)) return {q_out, k_out};

  const int64_t heads = q.size(1) + k.size(1), rows = q.size(0) * q.size(2) * heads;
  REQUIRE(call, rows <= UINT32_MAX, "q and k must have under 2^32 heads in all, but have ", rows);
  const auto is_x = [&](const Tensor& weight) {
    return !weight.defined() || weight.scalar_type() == x;
  };
  const ScalarType w = is_x(norms.q_weight) && is_x(norms.k_weight) ? x : at::kFloat;
  Launch launch(variant("rope", {x, w, y}), q.device(), Matrix({rows, q.size(3)}, 1),
                Teams::on_whole_rows(16));
  RopeParams p{launch.grid()};
  p.q.input = launch.strided<HeadStrides>(q);
  p.k.input = launch.strided<HeadStrides>(k);
  p.q.output = launch.strided<HeadStrides>(q_out);
  p.k.output = launch.strided<HeadStrides>(k_out);
  p.cos = launch.strided<AngleStrides>(cos);
  p.sin = launch.strided<AngleStrides>(sin);
  p.norm = norms.options.value_or(NormOptions{});
  p.tokens = q.size(2);
  p.q_heads = q.size(1);
  p.heads = heads;
  p.pairs = cos.size(2) / 2;
  p.normalise = norms.options.has_value();
  p.backward = backward;
  launch.other_rows(norms.q_weight);
  launch.other_rows(norms.k_weight);
  launch.starts_at(p.pairs).run(p);
  return {q_out, k_out};
}

template <bool IsBackward>
Pair rope(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin) {
  Call call(IsBackward ? "rope_backward" : "rope");
  check(call, q, k, cos, sin);
  return rotate(call, q, k, cos, sin, {}, IsBackward);
}

Pair qk_norm_rope(const Tensor& q, const Tensor& k, const Tensor& q_weight, const Tensor& k_weight,
                  const Tensor& cos, const Tensor& sin, double eps, double weight_offset,
                  std::string_view rounding) {
  Call call("qk_norm_rope");
  check(call, q, k, cos, sin);
  norm_options(call, q, "q_weight", q_weight, eps, weight_offset, rounding);
  const NormOptions options =
      norm_options(call, k, "k_weight", k_weight, eps, weight_offset, rounding);
  return rotate(call, q, k, cos, sin, {q_weight, k_weight, options}, false);
}

constexpr const char* NAMES[] = {"q", "k"};
constexpr const char* WEIGHTS[] = {"q_weight", "k_weight"};

// cos and sin rarely need gradients, so those are left to torch's ops.
void angle_gradients(Backward& b, const Tensor (&grads)[2], bool normalised) {
  const c10::SymInt pairs = b.shape("cos")[2] / 2;
  Tensor d_cos, d_sin;
  for (int i = 0; i < 2; ++i) {
    Tensor x = b[NAMES[i]].toTensor();
    if (normalised) {
      x = call_op("rms_norm",
                  {x, b[WEIGHTS[i]], b["eps"], b["weight_offset"], b["rounding"], at::kFloat})[0]
              .toTensor();
    }
    x = x.narrow_symint(3, 0, 2 * pairs).to(at::kFloat);
    const Tensor g = grads[i].narrow_symint(3, 0, 2 * pairs).to(at::kFloat);
    const Tensor turned =
        at::cat({x.narrow_symint(3, pairs, pairs).neg(), x.narrow_symint(3, 0, pairs)}, 3);
    d_cos = i ? d_cos.add(g.mul(x).sum(1)) : g.mul(x).sum(1);
    d_sin = i ? d_sin.add(g.mul(turned).sum(1)) : g.mul(turned).sum(1);
  }
  b.set("cos", d_cos);
  b.set("sin", d_sin);
}

void gradient(Backward& b) {
  const bool normalised = b.op() == "qk_norm_rope";
  const Tensor some = b.grad(b.grad(0).isNone()).toTensor();
  Tensor grads[2];
  for (int i = 0; i < 2; ++i) {
    grads[i] = b.grad(i).isNone() ? some.new_zeros_symint(b.shape(NAMES[i])) : b.grad(i).toTensor();
  }
  if (b.needs("cos") || b.needs("sin")) angle_gradients(b, grads, normalised);
  for (int i = 0; i < 2; ++i) {
    const bool frozen = !b.needs(NAMES[i]) && !(normalised && b.needs(WEIGHTS[i]));
    if (frozen) grads[i] = grads[i].narrow(1, 0, 0);
  }
  // The gradient of a weight of another dtype must not go through 16 bits. Giving rope_backward
  // float32 angles makes its result float32.
  const auto is_fine = [&](const char* weight) {
    return b.needs(weight) && b.dtype(weight) != b.dtype("cos");
  };
  const ScalarType dtype =
      normalised && (is_fine(WEIGHTS[0]) || is_fine(WEIGHTS[1])) ? at::kFloat : b.dtype("cos");
  const auto turned =
      call_op("rope_backward",
              {grads[0], grads[1], b["cos"].toTensor().to(dtype), b["sin"].toTensor().to(dtype)});
  for (int i = 0; i < 2; ++i) {
    if (!normalised) {
      b.set(NAMES[i], turned[i]);
    } else if (b.needs(NAMES[i]) || b.needs(WEIGHTS[i])) {
      // Token by token, which is how the heads usually lie in memory.
      const auto by_token = [](const c10::IValue& heads) {
        return heads.toTensor().transpose(1, 2);
      };
      const auto d = call_op("rms_norm_backward",
                             {by_token(turned[i]),
                              {},
                              by_token(b[NAMES[i]]),
                              b[WEIGHTS[i]],
                              b["eps"],
                              b["weight_offset"],
                              b.needs(NAMES[i]),
                              b.needs(WEIGHTS[i])});
      if (b.needs(NAMES[i])) b.set(NAMES[i], by_token(d[0]));
      b.set(WEIGHTS[i], d[1]);
    }
  }
}

void keep_heads_for_angles(c10::ArrayRef<c10::IValue> arguments, std::vector<std::string>& saves) {
  if (arguments[2].toTensor().requires_grad() || arguments[3].toTensor().requires_grad()) {
    saves.insert(saves.end(), {"q", "k"});
  }
}

} // namespace

DEFINE_OPS(ops) {
  const std::string pair = " -> (Tensor q_out, Tensor k_out)";
  ops.op("rope(Tensor q, Tensor k, Tensor cos, Tensor sin)" + pair, rope<false>,
         {{"cos", "sin"}, gradient, keep_heads_for_angles});
  ops.op(
      "qk_norm_rope(Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin,"
      " float eps=1e-06, *, float weight_offset=0., str rounding='once')" +
          pair,
      qk_norm_rope, {{"q", "k", "q_weight", "k_weight", "cos", "sin"}, gradient});
  ops.backward_op(
      "rope_backward(Tensor grad_q, Tensor grad_k, Tensor cos, Tensor sin) -> (Tensor d_q, Tensor "
      "d_k)",
      rope<true>);
}

} // namespace metaltile
