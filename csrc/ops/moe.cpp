// Mixtures of experts: the combine, and the three launches of a decode step.
#include "params/moe.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/searchsorted.h>

#include <bit>

#include "backends/recorder.h"
#include "ops/common/matmul.h"
#include "ops/common/matvec.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

Choices bind_choices(Launch& launch, const Tensor& weights) {
  launch.elements(weights);
  return {{1, scalar_kind(weights.scalar_type()), 0.0f},
          {weights.stride(0), weights.stride(1)},
          uint32_t(weights.size(1))};
}

Tensor moe_combine(const Tensor& values, const Tensor& weights) {
  Call call("moe_combine");
  call.data("values", values);
  call.dims("values", values, 3, "[tokens, k, width]");
  call.data("weights", weights, without_last(values));
  const Tensor y =
      call.empty({values.sym_size(0), values.sym_size(2)}, promoted_with(values, weights));
  if (!needs_work(y)) return y;
  Launch launch(variant("moe_combine", {values.scalar_type(), y.scalar_type()}), y.device(),
                Matrix(y.sizes(), 1), Teams::on_pieces());
  launch.costs(values.size(1) + 1);
  launch.run(CombineParams{.rows = launch.grid(),
                           .y = launch.rows(y),
                           .values = launch.strided<ChoiceStrides>(values),
                           .choices = bind_choices(launch, weights)});
  return y;
}

void combine_gradient(Backward& b) {
  const Tensor grad = b.grad().toTensor().unsqueeze(1).expand_symint(b.shape("values"));
  const auto grads = call_op("scale_backward",
                             {grad, b["weights"].toTensor().unsqueeze(2), b["values"], false,
                              b.needs("weights"), b.needs("values")});
  if (b.needs("weights")) b.set("weights", grads[0].toTensor().squeeze(2));
  b.set("values", grads[1]);
}

template <bool Composed>
std::tuple<Tensor, Tensor> moe_route(const Tensor& logits, int64_t k, bool renormalize,
                                     std::string_view scoring, const OptionalTensor& choice_bias,
                                     int64_t groups, int64_t top_groups, double scale,
                                     const OptionalTensor& expert_scales) {
  Call call("moe_route");
  call.data("logits", logits);
  call.dims("logits", logits, 2, "[tokens, experts]");
  const c10::SymInt experts = logits.sym_size(1);
  REQUIRE(call, experts <= 1 << 24, "logits must have at most 2^24 experts, but has ", experts);
  REQUIRE(call, k >= 1 && experts >= k, "k must be from 1 to the number of experts, ", experts,
          ", but is ", k);
  const Tensor bias = or_undefined(choice_bias), scales = or_undefined(expert_scales);
  const bool sigmoid = call.option("scoring", scoring, {"softmax", "sigmoid"});
  call.data("choice_bias", bias, {experts});
  call.data("expert_scales", scales, {experts});
  REQUIRE(call, top_groups >= 1 && top_groups <= groups && groups <= MOST_GROUPS,
          "groups must be from 1 to ", MOST_GROUPS,
          " and top_groups from 1 to groups, but they are ", groups, " and ", top_groups);
  REQUIRE(
      call,
      groups == 1 ||
          (experts % groups == 0 && experts >= 2 * groups && experts / groups * top_groups >= k),
      "groups must be equal, of 2 experts or more, and the top groups must hold k experts, but "
      "there are ",
      experts, " in ", groups);
  const bool by_logit = !sigmoid && !bias.defined() && top_groups == groups;
  if (Composed) {
    const auto detached = [](const Tensor& t) {
      return t.defined() ? c10::IValue(t.detach()) : c10::IValue();
    };
    const auto routed = call_op(
        "moe_route",
        {logits.detach(), k, renormalize, scoring, detached(bias), groups, top_groups, 1.0, {}});
    const Tensor ids = routed[1].toTensor(), wide = logits.to(at::kFloat);
    Tensor chosen = renormalize && by_logit
        ? wide.gather(1, ids).softmax(1)
        : (sigmoid ? wide.sigmoid() : wide.softmax(1)).gather(1, ids);
    if (renormalize && !by_logit) chosen = chosen.div(chosen.sum(1, true).add(1e-20));
    if (scales.defined())
      chosen = chosen.mul(scales.to(at::kFloat).expand_symint(logits.sym_sizes()).gather(1, ids));
    if (scale != 1) chosen = chosen.mul(scale);
    // A NaN logit is never chosen, but makes its row's weights NaN.
    const Tensor zero_or_nan = routed[0].toTensor().mul(0);
    return {chosen.to(logits.scalar_type()).add(zero_or_nan), ids};
  }
  const Shape shape = with_last(logits.sym_sizes(), k);
  const Tensor weights = call.empty(shape, logits.scalar_type()),
               ids = call.empty(shape, at::kLong);
  if (!needs_work(weights)) return {weights, ids};
  Teams teams = Teams::on_whole_rows(1);
  teams.most_threads = 32;
  Launch launch(variant("moe_route", {logits.scalar_type()}), logits.device(),
                Matrix(logits.sizes(), 1), teams);
  const RouteParams p{launch.grid(),
                      launch.rows(logits),
                      scalars_or(bias, 0),
                      scalars_or(scales, 1),
                      uint32_t(k),
                      renormalize,
                      by_logit,
                      sigmoid,
                      uint32_t(groups),
                      uint32_t(top_groups),
                      float(scale)};
  launch.elements(weights).elements(ids).elements(bias).elements(scales).costs(16 * k).run(p);
  return {weights, ids};
}

