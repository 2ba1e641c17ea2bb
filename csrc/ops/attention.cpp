// Attention and exclusive self-attention, by our kernels or through torch's. Which of the two a
// call takes is decided in torch_metaltile/tuning/choices.py.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <numbers>

#include "backends/recorder.h"
#include "ops/common/heads.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

constexpr int64_t WIDEST_HEAD = 256;
// The kernels take head sizes that are multiples of this.
constexpr int64_t HEAD_STEP = 8;
// For estimates of work: this many multiplications take about as long as reading one element.
constexpr int64_t PRODUCTS_IN_AN_ELEMENT = 32;

struct Inputs {
  Tensor q, k, v, mask;
  bool causal;
  std::optional<double> scale;
  std::optional<int64_t> window;
  std::optional<double> softcap;
  Tensor sinks;

  void check(Call& call) const {
    call.data("q", q);
    call.dims("q", q, 4, HEADS_LAYOUT);
    check_shared_heads(call, "k", k, q);
    const auto size = q.sym_sizes();
    call.data("k", k, {size[0], k.sym_size(1), k.sym_size(2), size[3]}, q.scalar_type());
    call.data("v", v, k.sym_sizes(), q.scalar_type());
    REQUIRE(call, !window || *window > 0, "window must be 1 or more, but is ", *window);
    call.positive("softcap", softcap);
    call.data("sinks", sinks, {size[1]});
    if (!mask.defined()) return;
    if (mask.scalar_type() != at::kBool) call.dtype("attn_mask, if not bool,", mask.scalar_type());
    call.on_device("attn_mask", mask);
    REQUIRE(call, at::is_expandable_to(mask.sym_sizes(), scores()), "attn_mask must broadcast to ",
            c10::SymIntArrayRef(scores()), ", but has shape ", mask.sym_sizes());
  }

  Shape scores() const { return with_last(q.sym_sizes(), k.sym_size(2)); }
  bool one_score_at_most() const {
    return !sinks.defined() &&
        (window == 1 || k.sym_size(2) <= 1 || (causal && q.sym_size(2) == 1));
  }
  // Whether the scores change in a way that torch's attention does not know.
  bool reweighted() const { return softcap || sinks.defined(); }
  bool may_be_windowed() const {
    const auto fits = [&](const Tensor& t) {
      return t.sym_size(2).maybe_as_int().value_or(INT64_MAX) <= *window;
    };
    return window && !(fits(q) && (causal || fits(k)));
  }
  OptionalTensor optional_sinks() const {
    return sinks.defined() ? OptionalTensor(sinks) : std::nullopt;
  }
  OptionalTensor optional_mask() const {
    return mask.defined() ? OptionalTensor(mask) : std::nullopt;
  }
  bool mask_needs_gradient() const {
    return mask.defined() && mask.requires_grad() && at::GradMode::is_enabled();
  }
  bool needs_gradient() const {
    return at::GradMode::is_enabled() &&
        (q.requires_grad() || k.requires_grad() || v.requires_grad() ||
         (sinks.defined() && sinks.requires_grad()));
  }
  void check_head_size(Call& call) const {
    REQUIRE(call, q.sym_size(3) <= WIDEST_HEAD, "on the fused route the head size must be at most ",
            WIDEST_HEAD, ", but is ", q.sym_size(3));
  }
  void check_for_kernel(Call& call) const {
    check(call);
    check_head_size(call);
    REQUIRE(call, q.sym_size(3) % HEAD_STEP == 0, "the head size must be a multiple of ", HEAD_STEP,
            ", but is ", q.sym_size(3));
  }
};

// A route's name gives the size of the tiles of keys, and the threads in a group.
enum Route { AUTO, TORCH, FUSED };
uint32_t route_of(const Call& call, std::string_view name) {
  return call.option(
      "route", name,
      {"auto", "torch", "fused", "fused-1-128", "fused-1-256", "fused-2-128", "fused-2-256"});
}

struct Tiling {
  uint32_t size, threads;

  Tiling(uint32_t route, const Inputs& in) {
    const Traits traits = backend_of(in.q.device()).traits(in.q.device());
    const uint32_t named = route - FUSED - 1;
    size = route > FUSED ? 1 + named / 2 : traits.key_tile_size;
    const bool large = route > FUSED && named % 2;
    threads = traits.simd_width == 1 ? 1 : large ? MAX_THREADS : SMALL_TILE_GROUP;
    rows = threads / traits.simd_width * traits.tile_rows;
  }
  int64_t rows; // of a group
};

