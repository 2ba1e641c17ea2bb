// Layer norms, with adaLN's modulation after them and a gated residual add before them.
#include "params/layer_norm.h"

#include "ops/common/launch.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// About what a GPU reads of an input in the time that it waits for one access.
constexpr int64_t BYTES_AHEAD = 3 << 18;

// Each is undefined if absent.
struct Terms {
  Tensor b, gate, weight, bias, scale, shift;
};

c10::SymIntArrayRef row_shape(const Tensor& x) {
  return x.sym_sizes().slice(std::max<int64_t>(x.dim() - 1, 0));
}

// It broadcasts to x, but not along a row.
void check_modulation(Call& call, std::string_view name, const Tensor& given, const Tensor& x) {
  if (!given.defined()) return;
  const int64_t dims = std::clamp<int64_t>(given.dim(), row_shape(x).size(), x.dim());
  Shape shape(x.sym_sizes().slice(x.dim() - dims));
  for (int64_t back = 2; back <= dims; ++back)
    if (given.sym_size(-back) == 1) shape[dims - back] = 1;
  call.data(name, given, shape);
}

void check(Call& call, std::string_view name, const Tensor& x, const Terms& t, double eps) {
  call.data(name, x);
  call.has_rows(name, x);
  call.data("b", t.b, x.sym_sizes());
  call.data("weight", t.weight, row_shape(x));
  call.data("bias", t.bias, row_shape(x));
  check_modulation(call, "scale", t.scale, x);
  check_modulation(call, "shift", t.shift, x);
  check_modulation(call, "gate", t.gate, x);
  call.epsilon(eps);
  if (needs_work(x) && x.dim() > 0) {
    REQUIRE(call, x.numel() / x.size(-1) <= UINT32_MAX, name,
            " must have under 2^32 rows, but has shape ", x.sizes());
  }
}

// How many leading dimensions of x it takes to reach the last one along which any of these changes.
int64_t changing_dims(const Tensor& x, c10::ArrayRef<Tensor> modulations) {
  int64_t dims = 0;
  for (const Tensor& each : modulations) {
    for (int64_t d = 0; each.defined() && d + 1 < each.dim(); ++d)
      if (each.size(d) > 1) dims = std::max(dims, x.dim() - each.dim() + d + 1);
  }
  return dims;
}

// The shape of x with 1 for each dimension from `dims` on, but the last.
c10::DimVector runs_of(const Tensor& x, int64_t dims) {
  c10::DimVector shape(x.sizes());
  for (int64_t d = dims; d + 1 < x.dim(); ++d) shape[d] = 1;
  return shape;
}

Repeated repeated(Launch& launch, const Tensor& modulation, const Tensor& x) {
  const int64_t dims = changing_dims(x, modulation);
  if (dims == 0) return {launch.other_rows(modulation)};
  const Tensor runs = modulation.expand(runs_of(x, dims));
  const uint64_t reciprocal = UINT64_MAX / uint64_t(x.numel() / runs.numel());
  return {launch.other_rows(runs), uint32_t(reciprocal), uint32_t(reciprocal >> 32)};
}

// The dtype that holds all of those that are given, or else `otherwise`.
ScalarType common_dtype(c10::ArrayRef<Tensor> tensors, ScalarType otherwise) {
  std::optional<ScalarType> common;
  for (const Tensor& each : tensors) {
    if (each.defined())
      common = c10::promoteTypes(common.value_or(each.scalar_type()), each.scalar_type());
  }
  return common.value_or(otherwise);
}

const Variant& variant_for(std::string_view kernel, ScalarType x, const Terms& t, ScalarType y) {
  OneHalfType one;
  one(x);
  const ScalarType terms = common_dtype({t.weight, t.bias, t.scale, t.shift}, x);
  const ScalarType b = one(common_dtype({t.b, t.gate}, x == at::kFloat ? terms : x));
  return variant(kernel, {x, b, b == at::kFloat ? b : one(terms), one(y)});
}

Pair normalise(const char* op, const char* name, const Tensor& a, const Terms& t, double eps,
               std::optional<ScalarType> out_dtype) {
  Call call(op);
  check(call, name, a, t, eps);
  const ScalarType sum = common_dtype({a, t.b, t.gate}, at::kFloat);
  call.dtype("out_dtype", out_dtype.value_or(sum));
  const Tensor residual = t.b.defined() ? call.empty(a.sym_sizes(), sum) : Tensor();
  const Tensor y = call.empty(a.sym_sizes(), out_dtype.value_or(sum));
  if (!needs_work(y)) return {residual, y};
  Launch launch(variant_for("layer_norm", sum, t, y.scalar_type()), y.device(),
                Matrix::by_last_dimension(y.sizes()), Teams::on_whole_rows(LAYER_NORM_ELEMENTS));
  const int64_t row_bytes = launch.grid().width * a.element_size();
  launch.run(LayerNormParams{.rows = launch.grid(),
                             .a = launch.rows(a),
                             .b = launch.rows(t.b),
                             .gate = repeated(launch, t.gate, a),
                             .residual = launch.rows(residual),
                             .y = launch.rows(y),
                             .weight = launch.other_rows(t.weight),
                             .bias = launch.other_rows(t.bias),
                             .scale = repeated(launch, t.scale, a),
                             .shift = repeated(launch, t.shift, a),
                             .eps = float(eps),
                             .rows_ahead = uint32_t(BYTES_AHEAD / row_bytes + 1)});
  return {residual, y};
}