void check_experts(Call& call, const char* name, const Weight& matrices, const c10::SymInt& width,
                   ScalarType dtype, const Tensor& ids) {
  matrices.check_dims(call, name, 3, "[experts, outputs, width]");
  const Shape shape = matrices.shape();
  matrices.check(call, name, with_last(shape, width), dtype);
  REQUIRE(call, shape[0] > 0 && width > 0, name,
          " must have an expert and a column, but has shape ", c10::SymIntArrayRef(shape));
  call.indices("ids", ids);
  call.dims("ids", ids, 2, "[tokens, k]");
}

// Whether dense matrices are a transposed view of [experts, width, outputs].
bool lies_by_columns(const Weight& matrices) {
  const Tensor& dense = matrices.dense();
  return !matrices.is_packed() && dense.stride(-2) == 1 && dense.stride(-1) != 1 &&
      dense.size(-1) > 1;
}

// On matrices that lie by columns, a thread has a product for each output, so few inputs.
const Teams COLUMN_TEAMS = Teams::on_whole_rows(4);

int64_t block_rows(const Tensor& x, const Weight& matrices, bool by_columns) {
  return by_columns ? COLUMN_OUTPUTS(traits_of(x).simd_width) : team_rows(x, matrices);
}

Experts bind_experts(Launch& launch, const Weight& matrices, const Tensor& ids, int64_t rows,
                     int64_t blocks, bool by_columns = false) {
  const WeightLayout layout = (by_columns ? Weight(matrices.dense().mT()) : matrices).bind(launch);
  launch.elements(contiguous(ids));
  return {layout, uint32_t(matrices.size(0)), uint32_t(rows), uint32_t(blocks),
          uint32_t(ids.element_size())};
}

void check_products(Call& call, const Tensor& x, const Tensor& matrices, const Tensor& ids) {
  call.dims("x", x, 3, "[tokens, k, width]");
  call.data("x", x, x.sym_sizes(), at::kFloat);
  call.has_rows("x", x);
  check_experts(call, "matrices", matrices, x.sym_size(2), matrices.scalar_type(), ids);
  call.shape("ids", ids, without_last(x));
  REQUIRE(call,
          x.is_meta() || std::max(ids.numel(), matrices.size(0)) * matrices.size(1) <= INT32_MAX,
          "the result must have under 2^31 elements, and the experts under 2^31 rows");
}

