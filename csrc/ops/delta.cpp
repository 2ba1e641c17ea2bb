// The gated delta rule: over sequences, with its backward pass, and for one decoded token.
#include "params/delta.h"

#include "ops/common/launch.h"
#include "ops/common/memory.h"
#include "ops/common/overlap.h"
#include "ops/common/registry.h"
#include "ops/common/sequences.h"

namespace metaltile {
namespace {

// For estimates of work: a step of this many elements of a state takes as long as reading one.
constexpr int64_t STEPS_IN_AN_ELEMENT = 8;

Traits traits_of(const Tensor& t) {
  return backend_of(t.device()).traits(t.device());
}

// The host side of `State` in metal/lib/state.h: how the columns of a state are shared out.
struct Blocks {
  Blocks(const Tensor& on, int64_t rows, int64_t width, int64_t of_thread, int64_t of_group) {
    const bool serial = traits_of(on).simd_width == 1;
    const int64_t columns = serial ? CPU_STATE_COLUMNS : of_group;
    count = ceil_div(width, columns);
    threads = serial ? 1 : columns / of_thread * rows / LANE_STATE_ROWS;
    token_work = rows * columns / STEPS_IN_AN_ELEMENT;
  }
  int64_t count, threads, token_work;
};

int64_t padded_rows(int64_t key_width) {
  return key_width <= 128 ? 128 : WIDEST_DELTA_KEY;
}

void check_keys(Call& call, const Tensor& q, const Tensor& k, int64_t dims, const char* meaning) {
  call.data("q", q);
  call.dims("q", q, dims, meaning);
  call.data("k", k, q.sym_sizes(), q.scalar_type());
  REQUIRE(call, q.sym_size(-1) > 0 && q.sym_size(-1) <= WIDEST_DELTA_KEY,
          "the key size must be from 1 to ", WIDEST_DELTA_KEY, ", but is ", q.sym_size(-1));
  REQUIRE(call, q.sym_size(-2) > 0, "q must have a head");
}

DeltaShape shape_of(const Call& call, const Tensor& q, int64_t heads, int64_t value_width) {
  REQUIRE(call, heads * value_width < 1 << 23,
          "v must have under 2^23 numbers for a token, but has ", heads * value_width);
  return {.heads = uint32_t(heads),
          .sharing = uint32_t(heads / q.size(-2)),
          .key_width = uint32_t(q.size(-1)),
          .value_width = uint32_t(value_width),
          .parts = uint32_t(ceil_div(value_width, ACROSS_ROWS))};
}

// `cu_seqlens` as int32 that rises from 0 to `tokens`. If it did not, the op `caller` raises.
Tensor sequence_bounds(const Tensor& given, c10::SymInt tokens, std::string_view caller) {
  Call call(caller);
  count_sequences(call, given, tokens, 1);
  const Tensor bounds = call.empty(given.sym_sizes(), at::kInt);
  if (!needs_work(bounds)) return bounds;
  Launch launch(variant("sequence_bounds", {given.scalar_type()}), given.device());
  BoundsParams p{{given.stride(0)},
                 uint32_t(given.size(0)),
                 uint32_t(tokens.expect_int()),
                 complaint(c10::str(caller, ": cu_seqlens must rise from 0 to the number of ",
                                    "tokens, but has in a wrong place "))};
  launch.elements(given).elements(bounds).report().run_in_slices(p, p.first_group, 1, 1, p.count);
  return bounds;
}

// [batch, length, heads, channels] as [tokens, heads, channels], with contiguous channels.
Tensor by_token(const Tensor& t) {
  const bool even = t.size(0) == 1 || t.size(1) == 1 || t.stride(0) == t.size(1) * t.stride(1);
  return (even && (t.size(3) == 1 || t.stride(3) == 1) ? t : contiguous(t)).flatten(0, 1);
}

// The checked arguments of a call, and the launches that its two directions share.
class Rule {
 public:
  Rule(Call& call, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
       const Tensor& beta, const Tensor& state, const Tensor& cu_seqlens)
      : q(q), k(k), v(v), call_(call), g_(g), beta_(beta), cu_seqlens_(cu_seqlens) {
    check_keys(call, q, k, 4, "[batch, tokens, heads, channels]");
    call.dims("v", v, 4, "[batch, tokens, heads, channels]");
    const auto size = q.sym_sizes();
    const c10::SymInt heads = v.sym_size(2);
    call.data("v", v, {size[0], size[1], heads, v.sym_size(3)}, q.scalar_type());
    REQUIRE(call, heads % size[2] == 0, "the heads of q must divide the ", heads,
            " heads of v, but are ", size[2]);
    call.data("g", g, without_last(v));
    call.data("beta", beta, without_last(v));
    states = {count_sequences(call, cu_seqlens, size[0], size[1]), heads, size[3], v.sym_size(3)};
    call.data("state", state, states, at::kFloat);
  }

