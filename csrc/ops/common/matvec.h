// The host side of metal/lib/matvec.h.
#pragma once
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include <bit>

#include "ops/common/autograd.h"
#include "ops/common/launch.h"
#include "ops/common/norm.h"
#include "ops/common/weight.h"
#include "params/linear.h"

namespace metaltile {

// The end of the schema of each op that can take a norm in.
constexpr const char* NORM_ARGUMENTS =
    "Tensor? norm_weight=None, float eps=1e-06, *, float weight_offset=0.";

// The input of a product, with the norm that it goes through if there is a weight for one.
struct NormedInput {
  NormedInput(Call& call, const Tensor& x, const OptionalTensor& norm_weight, double eps,
              double weight_offset)
      : x(x), weight(or_undefined(norm_weight)), eps(eps), weight_offset(weight_offset) {
    call.data("x", x);
    call.at_least_dims("x", x, 1, "[..., width]");
    call.has_rows("x", x);
    options = norm_options(call, x, "norm_weight", weight, eps, weight_offset, "once");
  }

  void check_matrix(Call& call, std::string_view name, const Weight& matrix) const {
    matrix.check_dims(call, name, 2, "[outputs, width]");
    matrix.check(call, name, {matrix.sym_size(0), x.sym_size(-1)}, x.scalar_type());
  }

  int64_t tokens() const { return c10::multiply_integers(x.sizes().slice(0, x.dim() - 1)); }
  ScalarType weight_dtype() const {
    return !weight.defined() || weight.scalar_type() == x.scalar_type() ? x.scalar_type()
                                                                        : at::kFloat;
  }

  // Adds x and the norm's weight, which are the first two buffers of each kernel.
  Vectors bind(Launch& launch) const {
    const Operand rows = launch.other_rows(x);
    launch.other_rows(weight);
    return {rows.stride, uint32_t(tokens()), weight.defined(), options};
  }

  // The norm as a separate op, for when torch computes the product.
  Tensor normed(std::optional<ScalarType> dtype = {}) const {
    return weight.defined()
        ? call_op("rms_norm", {x, weight, eps, weight_offset, "once", dtype})[0].toTensor()
        : x;
  }

  const Tensor& x;
  const Tensor weight;
  const double eps, weight_offset;
  NormOptions options;
};

inline Traits traits_of(const Tensor& x) {
  return backend_of(x.device()).traits(x.device());
}

// The rows of a weight that a team multiplies x by.
inline int64_t team_rows(const Tensor& x, const Weight& weight) {
  return weight.is_packed() ? traits_of(x).packed_rows : TEAM_ROWS;
}

// The teams for `blocks` blocks of `team_rows` rows of a weight, for each of `tokens` tokens.
inline Teams matvec_teams(const Tensor& x, const Weight& weight, int64_t blocks,
                          int64_t tokens = 1) {
  const Traits traits = traits_of(x);
  Teams teams = Teams::on_whole_rows(weight.is_packed() ? traits.run_codes : MATVEC_ELEMENTS);
  teams.exactly = true;
  if (weight.is_packed()) {
    // A small team takes more turns for the same cost of starting and of summing.
    teams.most_threads =
        std::clamp<uint64_t>(std::bit_floor<uint64_t>(traits.packed_threads / blocks),
                             traits.simd_width, PACKED_TEAM_THREADS);
  } else if (traits.simd_group_matvec) {
    // One SIMD group needs no barrier. Several share a row only if the blocks cannot fill the GPU.
    if (blocks >= traits.resident_groups) teams.most_threads = traits.simd_width;
  } else if (x.size(-1) > MAX_THREADS * MATVEC_ELEMENTS && blocks * tokens >= 512) {
    // Small teams all fit on the GPU at once. Large ones would run in waves, the last half empty.
    teams.most_threads = 64;
  }
  return teams;
}

inline Launch matvec_launch(const Call& call, const Variant& kernel, const Tensor& x,
                            const Weight& weight, int64_t blocks, Teams teams) {
  const int64_t rows = team_rows(x, weight);
  REQUIRE(call, blocks * rows <= INT32_MAX, "the result must have under 2^30 elements");
  Launch launch(kernel, x.device(), Matrix({blocks, x.size(-1)}, 1), teams);
  launch.costs(rows);
  return launch;
}

inline Types types_of(const Weight& weight, const Tensor& x, const Tensor& norm_weight,
                      const Tensor& residual, ScalarType y) {
  const auto kind = [&](const Tensor& t) {
    return scalar_kind((t.defined() ? t : x).scalar_type());
  };
  return {weight.packing(), kind(x), kind(norm_weight), kind(residual), scalar_kind(y)};
}

// An activation in a schema, and in the function behind it.
constexpr const char* GATING_SCHEMA = ", str activation='silu', float alpha=1.702, float limit=7.";
#define GATING_PARAMETERS std::string_view activation, double alpha, double limit

inline Gating gating_of(const Call& call, GATING_PARAMETERS) {
  call.positive("alpha", alpha);
  call.positive("limit", limit);
  return {call.option("activation", activation, {"silu", "gelu", "gelu_tanh", "clamped_silu"}),
          {float(alpha), float(limit)}};
}

inline const char* gelu_form(uint32_t activation) {
  return activation == ACTIVATION_GELU ? "none" : "tanh";
}

// activation(gate) * up from torch's ops, which can be differentiated any number of times.
inline Tensor composed_gate(const Gating& gating, const Tensor& gate, const Tensor& up) {
  const auto [activation, clamp] = gating;
  if (activation == ACTIVATION_CLAMPED_SILU) {
    const Tensor g = gate.clamp({}, clamp.limit);
    return up.clamp(-clamp.limit, clamp.limit).add(1).mul(g.mul(g.mul(clamp.alpha).sigmoid()));
  }
  return (activation == ACTIVATION_SILU ? at::silu(gate) : at::gelu(gate, gelu_form(activation)))
      .mul(up);
}

inline ScalarType promoted_with(const Tensor& x, const Tensor& residual) {
  return residual.defined() ? c10::promoteTypes(x.scalar_type(), residual.scalar_type())
                            : x.scalar_type();
}

} // namespace metaltile