// y[t, k] = x[t, k] matrices[ids[t, k]]^T, with x and y in float32.
Tensor moe_products(const Tensor& x, const Tensor& matrices, const Tensor& ids) {
  Call call("moe_products");
  check_products(call, x, matrices, ids);
  const Tensor y = call.empty(with_last(x.sym_sizes(), matrices.sym_size(1)), at::kFloat);
  if (!needs_work(y)) return y;
  Launch launch(variant("moe_products", {matrices.scalar_type(), ids.scalar_type()}), y.device(),
                Matrix({y.numel(), x.size(2)}, 1), Teams::on_whole_rows(MATVEC_ELEMENTS));
  const ProductsParams p{launch.grid(),
                         {},
                         launch.strided<ChoiceStrides>(x),
                         bind_experts(launch, matrices, ids, y.size(2), 0),
                         uint32_t(ids.size(1))};
  launch.elements(y).run(p);
  return y;
}

std::tuple<Tensor, Tensor> moe_products_backward(const Tensor& grad, const Tensor& x,
                                                 const Tensor& matrices, const Tensor& ids,
                                                 bool for_x, bool for_matrices) {
  Call call("moe_products_backward");
  check_products(call, x, matrices, ids);
  call.data("grad", grad, with_last(x.sym_sizes(), matrices.sym_size(1)), at::kFloat);
  const ScalarType dtype = matrices.scalar_type();
  const Tensor dx = for_x ? call.empty(x.sym_sizes(), at::kFloat) : Tensor();
  const Tensor dw = for_matrices ? call.empty(matrices.sym_sizes(), dtype) : Tensor();
  if (!needs_work(grad)) return {zeroed(dx), zeroed(dw)};
  const Tensor dy = contiguous(grad);
  const int64_t experts = matrices.size(0), rows = matrices.size(1);
  if (for_x) {
    Launch launch(variant("moe_products_dx", {dtype, ids.scalar_type()}), x.device(),
                  Matrix(dx.sizes(), 2), Teams::on_pieces());
    const ProductsParams p{
        launch.grid(), launch.rows(dx), {}, bind_experts(launch, matrices, ids, rows, 0)};
    launch.elements(dy).costs(rows).run(p);
  }
  if (for_matrices) {
    // Sorted on the device, so that each expert finds its choices with no synchronisation.
    // In 32 bits, since torch's sort of int64 is reported to have been wrong on MPS.
    const Tensor keys = ids.flatten().to(at::kLong).clamp(-1, experts).to(at::kInt);
    const auto [sorted, order] = keys.sort(/*stable=*/true, 0, false);
    const Tensor starts = at::searchsorted(sorted, at::arange(experts + 1, sorted.options()));
    Recording::add("aten::sort", x.device());
    Recording::add("aten::searchsorted", x.device());
    Launch launch(variant("moe_products_dw", {dtype}), x.device(), Matrix(dw.sizes(), 2),
                  Teams::on_pieces());
    const ProductsParams p{launch.grid(),
                           launch.rows(dw),
                           launch.strided<ChoiceStrides>(x),
                           {{}, uint32_t(experts), uint32_t(rows)},
                           uint32_t(ids.size(1))};
    launch.elements(order).elements(starts).elements(dy).costs(1 + ids.numel() / experts).run(p);
  }
  return {dx, dw};
}

void products_gradient(Backward& b) {
  const auto grads =
      call_op("moe_products_backward",
              {b.grad(), b["x"], b["matrices"], b["ids"], b.needs("x"), b.needs("matrices")});
  b.set("x", grads[0]);
  b.set("matrices", grads[1]);
}