using Optional = const OptionalTensor&;

Terms terms_of(Optional b, Optional gate, Optional weight, Optional bias, Optional scale,
               Optional shift) {
  return {or_undefined(b),    or_undefined(gate),  or_undefined(weight),
          or_undefined(bias), or_undefined(scale), or_undefined(shift)};
}

Tensor layer_norm(const Tensor& x, Optional weight, Optional bias, double eps, Optional scale,
                  Optional shift, std::optional<ScalarType> out_dtype) {
  const Terms t = terms_of({}, {}, weight, bias, scale, shift);
  return std::get<1>(normalise("layer_norm", "x", x, t, eps, out_dtype));
}

Pair add_layer_norm(const Tensor& a, const Tensor& b, Optional weight, Optional bias, double eps,
                    Optional scale, Optional shift, Optional gate,
                    std::optional<ScalarType> out_dtype) {
  const Terms t = terms_of(b, gate, weight, bias, scale, shift);
  return normalise("add_layer_norm", "a", a, t, eps, out_dtype);
}

// `x` is what was normalised. The last result stacks those that are wanted of three float32 sums
// over all rows that share their modulation: of dy * n(x), of dy and of dx * b.
std::tuple<Tensor, Tensor, Tensor> layer_norm_backward(const Tensor& grad, Optional grad_residual,
                                                       const Tensor& x, Optional b, Optional gate,
                                                       Optional weight, Optional scale,
                                                       Optional shift, double eps,
                                                       std::array<bool, 5> wanted) {
  Call call("layer_norm_backward");
  const Terms t = terms_of(b, gate, weight, {}, scale, shift);
  const Tensor passed = or_undefined(grad_residual), modulations[] = {t.gate, t.scale, t.shift};
  check(call, "x", x, t, eps);
  call.data("grad", grad, x.sym_sizes());
  call.data("grad_residual", passed, x.sym_sizes());
  REQUIRE(call, (t.b.defined() && t.gate.defined()) || !(wanted[1] || wanted[4]),
          "the gradients of b and gate need both b and gate");
  const ScalarType dtype = common_dtype({x, t.b, t.gate}, at::kFloat);
  const Tensor dx = wanted[0] ? call.empty(x.sym_sizes(), x.scalar_type()) : Tensor();
  const Tensor db =
      wanted[1] ? call.empty(x.sym_sizes(), common_dtype({t.b, t.gate}, dtype)) : Tensor();
  Shape summed(row_shape(x));
  for (const Tensor& each : modulations)
    if (each.defined()) call.broadcast(summed, "a modulation", each);
  const int64_t count = wanted[2] + wanted[3] + wanted[4];
  summed.insert(summed.begin(), count);
  if (!needs_work(x)) return {dx, db, zeroed(call.empty(summed, at::kFloat))};

  const Variant& kernel = variant_for("layer_norm_backward", dtype, t, grad.scalar_type());
  const Matrix matrix = Matrix::by_last_dimension(x.sizes());
  const Teams teams = Teams::on_whole_rows(LAYER_NORM_BACKWARD_ELEMENTS);
  Teams resident = teams;
  resident.resident = count > 0;
  const int64_t dims = changing_dims(x, modulations);
  c10::DimVector shares = runs_of(x, dims);
  const int64_t runs = Matrix::by_last_dimension(shares).rows, rows_in_a_run = matrix.rows / runs;
  const int64_t teams_on_a_run =
      std::max<int64_t>(Launch(kernel, x.device(), matrix, resident).grid().count / runs, 1);
  if (teams_on_a_run > 1) shares[dims] = teams_on_a_run;
  Launch launch(kernel, x.device(), Matrix::by_last_dimension(shares), teams);
  shares.insert(shares.begin(), count);
  const Tensor stacked = call.empty(c10::fromIntArrayRefSlow(shares), at::kFloat);
  Tensor sums[3];
  for (int i = 0, next = 0; i < 3; ++i)
    if (wanted[2 + i]) sums[i] = stacked[next++];
  launch.costs(ceil_div(rows_in_a_run, teams_on_a_run));
  launch.run(LayerNormBackwardParams{.rows = launch.grid(),
                                     .dy = launch.other_rows(grad),
                                     .d_residual = launch.other_rows(passed),
                                     .x = launch.other_rows(x),
                                     .b = launch.other_rows(t.b),
                                     .gate = repeated(launch, t.gate, x),
                                     .weight = launch.other_rows(t.weight),
                                     .scale = repeated(launch, t.scale, x),
                                     .dx = launch.other_rows(dx),
                                     .db = launch.other_rows(db),
                                     .dy_n_sums = launch.rows(sums[0]),
                                     .dy_sums = launch.rows(sums[1]),
                                     .dx_b_sums = launch.rows(sums[2]),
                                     .rows_in_a_run = uint64_t(rows_in_a_run),
                                     .teams_on_a_run = uint32_t(teams_on_a_run),
                                     .eps = float(eps)});
  c10::DimVector result(c10::asIntArrayRefUnchecked(summed)), padded = result;
  padded.insert(padded.begin() + 1, shares.size() - result.size(), 1);
  return {dx, db, summed_to(stacked, padded).view(result)};
}

