// Cross entropy, from the logits or from the hidden states, and log-probabilities.
#include "params/loss.h"

#include "backends/recorder.h"
#include "ops/common/launch.h"
#include "ops/common/matmul.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"
#include "ops/common/weight.h"

namespace metaltile {
namespace {

// The loss, each row's statistics, what the sums were divided by, and each row's entropy.
using Results = std::tuple<Tensor, Tensor, Tensor, Tensor>;
// Those of the hidden states, the weight and the bias.
using Gradients = std::tuple<Tensor, Tensor, Tensor>;
enum Reduction { MEAN, SUM, NONE };

// The options of the ops that do the work, in a schema and in the function behind it. With a
// temperature, the results are log-probabilities and entropies.
constexpr const char* OPTIONS_SCHEMA =
    "int ignore_index=-100, str reduction='mean', float label_smoothing=0., "
    "Tensor? class_weight=None, float? softcap=None, float z_loss=0., Tensor? bias=None, "
    "float? temperature=None";
#define LOSS_PARAMETERS                                                     \
  int64_t ignore_index, std::string_view reduction, double label_smoothing, \
      const OptionalTensor &class_weight, std::optional<double> softcap, double z_loss
#define LOSS_ARGUMENTS ignore_index, reduction, label_smoothing, class_weight, softcap, z_loss
#define OPTION_PARAMETERS \
  LOSS_PARAMETERS, const OptionalTensor &bias, std::optional<double> temperature
#define OPTION_ARGUMENTS LOSS_ARGUMENTS, bias, temperature

// The targets and the options, checked.
struct Targets {
  Targets(Call& call, const Tensor& target, const c10::SymInt& classes, ScalarType dtype,
          OPTION_PARAMETERS)
      : given(target),
        bias(or_undefined(bias)),
        class_weight(or_undefined(class_weight)),
        how(call.option("reduction", reduction, {"mean", "sum", "none"})) {
    call.data("bias", this->bias, {classes}, dtype);
    call.data("class_weight", this->class_weight, {classes});
    call.positive("softcap", softcap);
    call.positive("temperature", temperature);
    REQUIRE(call, label_smoothing >= 0 && label_smoothing <= 1,
            "label_smoothing must be from 0 to 1, but is ", label_smoothing);
    REQUIRE(call, z_loss >= 0 && z_loss < 1e38, "z_loss must be finite and 0 or more, but is ",
            z_loss);
    const double factor = softcap.value_or(1) / temperature.value_or(1);
    objective = {.classes = {0, ignore_index},
                 .changes_logits = softcap || factor != 1,
                 .capped = softcap.has_value(),
                 .cap_scale = float(1 / softcap.value_or(1)),
                 .factor = float(factor),
                 .weighted = this->class_weight.defined(),
                 .smoothing = float(label_smoothing),
                 .z_loss = float(z_loss),
                 .log_probs = temperature.has_value()};
    if (target.is_meta()) return;
    REQUIRE(call, target.numel() <= MAX_ROW_WIDTH, "target must have under 2^31 elements, but has ",
            target.numel());
    objective.classes.count = classes.expect_int();
    flat = contiguous(target).view(-1);
    if (objective.weighted) {
      this->class_weight = class_weight->scalar_type() == at::kFloat
          ? contiguous(*class_weight)
          : copied(*class_weight, class_weight->sizes(), at::kFloat);
    }
  }

  const Variant& variant_for(const char* kernel, const Tensor& logits) const {
    const Objective& o = objective;
    const bool plain = !o.changes_logits && !o.log_probs && o.smoothing == 0 && o.z_loss == 0;
    return variant(kernel, {plain ? "true" : "false", logits.scalar_type(), flat.scalar_type()});
  }

  // Adds the class weights, which are read from `first_column` on.
  void bind_class_weights(Launch& launch, int64_t first_column) const {
    launch.other_rows(class_weight);
    if (objective.weighted) launch.starts_at(first_column);
  }

  Tensor given, flat, bias, class_weight;
  uint32_t how;
  Objective objective;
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

// What the backward pass is given: the gradients of the loss and of the entropy or the z-loss, each
// one number or one for each row.
struct Incoming {
  Incoming(Call& call, const Tensor& target, const Tensor& scale, const OptionalTensor& second,
           const Tensor& statistics)
      : scales{scale, or_undefined(second)}, statistics(statistics) {
    for (const Tensor& each : scales)
      call.data("scale", each,
                each.defined() && each.dim() ? target.sym_sizes() : c10::SymIntArrayRef());
    call.data("statistics", statistics, {target.sym_numel(), ROW_STATISTICS}, at::kFloat);
    if (statistics.is_meta()) return;
    for (Tensor& each : scales)
      if (each.defined()) each = each.dim() ? each.reshape({target.numel(), 1}) : each.unsqueeze(0);
  }