const char* padded_width(const Tensor& q) {
  return q.size(3) <= 64 ? "64" : q.size(3) <= 128 ? "128" : "256";
}

// One pass over the scores. `rows` is the tensor whose rows the groups share out.
class Sweep {
 public:
  Sweep(const Call& call, const Variant& kernel, const Inputs& in, const Tensor& y,
        const Tensor& statistics)
      : launch(kernel, in.q.device()) {
    REQUIRE(call, std::max(in.q.size(2), in.k.size(2)) < 1 << 30,
            "there must be under 2^30 tokens");
    p.q = launch.strided<HeadStrides>(in.q);
    p.k = launch.strided<HeadStrides>(in.k);
    p.v = launch.strided<HeadStrides>(in.v);
    p.y = launch.strided<HeadStrides>(y);
    bind_mask(in);
    launch.elements(statistics);
    p.plane = statistics.defined() && statistics.numel() ? statistics.stride(0) : 0;
    p.heads = in.q.size(1);
    p.sharing = p.heads / in.k.size(1);
    p.queries = in.q.size(2);
    p.keys = in.k.size(2);
    p.width = in.q.size(3);
    const int64_t reach = in.window.value_or(INT64_MAX) - 1;
    p.behind = std::min<int64_t>(reach, p.queries);
    p.ahead = in.causal ? 0 : std::min<int64_t>(reach, p.keys);
    p.scale = in.scale.value_or(1 / std::sqrt(double(p.width)));
    p.capped = in.softcap.has_value();
    p.cap = in.softcap.value_or(1);
    p.cap_scale = p.scale / p.cap;
  }

  void run(const Tensor& rows, int64_t columns, const Tiling& tiling) {
    p.threads = tiling.threads;
    p.blocks = ceil_div(rows.size(2), tiling.rows);
    const int64_t work = 1 + tiling.rows * columns * p.width * 2 / PRODUCTS_IN_AN_ELEMENT;
    launch.run_in_slices(p, p.first_group, rows.size(0) * rows.size(1) * p.blocks, p.threads, work);
  }

  Launch launch;
  AttentionParams p{};

 private:
  void bind_mask(const Inputs& in) {
    Tensor mask = unexpanded(in.mask);
    if (mask.defined()) {
      const ScalarType dtype = mask.scalar_type();
      p.mask_kind = dtype == at::kBool  ? MASK_BOOL
          : dtype == in.q.scalar_type() ? MASK_AS_INPUT
                                        : MASK_FLOAT;
      if (p.mask_kind == MASK_FLOAT && dtype != at::kFloat)
        mask = copied(mask, mask.sizes(), at::kFloat);
      mask = mask.expand_symint(in.scores());
      p.mask = {mask.stride(0), mask.stride(1), mask.stride(2)};
      p.mask_key_stride = mask.stride(3);
    }
    launch.elements(mask);
  }
};