// Only the gate's gradient reads b.
void keep_b_if_gated(c10::ArrayRef<c10::IValue> arguments, std::vector<std::string>& saves) {
  if (!arguments[7].isNone()) saves.push_back("b");
}

// The dtype that one cast may give all the stacked sums. Those that are yet to be combined, or to
// be summed further for a term of a smaller shape, stay in float32.
ScalarType dtype_of_sums(const Backward& b, const Tensor& stacked, bool gated) {
  if (b["scale"].isTensor() && (b["weight"].isTensor() || b["bias"].isTensor())) return at::kFloat;
  std::optional<ScalarType> common;
  for (const std::string_view name : {"weight", "bias", "scale", "shift", "gate"}) {
    if ((name == "gate" && !gated) || !b.needs(name)) continue;
    if (b[name].toTensor().sym_numel() * stacked.sym_size(0) != stacked.sym_numel())
      return at::kFloat;
    common = c10::promoteTypes(common.value_or(b.dtype(name)), b.dtype(name));
  }
  return common.value_or(at::kFloat);
}

void gradient(Backward& b) {
  const bool add = b.op() == "add_layer_norm", gated = add && b["gate"].isTensor();
  const c10::IValue none, passed = add ? b.grad(0) : none;
  if (b.grad(add).isNone()) {
    b.set("a", passed);
    if (b.needs("b")) b.set("b", gated ? passed.toTensor().mul(b["gate"].toTensor()) : passed);
    if (b.needs("gate")) b.set("gate", passed.toTensor().to(at::kFloat).mul(b["b"].toTensor()));
    return;
  }
  const char* input = add ? "a" : "x";
  const bool for_b = add && b.needs("b");
  const bool biased_scale = b.needs("scale") && b["bias"].isTensor();
  const c10::List<bool> wanted(
      {b.needs(input) || (for_b && !gated), for_b && gated, b.needs("weight") || b.needs("scale"),
       b.needs("bias") || b.needs("shift") || biased_scale, gated && b.needs("gate")});
  const auto results =
      call_op("layer_norm_backward",
              {b.grad(add), passed, b[add ? "residual" : "x"], gated ? b["b"] : none,
               gated ? b["gate"] : none, b["weight"], b["scale"], b["shift"], b["eps"], wanted});
  b.set(input, results[0]);
  if (add) b.set("b", results[gated]);

  const Tensor stacked = results[2].toTensor().to(dtype_of_sums(b, results[2].toTensor(), gated));
  c10::IValue sums[3];
  for (int i = 0, next = 0; i < 3; ++i)
    if (wanted[2 + i]) sums[i] = stacked[next++];
  if (add) b.set("gate", sums[2]);

  const auto scaled = [&](const c10::IValue& sum) {
    const Tensor& plain = sum.toTensor();
    return b["scale"].isNone() ? plain : plain.addcmul(plain, b["scale"].toTensor());
  };
  const c10::IValue &dy_n = sums[0], &dy = sums[1];
  if (b.needs("weight")) b.set("weight", scaled(dy_n));
  if (b.needs("bias")) b.set("bias", scaled(dy));
  b.set("shift", dy);
  if (!b.needs("scale")) return;
  Tensor d_scale = dy_n.toTensor();
  if (b["weight"].isTensor()) d_scale = d_scale.mul(b["weight"].toTensor());
  b.set("scale", biased_scale ? d_scale.addcmul(dy.toTensor(), b["bias"].toTensor()) : d_scale);
}

} // namespace

DEFINE_OPS(ops) {
  const std::string terms =
      "Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *, Tensor? scale=None,"
      " Tensor? shift=None, ";
  ops.op("layer_norm(Tensor x, " + terms + "ScalarType? out_dtype=None) -> Tensor", layer_norm,
         {{"x", "weight", "bias", "scale", "shift"}, gradient});
  ops.op("add_layer_norm(Tensor a, Tensor b, " + terms +
             "Tensor? gate=None, ScalarType? out_dtype=None) -> (Tensor residual, Tensor normed)",
         add_layer_norm,
         {{"residual", "weight", "bias", "scale", "shift", "gate"}, gradient, keep_b_if_gated});
  ops.backward_op(
      "layer_norm_backward(Tensor grad, Tensor? grad_residual, Tensor x, Tensor? b, Tensor? gate,"
      " Tensor? weight, Tensor? scale, Tensor? shift, float eps, bool[5] wanted)"
      " -> (Tensor d_x, Tensor d_b, Tensor sums)",
      layer_norm_backward);
}

} // namespace metaltile