// As `moe_products` for packed experts, in x's dtype; or with x times the matrices themselves, for
// the gradient. The host reads the ids, so that each chosen expert is unpacked once, for one
// product with all of its rows.
template <bool Transposed>
Tensor packed_moe_products(const Tensor& x, const Tensor& ids, PACKED_PARAMETERS) {
  Call call(Transposed ? "packed_moe_products" : "packed_moe_products_backward");
  const Weight matrices(call, PACKED_ARGUMENTS);
  check_experts(call, "matrices", matrices, matrices.shape().back(), x.scalar_type(), ids);
  call.data("x", x, {ids.sym_size(0), ids.sym_size(1), matrices.sym_size(Transposed ? 2 : 1)});
  const Shape shape = with_last(x.sym_sizes(), matrices.sym_size(Transposed ? 1 : 2));
  const Tensor y = call.empty(shape, x.scalar_type());
  if (!needs_work(y)) return y;

  const Tensor on_host = ids.cpu().to(at::kLong).flatten();
  const auto [sorted, order] = on_host.sort(/*stable=*/true, 0, false);
  const Tensor places = at::empty_like(order).scatter_(0, order, at::arange(order.numel()));
  Recording::add("aten::index_select", x.device());
  const Tensor rows = x.flatten(0, 1).index_select(0, order.to(x.device()));
  const Tensor results = y.flatten(0, 1);
  // Torch's wheels for macOS export the typed form under another name than newer compilers give it.
  const auto* all = static_cast<const int64_t*>(sorted.const_data_ptr());
  const int64_t count = sorted.numel();
  for (int64_t first = 0, end; first < count; first = end) {
    const int64_t id = all[first];
    end = std::upper_bound(all + first, all + count, id) - all;
    const Tensor to = results.slice(0, first, end);
    if (id < 0 || id >= matrices.size(0)) {
      zeroed(to);
    } else {
      matrices.expert(id).multiply(to, rows.slice(0, first, end), Transposed);
    }
  }
  Recording::add("aten::index_select", x.device());
  return results.index_select(0, places.to(x.device())).view_symint(shape);
}

void packed_products_gradient(Backward& b) {
  b.set("x", call_op("packed_moe_products_backward", among_packed(b, {b.grad(), b["ids"]}))[0]);
}

// The dtype of the products that have gradients. Those of packed weights are torch's.
ScalarType composed_dtype(const Tensor& x, const Weight& matrices) {
  return matrices.is_packed() ? x.scalar_type() : at::kFloat;
}

// `x` may have one row for all of a token's choices.
Tensor chosen_products(const Tensor& x, const Weight& matrices, const Tensor& ids,
                       const Tensor& bias) {
  const Tensor rows = x.to(composed_dtype(x, matrices))
                          .expand_symint({ids.sym_size(0), ids.sym_size(1), x.sym_size(2)});
  const Tensor y =
      (matrices.is_packed() ? call_op("packed_moe_products", matrices.among({rows, ids}))
                            : call_op("moe_products", {rows, matrices.dense(), ids}))[0]
          .toTensor();
  if (!bias.defined()) return y;
  return y.add(call_op("embedding_gather", {bias, ids, y.scalar_type(), 1.0})[0].toTensor());
}

Tensor gate_up_of(Call& call, bool composed, const NormedInput& input, const Weight& gate_up,
                  const Tensor& ids, const Gating& gating, const Tensor& bias, bool interleaved) {
  const Tensor& x = input.x;
  call.dims("x", x, 2, "[tokens, width]");
  check_experts(call, "gate_up", gate_up, x.sym_size(1), x.scalar_type(), ids);
  call.shape("ids", ids, {x.sym_size(0), ids.sym_size(1)});
  REQUIRE(call, gate_up.sym_size(1) % 2 == 0,
          "gate_up must have as many rows of gate as of up, but has ", gate_up.sym_size(1),
          " in all");
  call.data("bias", bias, {gate_up.sym_size(0), gate_up.sym_size(1)}, x.scalar_type());
  const c10::SymInt half = gate_up.sym_size(1) / 2;
  if (composed) {
    const Tensor normed = input.normed(composed_dtype(x, gate_up));
    const Tensor both = chosen_products(normed.unsqueeze(1), gate_up, ids, bias);
    const Tensor pairs = both.unflatten_symint(2, interleaved ? Shape{half, 2} : Shape{2, half});
    const int64_t side = interleaved ? 3 : 2;
    return composed_gate(gating, pairs.select(side, 0), pairs.select(side, 1)).to(x.scalar_type());
  }
  const Tensor y = call.empty({ids.sym_size(0), ids.sym_size(1), half}, x.scalar_type());
  if (!needs_work(y)) return y;
  const bool by_columns = lies_by_columns(gate_up);
  const int64_t rows = y.size(2), each = block_rows(x, gate_up, by_columns),
                blocks = ceil_div(rows, each / 2);
  const Variant& kernel = gate_up.is_packed() ? variant("packed_moe_gate_up", {gate_up.format()})
      : by_columns
      ? variant("moe_gate_up_by_columns", {x.scalar_type()})
      : variant("moe_gate_up", {x.scalar_type(), input.weight_dtype(), ids.scalar_type()});
  Launch launch = matvec_launch(
      call, kernel, x, gate_up, ids.numel() * blocks,
      by_columns ? COLUMN_TEAMS : matvec_teams(x, gate_up, ids.size(1) * blocks, ids.size(0)));
  GateUpParams p{launch.grid(),
                 input.bind(launch),
                 bind_experts(launch, gate_up, ids, rows, blocks, by_columns),
                 types_of(gate_up, x, input.weight, {}, x.scalar_type()),
                 uint32_t(ids.size(1)),
                 gating};
  p.bias = launch.elements(y).element_rows(bias);
  p.step = interleaved ? 2 : 1;
  p.up_offset = interleaved ? 1 : rows;
  if (by_columns && !interleaved) launch.starts_at(rows);
  launch.costs(each).run(p);
  return y;
}