// With `exclusive_eps`, each token's result loses its part along that token's value. With `keep`,
// the softmax's statistics are returned for the backward pass.
std::tuple<Tensor, Tensor> attention_forward(
    const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask, bool causal,
    std::optional<double> scale, std::optional<double> exclusive_eps, std::string_view route,
    bool keep, std::optional<int64_t> window, std::optional<double> softcap,
    const OptionalTensor& sinks) {
  Call call("attention");
  const Inputs in{q, k, v, or_undefined(mask), causal, scale, window, softcap, or_undefined(sinks)};
  in.check_for_kernel(call);
  if (exclusive_eps)
    call.shape("k", k, {k.sym_size(0), k.sym_size(1), q.sym_size(2), k.sym_size(3)});
  const Tensor y = heads_like(q, q.scalar_type());
  const Tensor statistics =
      call.empty({keep ? 2 : 0, q.sym_size(0), q.sym_size(1), q.sym_size(2)}, at::kFloat);
  if (!needs_work(y) || k.numel() == 0) return {zeroed(y), zeroed(statistics)};
  const Tiling tiling(route_of(call, route), in);
  const Variant& kernel =
      variant("attention", {q.scalar_type(), padded_width(q), tiling.size == 1 ? "1" : "2"});
  Sweep sweep(call, kernel, in, y, statistics);
  sweep.p.sinks = scalars_or(in.sinks, -INFINITY);
  sweep.launch.elements(in.sinks);
  sweep.p.exclusive = exclusive_eps.has_value();
  sweep.p.eps = exclusive_eps.value_or(0);
  sweep.run(q, k.size(2), tiling);
  return {y, statistics};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> attention_backward(
    const Tensor& given_grad, const Tensor& q, const Tensor& k, const Tensor& v,
    const OptionalTensor& mask, const Tensor& y, const Tensor& kept, bool causal,
    std::optional<double> scale, std::string_view route, std::array<bool, 4> wanted,
    std::optional<int64_t> window, std::optional<double> softcap, const OptionalTensor& sinks) {
  Call call("attention_backward");
  const Inputs in{q, k, v, or_undefined(mask), causal, scale, window, softcap, or_undefined(sinks)};
  in.check_for_kernel(call);
  const ScalarType dtype = q.scalar_type();
  call.data("grad", given_grad, q.sym_sizes(), dtype);
  call.data("y", y, q.sym_sizes(), dtype);
  call.data("statistics", kept, {2, q.sym_size(0), q.sym_size(1), q.sym_size(2)}, at::kFloat);
  const Tensor inputs[] = {q, k, v};
  Tensor results[3];
  for (int i = 0; i < 3; ++i) results[i] = wanted[i] ? heads_like(inputs[i], dtype) : Tensor();
  Tensor d_sinks = wanted[3] ? call.empty({q.sym_size(1)}, at::kFloat) : Tensor();
  if (!needs_work(q) || !needs_work(k))
    return {zeroed(results[0]), zeroed(results[1]), zeroed(results[2]), zeroed(d_sinks)};

  const Tensor grad = given_grad.stride(3) == 1 ? given_grad : contiguous(given_grad);
  const Tensor statistics = call.empty({3, q.size(0), q.size(1), q.size(2)}, at::kFloat);
  copy_into(statistics.narrow(0, 0, 2), kept);
  Launch dots = head_rows_launch(variant("head_dots", {dtype}), grad);
  const HeadDotsParams params{.grid = head_rows(call, dots, grad),
                              .dy = dots.strided<HeadStrides>(grad),
                              .y = dots.strided<HeadStrides>(y)};
  dots.elements(statistics[2]).run(params);
  if (wanted[3]) { // the sum of -(the sink's share of the softmax) * <dy, y>
    const Tensor scores = in.sinks.to(at::kFloat).mul(std::numbers::log2e).unsqueeze(1);
    Recording::add("aten::sum", q.device());
    d_sinks = scores.sub(statistics[0])
                  .exp2()
                  .mul(statistics[1])
                  .mul(statistics[2])
                  .sum(at::IntArrayRef{0, 2})
                  .neg();
  }

  const Tiling tiling(route_of(call, route), in);
  constexpr const char* PASSES[] = {"PASS_Q", "PASS_K", "PASS_V"};
  for (int pass : {PASS_Q, PASS_K, PASS_V}) {
    // The softmax of one score is constant, which the kernel would find only to within rounding.
    if (!wanted[pass] || (in.one_score_at_most() && pass != PASS_V)) {
      zeroed(results[pass]);
      continue;
    }
    Sweep sweep(call, variant("attention_backward", {PASSES[pass], dtype, padded_width(q)}), in,
                grad, statistics);
    sweep.p.result = sweep.launch.strided<HeadStrides>(results[pass]);
    sweep.run(inputs[pass], pass == PASS_Q ? k.size(2) : q.size(2) * sweep.p.sharing, tiling);
  }
  return {results[0], results[1], results[2], d_sinks};
}

void gradient(Backward& b) {
  if (b.grad().isNone()) return;
  REQUIRE(Call("attention_forward"),
          b["keep"].toBool() && b["exclusive_eps"].isNone() && !b.needs("attn_mask"),
          "a gradient needs keep=True and no exclusive_eps, and attn_mask has none");
  const std::array<bool, 4> wanted = {b.needs("q"), b.needs("k"), b.needs("v"), b.needs("sinks")};
  const auto grads = call_op(
      "attention_backward",
      {b.grad(), b["q"], b["k"], b["v"], b["attn_mask"], b["y"], b["statistics"], b["is_causal"],
       b["scale"], b["route"], wanted, b["window"], b["softcap"], b["sinks"]});
  b.set("q", grads[0]);
  b.set("k", grads[1]);
  b.set("v", grads[2]);
  b.set("sinks", grads[3]);
}

// Whether this torch has its memory-efficient attention on MPS, with a backward pass.
bool mps_has_efficient_attention() {
  static const bool found =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("aten::_scaled_dot_product_efficient_attention_backward", "")
          .hasKernelForDispatchKey(c10::DispatchKey::MPS);
  return found;
}

// Given a strided last dimension torch holds all the scores, its CUDA kernels fault on rows that
// are not aligned, and its MPS kernels are reported to have been wrong for permuted inputs.
bool suits_torch(const Tensor& t) {
  if (t.is_mps()) return t.is_contiguous();
  const auto is_aligned = [&](const c10::SymInt& n) {
    return !t.is_cuda() || n.maybe_as_int().value_or(0) % 8 == 0;
  };
  const auto strides = t.sym_strides();
  return strides[3] == 1 && is_aligned(t.sym_storage_offset()) &&
      std::all_of(strides.begin(), strides.end() - 1, is_aligned);
}

Tensor for_torch(const Tensor& t) {
  return suits_torch(t) ? t : t.clone(at::MemoryFormat::Contiguous);
}

// Torch's kernels scale after masking, so that a scale that is not positive makes NaNs, and on MPS
// they have kept the scale of an earlier call. Such a scale goes into q.
void move_scale_into_q(Inputs& in) {
  if (!in.scale || (float(*in.scale) > 0 && !in.q.is_mps())) return;
  const double width = in.q.sym_size(3).guard_int(__FILE__, __LINE__);
  const float factor = *in.scale * std::sqrt(width);
  in.scale.reset();
  if (factor == 1) return;
  for (Tensor* t : {&in.q, &in.k, &in.v}) *t = t->to(at::kFloat);
  in.q = in.q.mul(factor);
}

// Folds is_causal and the window into the mask. Torch's kernels disagree on a fully masked row, so
// they are given none: this returns which rows those were.
Tensor prepare_mask(Inputs& in) {
  in.mask = unexpanded(in.mask);
  while (in.mask.dim() < 4) in.mask = in.mask.unsqueeze(0);
  const bool boolean = in.mask.scalar_type() == at::kBool;
  in.mask = in.mask.expand_symint(with_last(in.mask.sym_sizes(), in.k.sym_size(2)));
  if (in.causal || in.may_be_windowed()) {
    const int64_t reach = std::min<int64_t>(in.window.value_or(INT32_MAX), INT32_MAX);
    const Tensor all =
        in.mask.new_ones_symint({in.q.sym_size(2), in.k.sym_size(2)}, at::TensorOptions(at::kBool));
    Tensor hidden = all.triu(in.causal ? 1 : reach);
    if (in.may_be_windowed()) hidden = hidden.logical_or(all.tril(-reach));
    in.mask = in.mask.masked_fill(hidden, boolean ? 0 : -INFINITY);
    in.causal = false;
  }
  const Tensor unattended = (boolean ? in.mask : in.mask.ne(-INFINITY)).any(3, true).logical_not();
  in.mask = in.mask.masked_fill(unattended, boolean ? 1 : 0).contiguous();
  if (boolean) return unattended;
  // A GPU's kernels multiply by log2(e), which would make the lowest finite numbers infinite.
  if (!in.q.is_cpu() && in.mask.scalar_type() != at::kHalf && !in.mask_needs_gradient())
    in.mask = in.mask.where(in.mask.isneginf(), in.mask.clamp_min(-1e30));
  // A mask finer than the inputs must not be rounded, and torch's fused kernels would misread it.
  if (in.mask.scalar_type() != in.q.scalar_type()) {
    for (Tensor* t : {&in.q, &in.k, &in.v, &in.mask}) *t = t->to(at::kFloat);
  }
  return unattended;
}

// Torch's fused kernels keep a row's largest score and the logarithm of its sum as one float. In a
// row of large mask terms, such as -1e9, that loses the sum, and the gradients come out too large.
// Only on a CPU can the mask's values be read without waiting; elsewhere any such mask may do so.
bool spoils_fused_gradient(const Tensor& mask) {
  constexpr double HARMLESS = 16;
  if (!mask.is_floating_point()) return false;
  if (!mask.is_cpu() || at::isTensorSubclassLike(mask)) return true;
  if (mask.numel() == 0) return false;
  const Tensor largest = unexpanded(mask.detach()).amax(-1);
  return largest.abs().gt(HARMLESS).logical_and(largest.isfinite()).any().item<bool>();
}

// Attention with a cap or sinks, from torch's other ops. It holds all the scores.
Tensor spelt_out(const Inputs& in) {
  const c10::SymInt sharing = in.q.sym_size(1) / in.k.sym_size(1);
  const auto wide = [&](const Tensor& t) {
    return t.to(at::kFloat).repeat_interleave_symint(sharing, 1);
  };
  const double width = in.q.sym_size(3).guard_int(__FILE__, __LINE__);
  Recording::add("aten::matmul", in.q.device());
  Tensor scores =
      in.q.to(at::kFloat).matmul(wide(in.k).mT()).mul(in.scale.value_or(1 / std::sqrt(width)));
  if (in.softcap) scores = scores.div(*in.softcap).tanh().mul(*in.softcap);
  if (in.mask.defined()) {
    scores = in.mask.is_floating_point() ? scores.add(in.mask) : scores.where(in.mask, -INFINITY);
  }
  if (in.sinks.defined()) {
    const Tensor column = in.sinks.to(at::kFloat).unsqueeze(1).unsqueeze(2);
    scores = at::cat({scores, column.expand_symint(with_last(in.q.sym_sizes(), 1))}, 3);
  }
  return scores.softmax(3).narrow_symint(3, 0, in.k.sym_size(2)).matmul(wide(in.v));
}

Tensor torch_route(Inputs in) {
  if (in.q.sym_numel() == 0 || in.k.sym_numel() == 0)
    return zeros_from({in.q, in.k, in.v, in.mask, in.sinks}, in.q.sym_sizes());
  move_scale_into_q(in);
  // In 16 bits, torch's older attention on MPS is reported to leak later keys through is_causal.
  const bool leaks = in.q.is_mps() && !mps_has_efficient_attention();
  if (!in.mask.defined() && (in.may_be_windowed() || (in.causal && (leaks || in.reweighted()))))
    in.mask = in.q.new_ones({1}, at::kBool);
  const Tensor unattended = in.mask.defined() ? prepare_mask(in) : Tensor();
  const auto finished = [&](const Tensor& y) {
    return unattended.defined() ? y.masked_fill(unattended, 0) : y;
  };
  if (in.reweighted()) return finished(spelt_out(in));
  for (Tensor* t : {&in.q, &in.k, &in.v}) *t = for_torch(*t);
  const c10::SymInt sharing = in.q.sym_size(1) / in.k.sym_size(1);
  const bool repeat =
      sharing > 1 && in.q.is_cuda() && (in.mask.defined() || in.q.scalar_type() == at::kFloat);
  if (repeat)
    for (Tensor* t : {&in.k, &in.v}) *t = t->repeat_interleave_symint(sharing, 1);

  const bool unfused = in.mask.defined() && (in.needs_gradient() || in.mask_needs_gradient()) &&
      spoils_fused_gradient(in.mask);
  const bool grouped = sharing > 1 && !repeat;
  Recording::add("aten::scaled_dot_product_attention", in.q.device());
  const Tensor y = unfused ? std::get<0>(at::_scaled_dot_product_attention_math(
                                 in.q, in.k, in.v, in.mask, 0.0, false, {}, in.scale, grouped))
                           : at::scaled_dot_product_attention(in.q, in.k, in.v, in.optional_mask(),
                                                              0.0, in.causal, in.scale, grouped);
  if (y.is_cuda() && y.requires_grad() && !at::isTensorSubclassLike(y))
    y.register_hook([](const Tensor& grad) { return grad.defined() ? for_torch(grad) : grad; });
  return finished(y);
}

// Pads the heads with zeros up to a size that the kernels take, which changes no score.
Tensor fused_route(Inputs in, std::optional<double> exclusive_eps, std::string_view route) {
  const c10::SymInt width = in.q.sym_size(3);
  const bool padded = width % HEAD_STEP != 0;
  if (padded) {
    const int64_t channels = width.guard_int(__FILE__, __LINE__);
    in.scale = in.scale.value_or(1 / std::sqrt(double(channels)));
    for (Tensor* t : {&in.q, &in.k, &in.v})
      *t = at::constant_pad_nd(*t, {0, HEAD_STEP - channels % HEAD_STEP});
  }
  const Tensor y =
      call_op("attention_forward",
              {in.q, in.k, in.v, in.optional_mask(), in.causal, in.scale, exclusive_eps, route,
               in.needs_gradient(), in.window, in.softcap, in.optional_sinks()})[0]
          .toTensor();
  return padded ? y.narrow_symint(3, 0, width).contiguous() : y;
}

// The Python wrappers settle "auto" before they call the op. Other callers come here.
std::string chosen_route(const Inputs& in) {
  torch::jit::Stack stack{in.q,      in.k,      in.v,           in.optional_mask(),
                          in.causal, in.window, in.reweighted()};
  c10::Dispatcher::singleton().findSchemaOrThrow("metaltile_host::auto_route", "").callBoxed(stack);
  return stack[0].toStringRef();
}

Tensor attend(Call& call, const Inputs& in, std::optional<double> exclusive_eps,
              std::string_view name) {
  const uint32_t route = route_of(call, name);
  if (route == AUTO) return attend(call, in, exclusive_eps, chosen_route(in));
  if (route >= FUSED) {
    in.check_head_size(call);
    REQUIRE(call, !in.mask_needs_gradient(),
            "the fused route has no gradient for attn_mask; use route='torch'");
  }
  const bool in_epilogue = route >= FUSED && !in.needs_gradient();
  const Tensor y = route == TORCH
      ? torch_route(in).to(in.q.scalar_type())
      : fused_route(in, in_epilogue ? exclusive_eps : std::nullopt, name);
  return exclusive_eps && !in_epilogue
      ? call_op("xsa_project", {y, in.v, *exclusive_eps, {}})[0].toTensor()
      : y;
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                 bool causal, std::optional<double> scale, std::string_view route,
                 std::optional<int64_t> window, std::optional<double> softcap,
                 const OptionalTensor& sinks) {
  Call call("attention");
  const Inputs in{q, k, v, or_undefined(mask), causal, scale, window, softcap, or_undefined(sinks)};
  in.check(call);
  return attend(call, in, std::nullopt, route);
}

Tensor xsa(const Tensor& q, const Tensor& k, const Tensor& v, double eps, bool causal,
           std::optional<double> scale, std::string_view route) {
  Call call("xsa");
  const Inputs in{q, k, v, {}, causal, scale};
  in.check(call);
  call.shape("k", k, {k.sym_size(0), k.sym_size(1), q.sym_size(2), k.sym_size(3)});
  call.epsilon(eps);
  return attend(call, in, eps, route);
}

} // namespace

