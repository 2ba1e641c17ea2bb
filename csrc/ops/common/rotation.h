// The host side of metal/lib/rotation.h, for every op that has RoPE inside.
#pragma once
#include "ops/common/heads.h"
#include "ops/common/norm.h"
#include "params/rope.h"

namespace metaltile {

// For positions and lengths. Accepts an undefined tensor.
inline void check_int64(Call& call, std::string_view name, const Tensor& tensor) {
  REQUIRE(call, !tensor.defined() || tensor.scalar_type() == at::kLong, name,
          " must be int64, but is ", name_of(tensor.scalar_type()));
  call.on_device(name, tensor);
}

constexpr const char* ROPE_FORMS = "bool interleaved=False, bool half_tables=False";

// The checked inputs of a rotation, and of the norms before it if there are any.
struct Rotation {
  Rotation(Call& call, const Tensor& q, const Tensor& k, const Tensor& given_cos,
           const Tensor& given_sin, bool interleaved, bool half_tables)
      : q(q),
        k(k),
        cos(given_cos),
        sin(given_sin),
        interleaved(interleaved),
        half_tables(half_tables) {
    call.data("q", q);
    call.dims("q", q, 4, HEADS_LAYOUT);
    call.has_rows("q", q);
    call.dims("k", k, 4, HEADS_LAYOUT);
    const auto size = q.sym_sizes();
    call.data("k", k, {size[0], k.sym_size(1), size[2], size[3]}, q.scalar_type());
    if (cos.dim() != 2)
      call.dims("cos", cos, 3, "[batch or 1, tokens, angles] or [tokens, angles]");
    const c10::SymInt angles = cos.sym_size(-1);
    Shape shape = {size[2], angles};
    if (cos.dim() == 3)
      shape.insert(shape.begin(), cos.sym_size(0) == 1 ? c10::SymInt(1) : size[0]);
    call.data("cos", cos, shape);
    call.data("sin", sin, cos.sym_sizes(), cos.scalar_type());
    REQUIRE(call, half_tables ? 2 * angles <= size[3] : angles % 2 == 0 && angles <= size[3],
            "the last dimension of cos must be ",
            half_tables ? "at most half of" : "even and at most", " q's, ", size[3], ", but is ",
            angles);
    if (cos.dim() == 2) cos = cos.unsqueeze(0), sin = sin.unsqueeze(0);
  }

  void add_norms(Call& call, const Tensor& for_q, const Tensor& for_k, double eps,
                 double weight_offset, std::string_view rounding) {
    REQUIRE(call, for_q.defined() == for_k.defined(),
            "q_weight and k_weight must be both tensors or both None");
    norm_options(call, q, "q_weight", for_q, eps, weight_offset, rounding);
    norm = norm_options(call, k, "k_weight", for_k, eps, weight_offset, rounding);
    q_weight = for_q;
    k_weight = for_k;
    normalise = true;
  }

  ScalarType promoted() const { return c10::promoteTypes(q.scalar_type(), cos.scalar_type()); }

  const char* pairing() const { return interleaved ? "true" : "false"; }

  // Few models both interleave and norm, so those variants take only float32 weights.
  ScalarType weight_dtype() const {
    if (interleaved) return at::kFloat;
    const ScalarType x = q.scalar_type();
    return !norm.has_weight || (q_weight.scalar_type() == x && k_weight.scalar_type() == x)
        ? x
        : at::kFloat;
  }

  // A launch over `heads` heads for each token, with the eight buffers that each kernel starts
  // with.
  std::pair<Launch, RopeParams> plan(const Call& call, const Variant& kernel, int64_t heads,
                                     const Tensor& q_out, const Tensor& k_out) const {
    const int64_t rows = q.size(0) * q.size(2) * heads;
    REQUIRE(call, rows <= UINT32_MAX, "there must be under 2^32 heads in all, but there are ",
            rows);
    Launch launch(kernel, q.device(), Matrix({rows, q.size(3)}, 1), Teams::on_whole_rows(16));
    RopeParams p{launch.grid()};
    p.q.input = launch.strided<HeadStrides>(q);
    p.k.input = launch.strided<HeadStrides>(k);
    p.q.output = launch.strided<HeadStrides>(q_out);
    p.k.output = launch.strided<HeadStrides>(k_out);
    p.cos = launch.strided<AngleStrides>(cos);
    p.sin = launch.strided<AngleStrides>(sin);
    p.norm = norm;
    p.tokens = q.size(2);
    p.q_heads = q.size(1);
    p.heads = heads;
    p.pairs = cos.size(2) / (half_tables ? 1 : 2);
    p.normalise = normalise;
    p.half_tables = half_tables;
    launch.other_rows(q_weight);
    launch.other_rows(k_weight);
    launch.starts_at(p.pairs);
    return {std::move(launch), p};
  }

  const Tensor &q, &k;
  Tensor cos, sin, q_weight, k_weight;
  bool interleaved, half_tables, normalise = false;
  NormOptions norm{};
};

} // namespace metaltile