template <bool Composed>
Tensor moe_gate_up(const Tensor& x, const Tensor& gate_up, const Tensor& ids,
                   const OptionalTensor& norm_weight, double eps, double weight_offset,
                   GATING_PARAMETERS, const OptionalTensor& bias, bool interleaved) {
  Call call("moe_gate_up");
  return gate_up_of(call, Composed, {call, x, norm_weight, eps, weight_offset}, gate_up, ids,
                    gating_of(call, activation, alpha, limit), or_undefined(bias), interleaved);
}

template <bool Composed>
Tensor packed_moe_gate_up(const Tensor& x, const Tensor& ids, PACKED_PARAMETERS,
                          const OptionalTensor& norm_weight, double eps, double weight_offset,
                          GATING_PARAMETERS, const OptionalTensor& bias, bool interleaved) {
  Call call("packed_moe_gate_up");
  const NormedInput input(call, x, norm_weight, eps, weight_offset);
  return gate_up_of(call, Composed, input, {call, PACKED_ARGUMENTS}, ids,
                    gating_of(call, activation, alpha, limit), or_undefined(bias), interleaved);
}

struct SharedExpert {
  Tensor hidden;
  Weight down;
  Tensor gate;

  void check(Call& call, const Shape& result, ScalarType dtype) const {
    REQUIRE(call, hidden.defined() == down.defined() && (hidden.defined() || !gate.defined()),
            "shared_hidden and shared_down must be given together, and shared_gate only with them");
    if (!hidden.defined()) return;
    call.dims("shared_hidden", hidden, 2, "[tokens, width]");
    call.has_rows("shared_hidden", hidden);
    call.data("shared_hidden", hidden, {result[0], hidden.sym_size(1)}, dtype);
    down.check(call, "shared_down", {result[1], hidden.sym_size(1)}, dtype);
    call.data("shared_gate", gate, {result[0], 1});
  }
};

// The threads that work on one expert, if a team is to take several side by side; or else 0.
uint64_t crew_threads(const Tensor& hidden, const Weight& down, uint64_t experts) {
  const Traits traits = traits_of(hidden);
  if (traits.simd_group_matvec) return traits.simd_width;
  if (!down.is_packed() || traits.simd_width == 1) return 0;
  const uint64_t wanted = std::bit_ceil<uint64_t>(ceil_div(hidden.size(2), traits.run_codes));
  return std::max<uint64_t>(std::min(wanted, PACKED_TEAM_THREADS / std::bit_ceil(experts)),
                            traits.simd_width);
}