  Tensor scales[2], statistics;
};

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

// Where each row's results go.
struct ByRow {
  Tensor losses, entropies, statistics;
};

void row_losses(const Tensor& logits, const Targets& targets, const ByRow& results, int64_t first,
                int64_t first_column) {
  Launch launch(targets.variant_for("row_losses", logits), logits.device(),
                Matrix::by_last_dimension(logits.sizes()), Teams::on_whole_rows(LOSS_ELEMENTS));
  const auto part = [&](const Tensor& all) { return all.narrow(0, first, launch.grid().count); };
  RowLossesParams params{launch.grid(), launch.rows(logits), targets.objective, first_column};
  if (targets.how != NONE) params.objective.z_loss = 0; // the total has it
  targets.bind_class_weights(launch, first_column);
  launch.elements(part(targets.flat)).elements(part(results.losses.view(-1)));
  launch.elements(params.objective.log_probs ? part(results.entropies.view(-1)) : Tensor());
  launch.elements(part(results.statistics)).run(params);
}

// `fill` computes the results of every row.
Results reduce(Call& call, const Targets& targets, c10::function_ref<void(const ByRow&)> fill) {
  const Tensor& target = targets.given;
  const bool total = targets.how != NONE;
  const Shape shape(target.sym_sizes());
  const ByRow rows{call.empty(shape, at::kFloat),
                   call.empty(targets.objective.log_probs ? shape : Shape{0}, at::kFloat),
                   call.empty({target.sym_numel(), ROW_STATISTICS}, at::kFloat)};
  const Tensor sum = call.empty({}, at::kFloat), divisors = call.empty({2}, at::kFloat);
  const Results results{total ? sum : rows.losses, rows.statistics, divisors, rows.entropies};
  if (sum.is_meta()) return results;
  if (target.numel() > 0) fill(rows);
  // This launch also checks the targets, so it runs even when no total is wanted.
  Launch launch(variant("total_loss", {target.scalar_type()}), sum.device(),
                Matrix(target.sizes(), 0), Teams::on_whole_rows(4));
  launch.rows(rows.losses);
  launch.elements(targets.flat).elements(targets.class_weight).elements(rows.statistics);
  TotalLossParams params{launch.grid(), targets.objective, targets.how == MEAN};
  const Classes& classes = targets.objective.classes;
  params.complaint = complaint(std::string(call.name()) + ": target must be in [0, " +
                               std::to_string(classes.count) + ") or be ignore_index (" +
                               std::to_string(classes.ignore_index) + "), but holds ");
  launch.elements(sum).elements(divisors).report().run(params);
  return results;
}

// If `logits` is undefined, `d_logits` holds the logits, and is overwritten.
void logit_gradients(const Tensor& logits, const Tensor& d_logits, const Targets& targets,
                     const Incoming& incoming, int64_t first_column) {
  Launch launch(targets.variant_for("loss_backward", d_logits), d_logits.device(),
                Matrix::by_last_dimension(d_logits.sizes()), Teams::on_pieces());
  const LossBackwardParams params{.rows = launch.grid(),
                                  .logits = launch.rows(logits),
                                  .d_logits = launch.rows(d_logits),
                                  .d_loss = launch.element_rows(incoming.scales[0]),
                                  .d_second = launch.element_rows(incoming.scales[1]),
                                  .objective = targets.objective,
                                  .first_column = first_column};
  targets.bind_class_weights(launch, first_column);
  launch.elements(targets.flat).elements(contiguous(incoming.statistics)).run(params);
}

Results cross_entropy_forward(const Tensor& logits, const Tensor& target, OPTION_PARAMETERS) {
  Call call("cross_entropy");
  REQUIRE(call, !bias, "logits take no bias");
  check_logits(call, logits, target);
  const Targets targets(call, target, logits.sym_size(-1), logits.scalar_type(), OPTION_ARGUMENTS);
  return reduce(call, targets, [&](const ByRow& rows) { row_losses(logits, targets, rows, 0, 0); });
}

Tensor cross_entropy_backward(const Tensor& scale, const OptionalTensor& second,
                              const Tensor& target, const Tensor& statistics, const Tensor& logits,
                              OPTION_PARAMETERS) {
  Call call("cross_entropy_backward");
  check_logits(call, logits, target);
  const Targets targets(call, target, logits.sym_size(-1), logits.scalar_type(), OPTION_ARGUMENTS);
  const Incoming incoming(call, target, scale, second, statistics);
  const Tensor d_logits = call.empty(logits.sym_sizes(), logits.scalar_type());
  if (needs_work(d_logits)) logit_gradients(logits, d_logits, targets, incoming, 0);
  return d_logits;
}

// rows weights^T + bias, at the start of a flat buffer. The weights are those from class `first`
// on.
Tensor logits_in(const Tensor& buffer, const Tensor& rows, const Tensor& weights,
                 const Tensor& bias, int64_t first) {
  const Tensor logits = buffer.narrow(0, 0, rows.size(0) * weights.size(0));
  return multiply(logits.view({rows.size(0), -1}), rows, weights.t(),
                  bias.defined() ? bias.narrow(0, first, weights.size(0)) : bias);
}

// A dense weight goes in slices of tokens, each with all of its logits. A packed one goes in slices
// of the vocabulary, so that each is unpacked once.
Results linear_losses(Call& call, const Tensor& hidden, const Weight& weight, const Tensor& target,
                      OPTION_PARAMETERS) {
  check_linear(call, hidden, weight, target);
  const ScalarType dtype = hidden.scalar_type();
  const Targets targets(call, target, weight.sym_size(0), dtype, OPTION_ARGUMENTS);
  return reduce(call, targets, [&](const ByRow& results) {
    const int64_t tokens = target.numel(), vocabulary = weight.size(0);
    int64_t batch = tokens, step = vocabulary;
    if (weight.is_packed()) {
      step = std::min(slice_length(hidden, vocabulary, tokens, FORWARD_SLICE), weight.slice_rows());
    } else {
      batch = slice_length(hidden, tokens, vocabulary, FORWARD_SLICE);
    }
    const Tensor rows = hidden.reshape({tokens, hidden.size(-1)});
    const Tensor buffer = call.empty({batch * step}, dtype);
    for (int64_t first = 0; first < vocabulary; first += step) {
      const Tensor some = weight.rows(first, step, dtype);
      for (int64_t token = 0; token < tokens; token += batch) {
        const Tensor logits =
            logits_in(buffer, rows.slice(0, token, token + batch), some, targets.bias, first);
        row_losses(logits, targets, results, token, first);
      }
    }
  });
}

Results linear_forward(const Tensor& hidden, const Tensor& weight, const Tensor& target,
                       OPTION_PARAMETERS) {
  Call call(temperature ? "linear_log_probs" : "linear_cross_entropy");
  return linear_losses(call, hidden, weight, target, OPTION_ARGUMENTS);
}

Results packed_forward(const Tensor& hidden, const Tensor& target, PACKED_PARAMETERS,
                       OPTION_PARAMETERS) {
  Call call(temperature ? "packed_linear_log_probs" : "packed_linear_cross_entropy");
  return linear_losses(call, hidden, {call, PACKED_ARGUMENTS}, target, OPTION_ARGUMENTS);
}

// In slices of the vocabulary: each finishes its rows of the weight's gradient, so that only the
// much smaller gradient of the hidden states is accumulated in float32.
Gradients linear_gradients(Call& call, const Incoming& incoming, const Tensor& hidden,
                           const Weight& weight, const Tensor& target, std::array<bool, 3> wanted,
                           OPTION_PARAMETERS) {
  check_linear(call, hidden, weight, target);
  const ScalarType dtype = hidden.scalar_type();
  const Targets targets(call, target, weight.sym_size(0), dtype, OPTION_ARGUMENTS);
  const auto [for_hidden, for_weight, for_bias] = wanted;
  const Tensor d_hidden =
      for_hidden ? zeroed(call.empty(hidden.sym_sizes(), at::kFloat)) : Tensor();
  const Tensor d_weight = for_weight ? call.empty(weight.shape(), dtype) : Tensor();
  const Tensor d_bias = for_bias ? call.empty({weight.sym_size(0)}, at::kFloat) : Tensor();
  if (!needs_work(for_bias ? target : hidden)) return {d_hidden, zeroed(d_weight), zeroed(d_bias)};

  const int64_t tokens = target.numel(), vocabulary = weight.size(0);
  const int64_t width = std::max<int64_t>(weight.size(1), 1);
  int64_t step =
      std::min(slice_length(hidden, vocabulary, tokens, BACKWARD_SLICE), weight.slice_rows());
  const bool adds_directly = adds_without_scratch(hidden);
  int64_t batch = adds_directly ? tokens : std::clamp<int64_t>(SHARE_SLICE / width, 1, tokens);
  if (may_need_scratch(hidden)) { // the two gradients are products too
    if (for_weight) step = std::min(step, slice_length(hidden, vocabulary, width, SHARE_SLICE));
    batch = slice_length(hidden, tokens, width, SHARE_SLICE);
  }
  const Tensor rows = hidden.reshape({tokens, weight.size(1)});
  const Tensor buffer = call.empty({tokens * step}, dtype);
  const Tensor share =
      for_hidden && !adds_directly ? call.empty({batch, weight.size(1)}, dtype) : Tensor();
  for (int64_t first = 0; first < vocabulary; first += step) {
    const Tensor some = weight.rows(first, step, dtype),
                 logits = logits_in(buffer, rows, some, targets.bias, first);
    logit_gradients(Tensor(), logits, targets, incoming, first);
    if (for_weight) multiply(d_weight.slice(0, first, first + step), logits.t(), rows);
    if (for_bias) {
      Recording::add("aten::sum", d_bias.device());
      copy_into(d_bias.slice(0, first, first + step), logits.sum(0, false, at::kFloat));
    }
    for (int64_t token = 0; for_hidden && token < tokens; token += batch) {
      add_product(d_hidden.view_as(rows).slice(0, token, token + batch),
                  logits.slice(0, token, token + batch), some, share);
    }
  }
  return {d_hidden, d_weight, d_bias};
}

Gradients linear_backward(const Tensor& scale, const OptionalTensor& second, const Tensor& target,
                          const Tensor& statistics, const Tensor& hidden,
                          std::array<bool, 3> wanted, const Tensor& weight, OPTION_PARAMETERS) {
  Call call("linear_cross_entropy_backward");
  return linear_gradients(call, {call, target, scale, second, statistics}, hidden, weight, target,
                          wanted, OPTION_ARGUMENTS);
}

Gradients packed_backward(const Tensor& scale, const OptionalTensor& second, const Tensor& target,
                          const Tensor& statistics, const Tensor& hidden,
                          std::array<bool, 3> wanted, PACKED_PARAMETERS, OPTION_PARAMETERS) {
  Call call("packed_linear_cross_entropy_backward");
  return linear_gradients(call, {call, target, scale, second, statistics}, hidden,
                          {call, PACKED_ARGUMENTS}, target, wanted, OPTION_ARGUMENTS);
}

void gradient(Backward& b) {
  const bool log_probs = !b["temperature"].isNone();
  c10::IValue scale = b.grad(), second = log_probs ? b.grad(3) : c10::IValue();
  if (scale.isNone() && second.isNone()) return;
  if (scale.isNone()) scale = second.toTensor().new_zeros({});
  if (b["z_loss"].toDouble() > 0) second = scale;
  if (b["reduction"].toStringView() == "mean") {
    scale = scale.toTensor().div(b["divisors"].toTensor()[0]);
    if (!second.isNone()) second = second.toTensor().div(b["divisors"].toTensor()[1]);
  }
  const bool of_logits = b.op() == "cross_entropy_forward", packed = b.op().starts_with("packed");
  const std::string name(b.op().substr(0, b.op().rfind('_')));
  TORCH_CHECK(!b.needs("class_weight"), name, ": class_weight has no gradient, but requires one");

  torch::jit::Stack arguments{scale, second, b["target"], b["statistics"],
                              b[of_logits ? "logits" : "hidden"]};
  if (!of_logits) {
    arguments.push_back(
        std::array{b.needs("hidden"), !packed && b.needs("weight"), b.needs("bias")});
    if (packed) arguments = among_packed(b, arguments);
    if (!packed) arguments.push_back(b["weight"]);
  }
  for (const char* option : {"ignore_index", "reduction", "label_smoothing", "class_weight",
                             "softcap", "z_loss", "bias", "temperature"})
    arguments.push_back(b[option]);
  const auto grads = call_op(name + "_backward", arguments);
  b.set(of_logits ? "logits" : "hidden", grads[0]);
  if (of_logits) return;
  if (!packed) b.set("weight", grads[1]);
  b.set("bias", grads[2]);
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target, LOSS_PARAMETERS) {
  return call_op("cross_entropy_forward", {logits, target, LOSS_ARGUMENTS, {}, {}})[0].toTensor();
}

Tensor linear_cross_entropy(const Tensor& hidden, const Tensor& weight, const Tensor& target,
                            LOSS_PARAMETERS, const OptionalTensor& bias) {
  return call_op("linear_cross_entropy_forward",
                 {hidden, weight, target, LOSS_ARGUMENTS, bias, {}})[0]
      .toTensor();
}

Tensor packed_linear_cross_entropy(const Tensor& hidden, const Tensor& target, PACKED_PARAMETERS,
                                   LOSS_PARAMETERS, const OptionalTensor& bias) {
  return call_op("packed_linear_cross_entropy_forward",
                 {hidden, target, PACKED_ARGUMENTS, LOSS_ARGUMENTS, bias, {}})[0]
      .toTensor();
}

#define LOG_PROBS_PARAMETERS                                                     \
  const OptionalTensor &bias, double temperature, std::optional<double> softcap, \
      int64_t ignore_index
#define LOG_PROBS_OPTIONS ignore_index, "none", 0.0, {}, softcap, 0.0, bias, temperature

std::tuple<Tensor, Tensor> linear_log_probs(const Tensor& hidden, const Tensor& weight,
                                            const Tensor& target, LOG_PROBS_PARAMETERS) {
  const auto results =
      call_op("linear_cross_entropy_forward", {hidden, weight, target, LOG_PROBS_OPTIONS});
  return {results[0].toTensor(), results[3].toTensor()};
}

std::tuple<Tensor, Tensor> packed_linear_log_probs(const Tensor& hidden, const Tensor& target,
                                                   PACKED_PARAMETERS, LOG_PROBS_PARAMETERS) {
  const auto results = call_op("packed_linear_cross_entropy_forward",
                               {hidden, target, PACKED_ARGUMENTS, LOG_PROBS_OPTIONS});
  return {results[0].toTensor(), results[3].toTensor()};
}

} // namespace

DEFINE_OPS(ops) {
  const std::string options = OPTIONS_SCHEMA;
  const auto up_to = [&](const char* name) {
    return ", *, " + options.substr(0, options.find(name)) + ") -> Tensor";
  };
  const std::string forward =
      ", " + options + ") -> (Tensor loss, Tensor statistics, Tensor divisors, Tensor entropy)";
  const std::string incoming =
      "_backward(Tensor scale, Tensor? second_scale, Tensor target, Tensor statistics, ";
  const auto saving = [](std::vector<std::string> names) {
    names.insert(names.end(), {"target", "class_weight", "bias", "statistics", "divisors"});
    return Gradient{names, gradient};
  };
  ops.composite("cross_entropy(Tensor logits, Tensor target" + up_to(", Tensor? bias"),
                cross_entropy);
  ops.op("cross_entropy_forward(Tensor logits, Tensor target" + forward, cross_entropy_forward,
         saving({"logits"}));
  ops.backward_op("cross_entropy" + incoming + "Tensor logits, " + options + ") -> Tensor",
                  cross_entropy_backward);

  const std::string dense = "(Tensor hidden, Tensor weight, Tensor target";
  const std::string packed = c10::str("(Tensor hidden, Tensor target, ", PACKED_SCHEMA);
  const std::string loss = up_to(", float? temperature");
  const std::string log_probs =
      ", *, Tensor? bias=None, float temperature=1., float? softcap=None, int ignore_index=-100)"
      " -> (Tensor log_probs, Tensor entropy)";
  const auto backward = [&](const char* weight) {
    return incoming + "Tensor hidden, bool[3] wanted, " + weight + ", " + options +
        ") -> (Tensor d_hidden, Tensor d_weight, Tensor d_bias)";
  };
  ops.composite("linear_cross_entropy" + dense + loss, linear_cross_entropy);
  ops.composite("linear_log_probs" + dense + log_probs, linear_log_probs);
  ops.op("linear_cross_entropy_forward" + dense + forward, linear_forward,
         saving({"hidden", "weight"}));
  ops.backward_op("linear_cross_entropy" + backward("Tensor weight"), linear_backward);

  ops.composite("packed_linear_cross_entropy" + packed + loss, packed_linear_cross_entropy);
  ops.composite("packed_linear_log_probs" + packed + log_probs, packed_linear_log_probs);
  ops.op("packed_linear_cross_entropy_forward" + packed + forward, packed_forward,
         saving(with_packed({"hidden"})));
  ops.backward_op("packed_linear_cross_entropy" + backward(PACKED_SCHEMA), packed_backward);
  for (const char* name : {"linear_cross_entropy", "linear_log_probs",
                           "packed_linear_cross_entropy", "packed_linear_log_probs"})
    ops.autocast(name, with_packed({"class_weight"}));
}

} // namespace metaltile
