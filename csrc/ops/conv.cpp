// The depthwise causal convolution. Its kernels take [batch, tokens, channels], and know no state:
// one that is given goes in front of its sequence, as earlier tokens.
#include "params/conv.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>

#include "ops/common/launch.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"
#include "ops/common/sequences.h"

namespace metaltile {
namespace {

void check_weights(Call& call, const Tensor& weight, const Tensor& bias,
                   const c10::SymInt& channels) {
  call.dims("weight", weight, 2, "[channels, taps]");
  call.data("weight", weight, {channels, weight.sym_size(1)});
  REQUIRE(call, weight.sym_size(1) > 0, "weight must have a tap");
  call.data("bias", bias, {channels});
}

struct Convolution {
  Convolution(Call& call, const Tensor& x, const Tensor& weight, const OptionalTensor& given_bias,
              const OptionalTensor& given_starts)
      : weight(weight), bias(or_undefined(given_bias)), starts(or_undefined(given_starts)) {
    call.data("x", x);
    call.dims("x", x, 3, "[batch, tokens, channels]");
    call.has_rows("x", x);
    count_sequences(call, {}, x.sym_size(0), x.sym_size(1));
    check_weights(call, weight, bias, x.sym_size(2));
    REQUIRE(call, !starts.defined() || starts.scalar_type() == at::kBool, "starts must be bool");
    call.on_device("starts", starts);
    call.shape("starts", starts, without_last(x));
  }

  // A team for each piece of `rows` rows of each block of tokens.
  static Launch launch_on(const Variant& kernel, const Tensor& x, int64_t block, int64_t rows) {
    const int64_t blocks = x.size(0) * ceil_div(x.size(1), block);
    Launch launch(kernel, x.device(), Matrix({blocks * rows, x.size(2)}, 1), Teams::on_pieces(8));
    launch.costs(2 * block);
    return launch;
  }

  Operand bind_starts(Launch& launch) const {
    launch.elements(starts.defined() ? contiguous(starts) : starts);
    return {starts.defined() ? 1 : ABSENT};
  }

  // See `convolve` in metal/conv.metal.
  void run(const Tensor& x, const Tensor& grad, const Tensor& y, bool silu, bool backward) const {
    Launch launch =
        launch_on(variant("convolve", {x.scalar_type(), y.scalar_type()}), x, CONV_TOKENS, 1);
    const ConvParams p{launch.grid(),
                       launch.strided<ConvStrides>(x),
                       launch.strided<ConvStrides>(grad),
                       launch.other_rows(backward ? Tensor() : bias),
                       bind_starts(launch),
                       uint32_t(x.size(1)),
                       uint32_t(weight.size(1)),
                       backward,
                       silu,
                       grad.defined()};
    launch.elements(copied(weight.t(), weight.t().sizes(), at::kFloat));
    launch.other_rows(y);
    launch.run(p);
  }