  // Lays out the inputs, and computes the `Gate`s. It comes before any other launch.
  void begin() {
    const int64_t length = q.size(1);
    q = by_token(q), k = by_token(k), v = by_token(v);
    shape = shape_of(call_, q, v.size(1), v.size(2));
    shape.sequences = states[0].expect_int();
    shape.length = length;
    shape.packed = cu_seqlens_.defined();
    if (shape.packed) bounds = sequence_bounds(cu_seqlens_, tokens(), "gated_delta_rule");
    gates = floats({tokens(), shape.heads, GATES});
    Launch launch = on_key_heads("delta_gates", shape.key_width);
    const GatesParams p{launch.grid(),
                        shape,
                        launch.strided<TokenStrides>(q),
                        launch.strided<TokenStrides>(k),
                        {1, scalar_kind(g_.scalar_type())},
                        {1, scalar_kind(beta_.scalar_type())}};
    launch.elements(contiguous(g_)).elements(contiguous(beta_)).elements(gates).run(p);
  }

  // A team, within a SIMD group, for each token and key head.
  Launch on_key_heads(const char* kernel, int64_t width) const {
    REQUIRE(call_, tokens() * q.size(1) <= UINT32_MAX, "there must be under 2^32 rows of heads");
    Teams teams = Teams::on_whole_rows(8);
    teams.most_threads = 32;
    return {variant(kernel, {q.scalar_type()}), q.device(),
            Matrix({tokens() * q.size(1), width}, 1), teams};
  }

  // Runs `delta_sweep` from `initial`, and returns the states at which it ends.
  Tensor sweep(Sweep kind, const Tensor& x, const Tensor& initial, const Tensor& y,
               const Tensor& kept = {}, const Tensor& dots = {}) const {
    constexpr const char* KINDS[] = {"SWEEP_OUTPUT", "SWEEP_REPLAY", "SWEEP_REVERSE"};
    const int64_t rows = padded_rows(shape.key_width);
    const Blocks blocks(q, rows, shape.value_width, SWEEP_THREAD_COLUMNS, SWEEP_COLUMNS);
    const Tensor last = call_.empty(states, at::kFloat);
    Launch launch(variant("delta_sweep",
                          {KINDS[kind], q.scalar_type(), std::string_view(std::to_string(rows))}),
                  q.device());
    SweepParams p{shape, launch.strided<TokenStrides>(q), launch.strided<TokenStrides>(k),
                  launch.strided<TokenStrides>(x),
                  launch.other_rows(initial.defined() ? contiguous(initial) : initial)};
    launch.elements(kept).elements(y).elements(dots).elements(last).elements(gates).elements(
        bounds);

    // A watchdog limits the tokens of a launch, as well as its groups.
    const Traits traits = traits_of(q);
    const int64_t longest = shape.packed ? tokens() : shape.length;
    const uint64_t allowed = traits.slice_work / traits.resident_groups / blocks.token_work;
    const int64_t step =
        ceil_div(std::clamp<uint64_t>(allowed, 1, longest), SEGMENT_TOKENS) * SEGMENT_TOKENS;
    const int64_t slices = ceil_div(longest, step);
    for (int64_t n = 0; n < slices; ++n) {
      const int64_t slice = kind == SWEEP_REVERSE ? slices - 1 - n : n;
      p.from = slice * step, p.to = p.from + step, p.resumes = n > 0;
      // Few packed sequences can be long enough to reach a late slice.
      const int64_t mean = tokens() / shape.sequences / (shape.packed ? slice + 1 : 1) + 1;
      launch.run_in_slices(p, p.first_group, int64_t(shape.sequences) * shape.heads * blocks.count,
                           blocks.threads, std::min(mean, step) * blocks.token_work);
    }
    return last;
  }