Tensor down_of(Call& call, bool composed, const Tensor& hidden, const Weight& down,
               const Tensor& ids, const Tensor& weights, const Tensor& residual,
               const SharedExpert& shared, const Tensor& bias) {
  call.data("hidden", hidden);
  call.dims("hidden", hidden, 3, "[tokens, k, width]");
  call.has_rows("hidden", hidden);
  check_experts(call, "down", down, hidden.sym_size(2), hidden.scalar_type(), ids);
  call.shape("ids", ids, without_last(hidden));
  call.data("weights", weights, ids.sym_sizes());
  const Shape shape{hidden.sym_size(0), down.sym_size(1)};
  call.data("residual", residual, shape);
  call.data("bias", bias, {down.sym_size(0), down.sym_size(1)}, hidden.scalar_type());
  shared.check(call, shape, hidden.scalar_type());
  const ScalarType dtype = promoted_with(hidden, residual);
  if (composed) {
    // An id outside the experts adds nothing, even if its weight is NaN.
    const Tensor wide_ids = ids.to(at::kLong);
    const Tensor absent = wide_ids.lt(0).logical_or(wide_ids.ge(down.sym_size(0)));
    const Tensor factors = weights.to(at::kFloat).masked_fill(absent, 0);
    Tensor y =
        call_op("moe_combine", {chosen_products(hidden, down, ids, bias), factors})[0].toTensor();
    if (shared.hidden.defined()) {
      const Weight wide = down.is_packed() ? shared.down : shared.down.dense().to(at::kFloat);
      const Tensor extra =
          wide.linear(true, shared.hidden.to(composed_dtype(hidden, down))).to(at::kFloat);
      y = shared.gate.defined()
          ? call_op("sigmoid_scalar_fma", {shared.gate, extra, y})[0].toTensor()
          : y.add(extra);
    }
    return (residual.defined() ? y.add(residual) : y).to(dtype);
  }
  const Tensor y = call.empty(shape, dtype);
  if (!needs_work(y)) return y;

  const bool by_columns = lies_by_columns(down);
  const int64_t rows = y.size(1), each = block_rows(hidden, down, by_columns),
                blocks = ceil_div(rows, each);
  const uint64_t experts = ids.size(1) + shared.hidden.defined();
  const uint64_t crew = by_columns ? 0 : crew_threads(hidden, down, experts);
  Teams teams = by_columns ? COLUMN_TEAMS : matvec_teams(hidden, down, blocks, y.size(0));
  if (crew > 0) {
    teams.least_threads = teams.most_threads = std::min<uint64_t>(
        std::bit_ceil(experts) * crew, down.is_packed() ? PACKED_TEAM_THREADS : MAX_THREADS);
  }
  const Variant& kernel = down.is_packed() ? variant("packed_moe_down", {down.format()})
      : by_columns ? variant("moe_down_by_columns", {hidden.scalar_type()})
                   : variant("moe_down", {hidden.scalar_type(), ids.scalar_type(), dtype});
  Launch launch = matvec_launch(call, kernel, hidden, down, y.size(0) * blocks, teams);
  DownParams p{launch.grid()};
  p.expert_threads_log2 = crew > 0 ? std::countr_zero(crew) : p.blocks.team_size_log2;
  p.types = types_of(down, hidden, {}, residual, dtype);
  p.hidden = launch.strided<ChoiceStrides>(hidden);
  p.experts = bind_experts(launch, down, ids, rows, blocks, by_columns);
  p.choices = bind_choices(launch, weights);
  p.shared_hidden = launch.strided<Operand>(shared.hidden);
  const bool turn = by_columns && shared.down.defined();
  p.shared_down = (turn ? Weight(shared.down.dense().t()) : shared.down).bind(launch);
  p.shared_width = shared.hidden.defined() ? shared.hidden.size(1) : 0;
  p.shared_is_gated = shared.gate.defined();
  p.shared_gate = scalars_or(shared.gate, 0);
  p.residual = launch.elements(shared.gate).element_rows(residual);
  p.bias = launch.elements(y).element_rows(bias);
  launch.costs(each * (ids.size(1) + 1)).run(p);
  return y;
}

template <bool Composed>
Tensor moe_down(const Tensor& hidden, const Tensor& down, const Tensor& ids, const Tensor& weights,
                const OptionalTensor& residual, const OptionalTensor& shared_hidden,
                const OptionalTensor& shared_down, const OptionalTensor& shared_gate,
                const OptionalTensor& bias) {
  Call call("moe_down");
  return down_of(
      call, Composed, hidden, down, ids, weights, or_undefined(residual),
      {or_undefined(shared_hidden), or_undefined(shared_down), or_undefined(shared_gate)},
      or_undefined(bias));
}