  const Tensor &weight, bias, starts;
};

Tensor conv_forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                    const OptionalTensor& starts, bool silu) {
  Call call("causal_conv1d");
  const Convolution conv(call, x, weight, bias, starts);
  const Tensor y = call.empty(x.sym_sizes(), x.scalar_type());
  if (needs_work(y)) conv.run(x, {}, y, silu, false);
  return y;
}

// The gradient of x, and in float32 [taps + 1, channels] those of the weight and the bias.
std::tuple<Tensor, Tensor> conv_backward(const Tensor& grad, const Tensor& given_x,
                                         const Tensor& weight, const OptionalTensor& bias,
                                         const OptionalTensor& starts, bool silu, bool for_x,
                                         bool for_weights) {
  Call call("conv_backward");
  const Convolution conv(call, given_x, weight, bias, starts);
  const auto size = given_x.sym_sizes();
  call.data("grad", grad, size, given_x.scalar_type());
  const Tensor dx = for_x ? call.empty(size, given_x.scalar_type()) : Tensor();
  const Tensor sums =
      for_weights ? call.empty({weight.sym_size(1) + 1, size[2]}, at::kFloat) : Tensor();
  if (!needs_work(given_x)) return {dx, zeroed(sums)};

  const Tensor x = given_x.stride(2) == 1 ? given_x : contiguous(given_x);
  const Tensor slopes = call.empty(size, at::kFloat);
  conv.run(x, grad, slopes, silu, false);
  if (for_x) conv.run(slopes, {}, dx, false, true);
  if (!for_weights) return {dx, sums};

  Launch launch = Convolution::launch_on(variant("convolve_weight_gradient", {x.scalar_type()}), x,
                                         SUMMED_TOKENS, sums.size(0));
  const int64_t blocks = launch.grid().count / sums.size(0);
  const Tensor shares = call.empty({blocks, sums.size(0), size[2]}, at::kFloat);
  const ConvParams p{launch.grid(),
                     launch.strided<ConvStrides>(x),
                     launch.strided<ConvStrides>(slopes),
                     {ABSENT},
                     conv.bind_starts(launch),
                     uint32_t(x.size(1)),
                     uint32_t(weight.size(1))};
  launch.elements(shares).run(p);
  return {dx, summed_to(shares, sums.sizes())};
}

void conv_gradient(Backward& b) {
  const bool for_weights = b.needs("weight") || b.needs("bias");
  const auto grads = call_op("conv_backward",
                             {b.grad(), b["x"], b["weight"], b["bias"], b["starts"], b["silu"],
                              b.needs("x"), for_weights});
  b.set("x", grads[0]);
  if (!for_weights) return;
  b.set("weight", grads[1].toTensor().slice(0, 0, -1).t());
  b.set("bias", grads[1].toTensor().select(0, -1));
}

std::tuple<Tensor, Tensor> causal_conv1d(const Tensor& given, const Tensor& weight,
                                         const OptionalTensor& bias,
                                         const OptionalTensor& given_state,
                                         std::optional<std::string_view> activation,
                                         const OptionalTensor& cu_seqlens) {
  Call call("causal_conv1d");
  call.data("x", given);
  call.dims("x", given, 3, "[batch, channels, tokens]");
  const c10::SymInt batch = given.sym_size(0), channels = given.sym_size(1),
                    length = given.sym_size(2);
  check_weights(call, weight, or_undefined(bias), channels);
  const c10::SymInt past = weight.sym_size(1) - 1;
  const c10::SymInt sequences = count_sequences(call, or_undefined(cu_seqlens), batch, length);
  const Tensor state = or_undefined(given_state), x = given.mT();
  call.data("state", state, {sequences, channels, past}, given.scalar_type());
  if (activation) call.option("activation", *activation, {"silu", "swish"});
  const auto convolved = [&](const Tensor& rows) {
    return call_op("conv_forward", {rows, weight, bias, {}, activation.has_value()})[0].toTensor();
  };
  const auto as_state = [](const Tensor& t) { return t.mT().clone(at::MemoryFormat::Contiguous); };
  const Tensor earlier =
      state.defined() ? state.mT() : x.new_zeros_symint({sequences, past, channels});

  if (!or_undefined(cu_seqlens).defined()) {
    // Without a state, only the last tokens are needed beside the zeros.
    const c10::SymInt kept = state.defined() ? length : length.min(past);
    const Tensor joined = at::cat({earlier, x.narrow_symint(1, length - kept, kept)}, 1);
    const Tensor y =
        state.defined() ? convolved(joined).narrow_symint(1, past, length) : convolved(x);
    return {y.mT(), as_state(joined.narrow_symint(1, kept, past))};
  }

  const c10::SymInt tokens = batch * length;
  const Tensor bounds =
      call_op("sequence_bounds", {*cu_seqlens, tokens, "causal_conv1d"})[0].toTensor();
  const auto range = [&](const c10::SymInt& end) { return at::arange(end, bounds.options()); };
  const Tensor ends = bounds.slice(0, 1), token = range(tokens);
  const Tensor places = token.add(at::searchsorted(ends, token, true, true).add(1).mul(past));
  const Tensor gaps = range(sequences).mul(past).unsqueeze(1).add(range(past));
  const Tensor joined = x.new_zeros_symint({tokens + sequences * past, channels})
                            .index_put({places.view_symint({batch, length})}, x)
                            .index_put({gaps.add(bounds.slice(0, 0, -1).unsqueeze(1))}, earlier);
  const Tensor y = convolved(joined.unsqueeze(0)).squeeze(0).index_select(0, places);
  return {y.view_symint(x.sym_sizes()).mT(), as_state(joined.index({gaps.add(ends.unsqueeze(1))}))};
}

} // namespace

DEFINE_OPS(ops) {
  const std::string inputs = "Tensor x, Tensor weight, Tensor? bias, Tensor? starts, bool silu";
  ops.op("conv_forward(" + inputs + ") -> Tensor", conv_forward,
         {{"x", "weight", "bias", "starts"}, conv_gradient});
  ops.backward_op("conv_backward(Tensor grad, " + inputs +
                      ", bool for_x, bool for_weights) -> (Tensor d_x, Tensor d_weights)",
                  conv_backward);
  ops.composite(
      "causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, *, Tensor? state=None,"
      " str? activation=None, Tensor? cu_seqlens=None) -> (Tensor y, Tensor state)",
      causal_conv1d);
}

} // namespace metaltile
