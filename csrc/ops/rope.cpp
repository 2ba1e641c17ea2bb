// Rotary position embeddings, with or without a norm of each head before them.
#include <ATen/ops/stack.h>

#include "ops/common/registry.h"
#include "ops/common/rotation.h"

namespace metaltile {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

using OptionalDtype = std::optional<ScalarType>;

Pair rotate(const Call& call, const Rotation& in, bool backward, OptionalDtype out_dtype) {
  const ScalarType x = in.q.scalar_type(), y = out_dtype.value_or(in.promoted());
  call.dtype("out_dtype", y);
  // The kernel stores q's dtype or float32, and reads tables that are at least as wide.
  const ScalarType stored = y == x ? x : at::kFloat,
                   table = c10::promoteTypes(in.promoted(), stored);
  const Tensor q_out = heads_like(in.q, stored), k_out = heads_like(in.k, stored);
  if (needs_work(q_out) || needs_work(k_out)) {
    auto [launch, p] =
        in.plan(call, variant("rope", {in.pairing(), x, in.weight_dtype(), table, stored}),
                in.q.size(1) + in.k.size(1), q_out, k_out);
    p.backward = backward;
    launch.run(p);
  }
  const auto converted = [&](const Tensor& heads) {
    if (y == stored) return heads;
    const Tensor result = heads_like(heads, y);
    if (needs_work(result)) copy_into(result, heads);
    return result;
  };
  return {converted(q_out), converted(k_out)};
}

template <bool IsBackward>
Pair rope(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin, bool interleaved,
          bool half_tables, OptionalDtype out_dtype) {
  Call call(IsBackward ? "rope_backward" : "rope");
  return rotate(call, {call, q, k, cos, sin, interleaved, half_tables}, IsBackward, out_dtype);
}

Pair qk_norm_rope(const Tensor& q, const Tensor& k, const OptionalTensor& q_weight,
                  const OptionalTensor& k_weight, const Tensor& cos, const Tensor& sin, double eps,
                  double weight_offset, std::string_view rounding, bool interleaved,
                  bool half_tables, OptionalDtype out_dtype) {
  Call call("qk_norm_rope");
  Rotation in(call, q, k, cos, sin, interleaved, half_tables);
  in.add_norms(call, or_undefined(q_weight), or_undefined(k_weight), eps, weight_offset, rounding);
  return rotate(call, in, false, out_dtype);
}

Pair rope_angles(const Tensor& positions, const Tensor& inv_freq, double scale,
                 ScalarType out_dtype) {
  Call call("rope_angles");
  check_int64(call, "positions", positions);
  call.dims("positions", positions, 2, "[batch, tokens]");
  call.data("inv_freq", inv_freq);
  call.dims("inv_freq", inv_freq, 1, "[rotating channels / 2]");
  call.dtype("out_dtype", out_dtype);
  const Shape shape = {positions.sym_size(0), positions.sym_size(1), 2 * inv_freq.sym_size(0)};
  const Tensor cos = call.empty(shape, out_dtype), sin = call.empty(shape, out_dtype);
  if (!needs_work(cos)) return {cos, sin};

  REQUIRE(call, positions.numel() <= UINT32_MAX, "there must be under 2^32 positions");
  // Few elements for each thread, since a sine takes far longer than its store.
  Launch launch(variant("rope_angles", {inv_freq.scalar_type(), out_dtype}), cos.device(),
                Matrix({positions.numel(), inv_freq.size(0)}, 1), Teams::on_pieces(4));
  launch.elements(positions).other_rows(inv_freq);
  // The results are new, so their halves are aligned if the frequencies fill whole packs.
  launch.elements(cos).elements(sin).costs(8);
  launch.run(AnglesParams{launch.grid(),
                          {positions.stride(0), positions.stride(1)},
                          uint32_t(positions.size(1)),
                          float(scale)});
  return {cos, sin};
}

constexpr const char* NAMES[] = {"q", "k"};
constexpr const char* WEIGHTS[] = {"q_weight", "k_weight"};

// cos and sin rarely need gradients, so those are left to torch's ops.
void angle_gradients(Backward& b, const Tensor (&grads)[2], bool normalised) {
  const bool interleaved = b["interleaved"].toBool(), half_tables = b["half_tables"].toBool();
  const c10::SymInt pairs = b.shape("cos").back() / (half_tables ? 1 : 2);
  const int64_t side = interleaved ? -1 : -2; // the dimension that holds a pair
  const auto in_pairs = [&](const Tensor& heads) {
    const Shape shape = interleaved ? Shape{pairs, 2} : Shape{2, pairs};
    return heads.narrow_symint(3, 0, 2 * pairs).to(at::kFloat).unflatten_symint(3, shape);
  };
  Tensor d_cos, d_sin;
  for (int i = 0; i < 2; ++i) {
    Tensor x = b[NAMES[i]].toTensor();
    if (normalised) {
      x = call_op("rms_norm",
                  {x, b[WEIGHTS[i]], b["eps"], b["weight_offset"], b["rounding"], at::kFloat})[0]
              .toTensor();
    }
    x = in_pairs(x);
    const Tensor g = in_pairs(grads[i]);
    const Tensor turned = at::stack({x.select(side, 1).neg(), x.select(side, 0)}, side);
    d_cos = i ? d_cos.add(g.mul(x).sum(1)) : g.mul(x).sum(1);
    d_sin = i ? d_sin.add(g.mul(turned).sum(1)) : g.mul(turned).sum(1);
  }
  b.set("cos", half_tables ? d_cos.sum(side) : d_cos.flatten(2));
  b.set("sin", half_tables ? d_sin.sum(side) : d_sin.flatten(2));
}

void gradient(Backward& b) {
  const bool normalised = b.op() == "qk_norm_rope";
  const Tensor some = b.grad(b.grad(0).isNone()).toTensor();
  Tensor grads[2];
  for (int i = 0; i < 2; ++i) {
    grads[i] = b.grad(i).isNone() ? some.new_zeros_symint(b.shape(NAMES[i])) : b.grad(i).toTensor();
    grads[i] = grads[i].to(c10::promoteTypes(some.scalar_type(), b.dtype("q")));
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
  const bool is_final = !normalised && grads[0].scalar_type() == b.dtype("q");
  const auto turned = call_op(
      "rope_backward",
      {grads[0], grads[1], b["cos"].toTensor().to(dtype), b["sin"].toTensor().to(dtype),
       b["interleaved"], b["half_tables"], is_final ? c10::IValue(b.dtype("q")) : c10::IValue()});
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
  const std::string forms = c10::str(ROPE_FORMS, ", ScalarType? out_dtype=None)");
  const std::string pair = forms + " -> (Tensor q_out, Tensor k_out)";
  ops.op("rope(Tensor q, Tensor k, Tensor cos, Tensor sin, *, " + pair, rope<false>,
         {{"cos", "sin"}, gradient, keep_heads_for_angles});
  ops.op(
      "qk_norm_rope(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin,"
      " float eps=1e-06, *, float weight_offset=0., str rounding='once', " +
          pair,
      qk_norm_rope, {{"q", "k", "q_weight", "k_weight", "cos", "sin"}, gradient});
  ops.op(
      "rope_angles(Tensor positions, Tensor inv_freq, float scale=1., *, ScalarType "
      "out_dtype=float)"
      " -> (Tensor cos, Tensor sin)",
      rope_angles);
  ops.backward_op("rope_backward(Tensor grad_q, Tensor grad_k, Tensor cos, Tensor sin, " + forms +
                      " -> (Tensor d_q, Tensor d_k)",
                  rope<true>);
}

} // namespace metaltile