  int64_t tokens() const { return q.size(0); }
  Tensor floats(c10::IntArrayRef sizes) const {
    return call_.empty(c10::fromIntArrayRefSlow(sizes), at::kFloat);
  }
  // What no token has changed.
  Tensor unchanged(const Tensor& state) const {
    const Tensor same = call_.empty(states, at::kFloat);
    if (state.defined() && needs_work(same)) copy_into(same, state);
    return state.defined() ? same : zeroed(same);
  }

  Tensor q, k, v, gates, bounds;
  Shape states;
  DeltaShape shape{};

 private:
  Call& call_;
  Tensor g_, beta_, cu_seqlens_;
};

std::tuple<Tensor, Tensor> gated_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v,
                                            const Tensor& g, const Tensor& beta,
                                            const OptionalTensor& given_state,
                                            const OptionalTensor& cu_seqlens) {
  Call call("gated_delta_rule");
  const Tensor state = or_undefined(given_state);
  Rule rule(call, q, k, v, g, beta, state, or_undefined(cu_seqlens));
  const Tensor o = call.empty(v.sym_sizes(), v.scalar_type());
  if (!needs_work(o)) return {o, rule.unchanged(state)};
  rule.begin();
  return {o, rule.sweep(SWEEP_OUTPUT, rule.v, state, o)};
}

// The gradients of q, k, v, g, beta and the state. The last three are in float32.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> gated_delta_rule_backward(
    const Tensor& grad, const OptionalTensor& given_grad_state, const Tensor& q, const Tensor& k,
    const Tensor& v, const Tensor& g, const Tensor& beta, const OptionalTensor& given_state,
    const OptionalTensor& cu_seqlens, std::array<bool, 3> wanted) {
  Call call("gated_delta_rule_backward");
  const Tensor state = or_undefined(given_state), grad_state = or_undefined(given_grad_state);
  Rule rule(call, q, k, v, g, beta, state, or_undefined(cu_seqlens));
  const ScalarType dtype = q.scalar_type();
  call.data("grad", grad, v.sym_sizes(), dtype);
  call.data("grad_state", grad_state, rule.states, at::kFloat);
  const auto like = [&](const Tensor& t, int i) {
    return wanted[i] ? call.empty(t.sym_sizes(), dtype) : Tensor();
  };
  const Tensor dg = call.empty(g.sym_sizes(), at::kFloat);
  const Tensor d_beta = call.empty(g.sym_sizes(), at::kFloat);
  if (!needs_work(v)) {
    return {zeroed(like(q, 0)), zeroed(like(k, 1)), like(v, 2),
            zeroed(dg),         zeroed(d_beta),     rule.unchanged(grad_state)};
  }

  rule.begin();
  const DeltaShape& shape = rule.shape;
  const int64_t tokens = rule.tokens(), slots = tokens / SEGMENT_TOKENS + shape.sequences;
  const int64_t state_size = int64_t(shape.key_width) * shape.value_width;
  const Tensor d_o = by_token(grad);
  const Tensor predicted = rule.floats(d_o.sizes()), future = rule.floats(d_o.sizes());
  Tensor states = rule.floats({slots, shape.heads, state_size});
  Tensor gradients = rule.floats(states.sizes());
  rule.sweep(SWEEP_REPLAY, rule.v, state, {}, states, predicted);
  const Tensor d_state = rule.sweep(SWEEP_REVERSE, d_o, grad_state, {}, gradients, future);

  const Tensor for_q = rule.floats({tokens, shape.heads, shape.parts, shape.key_width});
  const Tensor for_k = rule.floats(for_q.sizes());
  const auto bind = [&](Launch& launch) {
    const DeltaBackwardParams p{launch.grid(),
                                shape,
                                launch.strided<TokenStrides>(rule.q),
                                launch.strided<TokenStrides>(rule.k),
                                launch.strided<TokenStrides>(rule.v),
                                launch.strided<TokenStrides>(d_o)};
    launch.elements(predicted)
        .elements(future)
        .elements(rule.gates)
        .elements(for_q)
        .elements(for_k);
    return p;
  };
  const Blocks blocks(q, ACROSS_ROWS, shape.key_width, ACROSS_THREAD_COLUMNS, ACROSS_COLUMNS);
  for (const bool reverse : {true, false}) {
    Launch launch(variant("delta_across", {reverse ? "true" : "false", dtype}), q.device());
    DeltaBackwardParams p = bind(launch);
    launch.elements(reverse ? gradients : states).elements(rule.bounds);
    launch.run_in_slices(p, p.first_group, slots * shape.heads * shape.parts * blocks.count,
                         blocks.threads, SEGMENT_TOKENS * blocks.token_work);
  }

  const Tensor dq = like(q, 0), dk = like(k, 1), dv = like(v, 2);
  Launch finish =
      rule.on_key_heads("delta_gradients", std::max(shape.key_width, shape.value_width));
  DeltaBackwardParams p = bind(finish);
  p.dq = finish.other_rows(dq), p.dk = finish.other_rows(dk), p.dv = finish.other_rows(dv);
  finish.elements(d_beta).costs(8 * shape.sharing).run(p);

  Teams whole_groups = Teams::on_whole_rows(MAP_ELEMENTS);
  whole_groups.least_threads = MAX_THREADS;
  Launch decays(variant("delta_decay_gradient", {at::kFloat}), q.device(),
                Matrix(states.sizes(), 2), whole_groups);
  p.rows = decays.grid();
  decays.rows(states);
  decays.elements(gradients).elements(d_state).elements(rule.gates).elements(rule.bounds);
  decays.elements(dg).run(p);
  return {dq, dk, dv, dg, d_beta, d_state};
}