template <bool Composed>
Tensor packed_moe_down(const Tensor& hidden, const Tensor& ids, const Tensor& weights,
                       PACKED_PARAMETERS, const OptionalTensor& residual,
                       const OptionalTensor& shared_hidden, const OptionalTensor& shared_codes,
                       const OptionalTensor& shared_scales, const OptionalTensor& shared_offsets,
                       const OptionalTensor& shared_factor, const OptionalTensor& shared_gate,
                       const OptionalTensor& bias) {
  Call call("packed_moe_down");
  const Weight down(call, PACKED_ARGUMENTS);
  REQUIRE(call,
          shared_codes ? bool(shared_scales) : !(shared_scales || shared_offsets || shared_factor),
          "shared_codes and shared_scales must be given together, and shared_offsets and "
          "shared_factor only with them");
  const Weight shared = shared_codes ? Weight(call, *shared_codes, *shared_scales, shared_offsets,
                                              bits, kind, shared_factor, "shared_")
                                     : down.absent();
  down.check_format(call, shared);
  return down_of(call, Composed, hidden, down, ids, weights, or_undefined(residual),
                 {or_undefined(shared_hidden), shared, or_undefined(shared_gate)},
                 or_undefined(bias));
}

} // namespace

DEFINE_OPS(ops) {
  const std::string gate_up = c10::str(NORM_ARGUMENTS, GATING_SCHEMA,
                                       ", Tensor? bias=None, bool interleaved=False) -> Tensor");
  ops.op("moe_combine(Tensor values, Tensor weights) -> Tensor", moe_combine,
         {{"values", "weights"}, combine_gradient});
  ops.inference_op(
      "moe_route(Tensor logits, int k, *, bool renormalize=True, str scoring='softmax', Tensor? "
      "choice_bias=None, int groups=1, int top_groups=1, float scale=1., Tensor? "
      "expert_scales=None) -> (Tensor weights, Tensor ids)",
      moe_route<false>, moe_route<true>);
  ops.inference_op("moe_gate_up(Tensor x, Tensor gate_up, Tensor ids, " + gate_up,
                   moe_gate_up<false>, moe_gate_up<true>);
  ops.inference_op(
      "moe_down(Tensor hidden, Tensor down, Tensor ids, Tensor weights, Tensor? residual=None,"
      " Tensor? shared_hidden=None, Tensor? shared_down=None, Tensor? shared_gate=None, *, Tensor? "
      "bias=None) -> Tensor",
      moe_down<false>, moe_down<true>);
  ops.op("moe_products(Tensor x, Tensor matrices, Tensor ids) -> Tensor", moe_products,
         {{"x", "matrices", "ids"}, products_gradient});
  ops.backward_op(
      "moe_products_backward(Tensor grad, Tensor x, Tensor matrices, Tensor ids, bool for_x,"
      " bool for_matrices) -> (Tensor d_x, Tensor d_matrices)",
      moe_products_backward);
  ops.autocast("moe_gate_up", {"norm_weight"});
  ops.autocast("moe_down", {"weights", "residual", "shared_gate"});

  ops.inference_op(
      c10::str("packed_moe_gate_up(Tensor x, Tensor ids, ", PACKED_SCHEMA, ", ", gate_up),
      packed_moe_gate_up<false>, packed_moe_gate_up<true>);
  ops.inference_op(
      c10::str(
          "packed_moe_down(Tensor hidden, Tensor ids, Tensor weights, ", PACKED_SCHEMA,
          ", Tensor? residual=None, Tensor? shared_hidden=None, Tensor? shared_codes=None,"
          " Tensor? shared_scales=None, Tensor? shared_offsets=None,"
          " Tensor? shared_factor=None, Tensor? shared_gate=None, *, Tensor? bias=None) -> Tensor"),
      packed_moe_down<false>, packed_moe_down<true>);
  const std::string products = c10::str("(Tensor x, Tensor ids, ", PACKED_SCHEMA, ") -> Tensor");
  ops.op("packed_moe_products" + products, packed_moe_products<true>,
         {with_packed({"ids"}), packed_products_gradient});
  ops.backward_op("packed_moe_products_backward" + products, packed_moe_products<false>);
  ops.autocast("packed_moe_gate_up", with_packed({"norm_weight"}));
  ops.autocast("packed_moe_down",
               with_packed({"weights", "residual", "shared_scales", "shared_offsets",
                            "shared_factor", "shared_gate"}));
}

} // namespace metaltile