TORCH_LIBRARY_FRAGMENT(metaltile_host, library) {
  library.def("widest_head", []() -> int64_t { return WIDEST_HEAD; });
  library.def("mps_has_efficient_attention", mps_has_efficient_attention);
  library.def("spoils_fused_gradient", spoils_fused_gradient);
  library.def(
      "auto_route(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, int? window, bool "
      "reweighted) -> str");
}

DEFINE_OPS(ops) {
  const std::string options = ", *, bool is_causal=False, float? scale=None, str route='auto'";
  const std::string scores = ", int? window=None, float? softcap=None, Tensor? sinks=None)";
  ops.composite("attention(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None" + options +
                    scores + " -> Tensor",
                attention);
  ops.composite("xsa(Tensor q, Tensor k, Tensor v, float eps=1e-06" + options + ") -> Tensor", xsa);
  ops.autocast("attention", {"sinks"});
  ops.autocast("xsa");
  ops.op(
      "attention_forward(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, bool is_causal,"
      " float? scale, float? exclusive_eps, str route, bool keep" +
          scores + " -> (Tensor y, Tensor statistics)",
      attention_forward, {{"q", "k", "v", "attn_mask", "sinks", "y", "statistics"}, gradient});
  ops.backward_op(
      "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? attn_mask, Tensor y,"
      " Tensor statistics, bool is_causal, float? scale, str route, bool[4] wanted" +
          scores + " -> (Tensor d_q, Tensor d_k, Tensor d_v, Tensor d_sinks)",
      attention_backward);
}

} // namespace metaltile
