// Cross entropy, from the logits or from the hidden states.
#include "params/loss.h"

#include "backends/recorder.h"
#include "ops/common/launch.h"
#include "ops/common/matmul.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"
#include "ops/common/weight.h"

namespace metaltile {
namespace {

// The loss, each row's statistics, and what the sum was divided by.
using Results = std::tuple<Tensor, Tensor, Tensor>;
enum Reduction { MEAN, SUM, NONE };

struct Targets {
  Tensor flat;
  Classes classes;

  Targets(const Tensor& target, int64_t count, int64_t ignore_index)
      : flat(contiguous(target).view(-1)), classes{count, ignore_index} {}
};

void check_rows(Call& call, const char* name, const Tensor& rows, const Tensor& target) {
  call.data(name, rows);
  call.at_least_dims(name, rows, 1, "[..., width]");
  call.has_rows(name, rows);
  call.indices("target", target);
  call.shape("target", target, without_last(rows));
}

void check_logits(Call& call, const Tensor& logits, const Tensor& target) {
  check_rows(call, "logits", logits, target);
  REQUIRE(call, logits.sym_size(-1) > 0, "logits must have at least one class, but has shape ",
          logits.sym_sizes());
}

void check_linear(Call& call, const Tensor& hidden, const Weight& weight, const Tensor& target) {
  check_rows(call, "hidden", hidden, target);
  weight.check_dims(call, "weight", 2, "[vocab, width]");
  weight.check(call, "weight", {weight.sym_size(0), hidden.sym_size(-1)}, hidden.scalar_type());
  REQUIRE(call, weight.sym_size(0) > 0 && weight.sym_size(0) <= MAX_ROW_WIDTH,
          "weight must have from 1 to 2^31 - 1 rows, but has ", weight.sym_size(0));
}

void check_saved(Call& call, const Tensor& scale, const Tensor& target, const Tensor& statistics) {
  call.data("scale", scale, scale.dim() ? target.sym_sizes() : c10::SymIntArrayRef());
  call.data("statistics", statistics, {target.sym_numel(), 2}, at::kFloat);
}

// The most elements in a slice of a product. The backward pass takes smaller slices of the logits,
// since it comes when a model holds the most memory.
constexpr int64_t FORWARD_SLICE = 1 << 26, BACKWARD_SLICE = 1 << 24, SHARE_SLICE = 1 << 22;

// On some processors, such as those with AVX-512 but no bfloat16 instructions, torch computes a
// whole 16-bit product in float32 scratch first. The product then takes three times its size.
bool may_need_scratch(const Tensor& operand) {
  return operand.is_cpu() && operand.element_size() == 2;
}

// How much of `length` to take at a time, so that a slice of a product of `operand` needs an eighth
// of the whole product's memory, within limits.
int64_t slice_length(const Tensor& operand, int64_t length, int64_t other_length, int64_t most) {
  const int64_t slices = may_need_scratch(operand) ? 3 * 8 : 8;
  const int64_t elements = std::clamp<int64_t>(length * other_length / slices, 1 << 16, most);
  const int64_t fitting = std::max<int64_t>(elements / other_length, 1);
  return std::min(length, fitting > 128 ? fitting / 128 * 128 : fitting);
}

void row_losses(const Tensor& logits, const Targets& targets, int64_t first, const Tensor& losses,
                const Tensor& statistics, int64_t first_column = 0) {
  Launch launch(variant("row_losses", {logits.scalar_type(), targets.flat.scalar_type()}),
                logits.device(), Matrix::by_last_dimension(logits.sizes()),
                Teams::on_whole_rows(LOSS_ELEMENTS));
  const auto part = [&](const Tensor& all) { return all.narrow(0, first, launch.grid().count); };
  const RowLossesParams params{.rows = launch.grid(),
                               .logits = launch.rows(logits),
                               .classes = targets.classes,
                               .first_column = first_column};
  launch.elements(part(targets.flat)).elements(part(losses.view(-1))).elements(part(statistics));
  launch.run(params);
}

// `fill` computes the loss and the statistics of every row.
template <typename Fill>
Results reduce(Call& call, const Tensor& target, const c10::SymInt& classes, int64_t ignore_index,
               std::string_view reduction, Fill fill) {
  const auto how = call.option("reduction", reduction, {"mean", "sum", "none"});
  const Tensor losses = call.empty(target.sym_sizes(), at::kFloat);
  const Tensor statistics = call.empty({target.sym_numel(), 2}, at::kFloat);
  const Tensor loss = how == NONE ? losses : call.empty({}, at::kFloat);
  const Tensor divisor = call.empty(how == NONE ? Shape{0} : Shape{}, at::kFloat);
  if (loss.is_meta()) return {loss, statistics, divisor};
  REQUIRE(call, target.numel() <= MAX_ROW_WIDTH, "target must have under 2^31 elements, but has ",
          target.numel());
  const Targets targets(target, classes.expect_int(), ignore_index);
  if (target.numel() > 0) fill(targets, losses, statistics);
  // This launch also checks the targets, so it runs even when no total is wanted.
  Launch launch(variant("total_loss", {target.scalar_type()}), loss.device(),
                Matrix(losses.sizes(), 0), Teams::on_whole_rows(4));
  launch.rows(losses);
  launch.elements(targets.flat);
  for (const Tensor& total : {loss, divisor})
    launch.elements(how == NONE ? call.empty({}, at::kFloat) : total);
  TotalLossParams params{.rows = launch.grid(), .classes = targets.classes, .mean = how == MEAN};
  params.complaint = complaint(std::string(call.name()) + ": target must be in [0, " +
                               std::to_string(targets.classes.count) + ") or be ignore_index (" +
                               std::to_string(ignore_index) + "), but holds ");
  launch.report().run(params);
  return {loss, statistics, divisor};
}

// If `logits` is undefined, `d_logits` holds the logits, and is overwritten.
void logit_gradients(const Tensor& logits, const Tensor& d_logits, const Targets& targets,
                     const Tensor& statistics, const Tensor& scale, int64_t first_column) {
  Launch launch(variant("loss_backward", {d_logits.scalar_type(), targets.flat.scalar_type()}),
                d_logits.device(), Matrix::by_last_dimension(d_logits.sizes()), Teams::on_pieces());
  const LossBackwardParams params{.rows = launch.grid(),
                                  .logits = launch.rows(logits),
                                  .d_logits = launch.rows(d_logits),
                                  .d_loss = launch.element_rows(scale.unsqueeze(-1)),
                                  .classes = targets.classes,
                                  .first_column = first_column};
  launch.elements(targets.flat).elements(contiguous(statistics)).run(params);
}

Results cross_entropy_forward(const Tensor& logits, const Tensor& target, int64_t ignore_index,
                              std::string_view reduction) {
  Call call("cross_entropy");
  check_logits(call, logits, target);
  return reduce(call, target, logits.sym_size(-1), ignore_index, reduction,
                [&](const Targets& targets, const Tensor& losses, const Tensor& statistics) {
                  row_losses(logits, targets, 0, losses, statistics);
                });
}

Tensor cross_entropy_backward(const Tensor& scale, const Tensor& logits, const Tensor& target,
                              const Tensor& statistics, int64_t ignore_index) {
  Call call("cross_entropy_backward");
  check_logits(call, logits, target);
  check_saved(call, scale, target, statistics);
  const Tensor d_logits = call.empty(logits.sym_sizes(), logits.scalar_type());
  if (needs_work(d_logits))
    logit_gradients(logits, d_logits, {target, logits.size(-1), ignore_index}, statistics, scale,
                    0);
  return d_logits;
}

// rows weights^T, at the start of a flat buffer.
Tensor logits_in(const Tensor& buffer, const Tensor& rows, const Tensor& weights) {
  const Tensor logits = buffer.narrow(0, 0, rows.size(0) * weights.size(0));
  return multiply(logits.view({rows.size(0), -1}), rows, weights.t());
}

// In slices of tokens, since a token's loss needs all of its logits.
Results linear_cross_entropy_forward(const Tensor& hidden, const Tensor& weight,
                                     const Tensor& target, int64_t ignore_index,
                                     std::string_view reduction) {
  Call call("linear_cross_entropy");
  check_linear(call, hidden, weight, target);
  return reduce(call, target, weight.sym_size(0), ignore_index, reduction,
                [&](const Targets& targets, const Tensor& losses, const Tensor& statistics) {
                  const int64_t tokens = target.numel(),
                                step = slice_length(hidden, tokens, weight.size(0), FORWARD_SLICE);
                  const Tensor rows = hidden.reshape({tokens, hidden.size(-1)});
                  const Tensor logits = call.empty({step, weight.size(0)}, hidden.scalar_type());
                  for (int64_t first = 0; first < tokens; first += step) {
                    const Tensor some = rows.slice(0, first, first + step);
                    const Tensor part = logits.narrow(0, 0, some.size(0));
                    // On MPS, torch 2.11 leaves a product over no terms unwritten.
                    row_losses(some.numel() > 0 ? multiply(part, some, weight.t()) : zeroed(part),
                               targets, first, losses, statistics);
                  }
                });
}

// In slices of the vocabulary, so that each is unpacked once.
Results packed_linear_cross_entropy_forward(const Tensor& hidden, const Tensor& target,
                                            PACKED_PARAMETERS, int64_t ignore_index,
                                            std::string_view reduction) {
  Call call("packed_linear_cross_entropy");
  const Weight weight(call, PACKED_ARGUMENTS);
  check_linear(call, hidden, weight, target);
  const auto fill = [&](const Targets& targets, const Tensor& losses, const Tensor& statistics) {
    const int64_t tokens = target.numel(), vocabulary = weight.size(0);
    const int64_t step =
        std::min(slice_length(hidden, vocabulary, tokens, FORWARD_SLICE), weight.slice_rows());
    const Tensor rows = hidden.reshape({tokens, -1});
    const Tensor buffer = call.empty({tokens * step}, hidden.scalar_type());
    for (int64_t first = 0; first < vocabulary; first += step) {
      const Tensor some = weight.rows(first, step, hidden.scalar_type());
      row_losses(logits_in(buffer, rows, some), targets, 0, losses, statistics, first);
    }
  };
  return reduce(call, target, weight.sym_size(0), ignore_index, reduction, fill);
}

// In slices of the vocabulary: each finishes its rows of the weight's gradient, so that only the
// much smaller gradient of the hidden states is accumulated in float32.
std::tuple<Tensor, Tensor> linear_gradients(Call& call, const Tensor& scale, const Tensor& hidden,
                                            const Weight& weight, const Tensor& target,
                                            const Tensor& statistics, int64_t ignore_index,
                                            bool for_hidden, bool for_weight) {
  check_linear(call, hidden, weight, target);
  check_saved(call, scale, target, statistics);
  const ScalarType dtype = hidden.scalar_type();
  const Tensor d_hidden =
      for_hidden ? zeroed(call.empty(hidden.sym_sizes(), at::kFloat)) : Tensor();
  const Tensor d_weight = for_weight ? call.empty(weight.shape(), dtype) : Tensor();
  if (!needs_work(hidden)) return {d_hidden, zeroed(d_weight)};

  const int64_t tokens = target.numel(), vocabulary = weight.size(0), width = weight.size(1);
  int64_t step =
      std::min(slice_length(hidden, vocabulary, tokens, BACKWARD_SLICE), weight.slice_rows());
  int64_t batch = std::clamp<int64_t>(SHARE_SLICE / width, 1, tokens);
  if (may_need_scratch(hidden)) { // the two gradients are products too
    if (for_weight) step = std::min(step, slice_length(hidden, vocabulary, width, SHARE_SLICE));
    batch = slice_length(hidden, tokens, width, SHARE_SLICE);
  }
  const Targets targets(target, vocabulary, ignore_index);
  const Tensor rows = hidden.reshape({tokens, -1}),
               row_scale = scale.dim() ? scale.reshape(-1) : scale;
  const Tensor buffer = call.empty({tokens * step}, dtype);
  const Tensor share = for_hidden ? call.empty({batch, width}, dtype) : Tensor();
  for (int64_t first = 0; first < vocabulary; first += step) {
    const Tensor some = weight.rows(first, step, dtype), logits = logits_in(buffer, rows, some);
    logit_gradients(Tensor(), logits, targets, statistics, row_scale, first);
    if (for_weight) multiply(d_weight.slice(0, first, first + step), logits.t(), rows);
    for (int64_t token = 0; for_hidden && token < tokens; token += batch) {
      const Tensor sum = d_hidden.view_as(rows).slice(0, token, token + batch);
      sum.add_(
          multiply(share.narrow(0, 0, sum.size(0)), logits.slice(0, token, token + batch), some));
      Recording::add("aten::add_", d_hidden.device());
    }
  }
  return {d_hidden, d_weight};
}

std::tuple<Tensor, Tensor> linear_cross_entropy_backward(const Tensor& scale, const Tensor& hidden,
                                                         const Tensor& weight, const Tensor& target,
                                                         const Tensor& statistics,
                                                         int64_t ignore_index, bool for_hidden,
                                                         bool for_weight) {
  Call call("linear_cross_entropy_backward");
  return linear_gradients(call, scale, hidden, weight, target, statistics, ignore_index, for_hidden,
                          for_weight);
}

Tensor packed_linear_cross_entropy_backward(const Tensor& scale, const Tensor& hidden,
                                            const Tensor& target, const Tensor& statistics,
                                            int64_t ignore_index, PACKED_PARAMETERS) {
  Call call("packed_linear_cross_entropy_backward");
  return std::get<0>(linear_gradients(call, scale, hidden, {call, PACKED_ARGUMENTS}, target,
                                      statistics, ignore_index, true, false));
}

void gradient(Backward& b) {
  if (b.grad().isNone()) return;
  Tensor scale = b.grad().toTensor();
  if (b["reduction"].toStringView() == "mean") scale = scale.div(b["divisor"].toTensor());
  if (b.op() == "cross_entropy_forward") {
    b.set("logits",
          call_op("cross_entropy_backward",
                  {scale, b["logits"], b["target"], b["statistics"], b["ignore_index"]})[0]);
    return;
  }
  if (b.op() == "packed_linear_cross_entropy_forward") {
    const auto arguments =
        among_packed(b, {scale, b["hidden"], b["target"], b["statistics"], b["ignore_index"]});
    b.set("hidden", call_op("packed_linear_cross_entropy_backward", arguments)[0]);
    return;
  }
  const auto grads = call_op("linear_cross_entropy_backward",
                             {scale, b["hidden"], b["weight"], b["target"], b["statistics"],
                              b["ignore_index"], b.needs("hidden"), b.needs("weight")});
  b.set("hidden", grads[0]);
  b.set("weight", grads[1]);
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target, int64_t ignore_index,
                     std::string_view reduction) {
  return call_op("cross_entropy_forward", {logits, target, ignore_index, reduction})[0].toTensor();
}

Tensor linear_cross_entropy(const Tensor& hidden, const Tensor& weight, const Tensor& target,
                            int64_t ignore_index, std::string_view reduction) {
  return call_op("linear_cross_entropy_forward",
                 {hidden, weight, target, ignore_index, reduction})[0]
      .toTensor();
}

Tensor packed_linear_cross_entropy(const Tensor& hidden, const Tensor& target, PACKED_PARAMETERS,
                                   int64_t ignore_index, std::string_view reduction) {
  return call_op("packed_linear_cross_entropy_forward",
                 {hidden, target, PACKED_ARGUMENTS, ignore_index, reduction})[0]
      .toTensor();
}

} // namespace

DEFINE_OPS(ops) {
  const std::string options = ", *, int ignore_index=-100, str reduction='mean') -> Tensor";
  const std::string saved = " -> (Tensor loss, Tensor statistics, Tensor divisor)";
  const std::string forward = ", int ignore_index, str reduction)" + saved;
  ops.composite("cross_entropy(Tensor logits, Tensor target" + options, cross_entropy);
  ops.op("cross_entropy_forward(Tensor logits, Tensor target" + forward, cross_entropy_forward,
         {{"logits", "target", "statistics", "divisor"}, gradient});
  ops.backward_op(
      "cross_entropy_backward(Tensor scale, Tensor logits, Tensor target, Tensor statistics,"
      " int ignore_index) -> Tensor",
      cross_entropy_backward);

  ops.composite("linear_cross_entropy(Tensor hidden, Tensor weight, Tensor target" + options,
                linear_cross_entropy);
  ops.autocast("linear_cross_entropy");
  ops.op("linear_cross_entropy_forward(Tensor hidden, Tensor weight, Tensor target" + forward,
         linear_cross_entropy_forward,
         {{"hidden", "weight", "target", "statistics", "divisor"}, gradient});
  ops.backward_op(
      "linear_cross_entropy_backward(Tensor scale, Tensor hidden, Tensor weight, Tensor target,"
      " Tensor statistics, int ignore_index, bool for_hidden, bool for_weight)"
      " -> (Tensor d_hidden, Tensor d_weight)",
      linear_cross_entropy_backward);

  const std::string packed = c10::str("(Tensor hidden, Tensor target, ", PACKED_SCHEMA);
  ops.composite("packed_linear_cross_entropy" + packed + options, packed_linear_cross_entropy);
  ops.autocast("packed_linear_cross_entropy", with_packed());
  ops.op("packed_linear_cross_entropy_forward" + packed +
             ", int ignore_index=-100, str reduction='mean')" + saved,
         packed_linear_cross_entropy_forward,
         {with_packed({"hidden", "target", "statistics", "divisor"}), gradient});
  ops.backward_op(c10::str("packed_linear_cross_entropy_backward(Tensor scale, Tensor hidden,"
                           " Tensor target, Tensor statistics, int ignore_index, ",
                           PACKED_SCHEMA, ") -> Tensor"),
                  packed_linear_cross_entropy_backward);
}

} // namespace metaltile