void rule_gradient(Backward& b) {
  const Tensor& v = b["v"].toTensor();
  const std::array<bool, 3> wanted = {b.needs("q"), b.needs("k"), b.needs("v")};
  const auto grads =
      call_op("gated_delta_rule_backward",
              {b.grad().isNone() ? v.new_zeros_symint(v.sym_sizes()) : b.grad(), b.grad(1), b["q"],
               b["k"], v, b["g"], b["beta"], b["state"], b["cu_seqlens"], wanted});
  size_t i = 0;
  for (const char* name : {"q", "k", "v", "g", "beta", "state"}) b.set(name, grads[i++]);
}

// Steps are recorded and replayed, so the plan depends on no tensor's values.
Tensor gated_delta_step(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& z,
                        const Tensor& a, const Tensor& b, const Tensor& conv_weight,
                        const Tensor& a_log, const Tensor& dt_bias, const Tensor& norm_weight,
                        const Tensor& conv_state, const Tensor& state, double eps) {
  Call call("gated_delta_step");
  const ScalarType dtype = q.scalar_type();
  check_keys(call, q, k, 3, "[batch, heads, channels]");
  call.dims("v", v, 4, "[batch, key heads, value heads of each, channels]");
  const auto size = q.sym_sizes();
  const c10::SymInt heads = size[1] * v.sym_size(2), width = v.sym_size(3);
  call.data("v", v, {size[0], size[1], v.sym_size(2), width}, dtype);
  REQUIRE(call, heads * width > 0, "v must have a head and a channel");
  call.data("z", z, v.sym_sizes(), dtype);
  call.data("a", a, without_last(v), dtype);
  call.data("b", b, without_last(v), dtype);
  const c10::SymInt channels = size[1] * size[2] * 2 + heads * width;
  call.dims("conv_weight", conv_weight, 2, "[channels, taps]");
  const c10::SymInt taps = conv_weight.sym_size(1);
  call.data("conv_weight", conv_weight, {channels, taps}, dtype);
  REQUIRE(call, taps > 0, "conv_weight must have a tap");
  call.data("a_log", a_log, {heads});
  call.data("dt_bias", dt_bias, {heads});
  call.data("norm_weight", norm_weight, {width}, dtype);
  call.data("conv_state", conv_state, {size[0], channels, taps}, dtype);
  call.data("state", state, {size[0], heads, size[2], width}, at::kFloat);
  call.epsilon(eps);
  check_writable(call, "conv_state", conv_state,
                 {state, q, k, v, z, a, b, conv_weight, a_log, dt_bias, norm_weight});
  check_writable(call, "state", state,
                 {q, k, v, z, a, b, conv_weight, a_log, dt_bias, norm_weight});
  for (const Tensor& written : {conv_state, state}) written.unsafeGetTensorImpl()->bump_version();
  const Tensor y = call.empty(v.sym_sizes(), dtype);
  if (!needs_work(y)) return y;

  const DeltaShape shape = shape_of(call, q, heads.expect_int(), v.size(3));
  const bool serial = traits_of(q).simd_width == 1;
  const Tensor window = contiguous(conv_state), states = contiguous(state);
  const Tensor mixed = call.empty({size[0], channels}, at::kFloat);
  Launch conv(variant("delta_step_conv", {dtype}), q.device());
  StepConvParams c{shape, conv.strided<GroupedStrides>(q), conv.strided<GroupedStrides>(k),
                   conv.strided<GroupedStrides>(v), uint32_t(conv_weight.size(1))};
  conv.elements(contiguous(conv_weight)).elements(window).elements(mixed);
  conv.run_in_slices(c, c.first_group, q.size(0) * (2 * q.size(1) + shape.heads),
                     serial ? 1 : SMALL_TILE_GROUP, 8 * c.taps * shape.key_width);

  const int64_t rows = padded_rows(shape.key_width);
  Launch step(variant("delta_step", {dtype, std::string_view(std::to_string(rows))}), q.device());
  const auto strides = [](const Tensor& t) {
    return GroupedStrides{t.stride(0), t.stride(1), t.stride(2)};
  };
  const auto scalar = [](const Tensor& t) {
    return RowScalar{t.stride(0), scalar_kind(t.scalar_type())};
  };
  StepParams p{shape,         step.strided<GroupedStrides>(z),
               strides(a),    strides(b),
               scalar(a_log), scalar(dt_bias),
               float(eps)};
  step.elements(a).elements(b).elements(a_log).elements(dt_bias);
  step.other_rows(norm_weight);
  step.other_rows(states);
  step.elements(mixed).starts_at(2 * q.size(1) * q.size(2));
  step.elements(call.empty(y.sym_sizes(), at::kFloat)).elements(y);
  step.run_in_slices(p, p.first_group, q.size(0) * shape.heads, serial ? 1 : MAX_THREADS,
                     2 * shape.key_width * shape.value_width);
  if (!window.is_same(conv_state)) copy_into(conv_state, window);
  if (!states.is_same(state)) copy_into(state, states);
  return y;
}

} // namespace

TORCH_LIBRARY_FRAGMENT(metaltile_host, library) {
  library.def("widest_delta_key", []() -> int64_t { return WIDEST_DELTA_KEY; });
}

DEFINE_OPS(ops) {
  const std::string inputs = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? state";
  ops.op("sequence_bounds(Tensor cu_seqlens, SymInt tokens, str caller) -> Tensor",
         sequence_bounds);
  ops.op("gated_delta_rule(" + inputs + "=None, *, Tensor? cu_seqlens=None) -> (Tensor, Tensor)",
         gated_delta_rule, {{"q", "k", "v", "g", "beta", "state", "cu_seqlens"}, rule_gradient});
  ops.backward_op("gated_delta_rule_backward(Tensor grad, Tensor? grad_state, " + inputs +
                      ", Tensor? cu_seqlens, bool[3] wanted)"
                      " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
                  gated_delta_rule_backward);
  ops.op(
      "gated_delta_step(Tensor q, Tensor k, Tensor v, Tensor z, Tensor a, Tensor b,"
      " Tensor conv_weight, Tensor a_log, Tensor dt_bias, Tensor norm_weight,"
      " Tensor(a!) conv_state, Tensor(b!) state, float eps=1e-06) -> Tensor",
      gated_delta_step);
}

} // namespace metaltile
