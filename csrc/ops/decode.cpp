// Decoding over a cache whose length is on the device. These calls are recorded and replayed, so a
// plan depends on shapes, strides and options, and never on a tensor's values.
#include "params/decode.h"

#include "ops/common/overlap.h"
#include "ops/common/registry.h"
#include "ops/common/rotation.h"

namespace metaltile {
namespace {

// Up to this many keys, a second launch would cost more than splitting saves.
constexpr int64_t UNSPLIT_KEYS = 2 * SPLIT_STEP;

void check_cache(Call& call, const Tensor& q, const Tensor& keys, const Tensor& values,
                 const c10::SymInt& heads, const Tensor& lengths) {
  call.data("keys", keys, {q.sym_size(0), heads, keys.sym_size(2), q.sym_size(3)}, q.scalar_type());
  call.data("values", values, keys.sym_sizes(), q.scalar_type());
  REQUIRE(call, keys.sym_size(2).maybe_as_int().value_or(0) < 1 << 30,
          "keys must have under 2^30 slots, but has ", keys.sym_size(2));
  check_int64(call, "lengths", lengths);
  call.shape("lengths", lengths, {q.sym_size(0)});
}

Operand bind_counts(Launch& launch, const Tensor& counts) {
  launch.elements(counts);
  return {counts.defined() ? counts.stride(0) : ABSENT};
}

Tensor rope_into_cache(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& cos,
                       const Tensor& sin, const Tensor& keys, const Tensor& values,
                       const Tensor& lengths, const OptionalTensor& q_weight,
                       const OptionalTensor& k_weight, double eps, double weight_offset,
                       std::string_view rounding, bool interleaved, bool half_tables,
                       bool norm_values) {
  Call call("rope_into_cache");
  Rotation in(call, q, k, cos, sin, interleaved, half_tables);
  const ScalarType dtype = q.scalar_type();
  call.data("v", v, k.sym_sizes(), dtype);
  call.dims("keys", keys, 4, HEADS_LAYOUT);
  check_cache(call, q, keys, values, k.sym_size(1), lengths);
  REQUIRE(call, q.sym_size(2) <= keys.sym_size(2), "keys must have a slot for each of the ",
          q.sym_size(2), " new tokens, but has ", keys.sym_size(2));
  in.add_norms(call, or_undefined(q_weight), or_undefined(k_weight), eps, weight_offset, rounding);
  in.normalise = in.norm.has_weight;
  check_writable(call, "keys", keys,
                 {values, q, k, v, cos, sin, lengths, in.q_weight, in.k_weight});
  check_writable(call, "values", values, {q, k, v, cos, sin, lengths, in.q_weight, in.k_weight});
  for (const Tensor& cache : {keys, values}) cache.unsafeGetTensorImpl()->bump_version();
  const Tensor q_out = heads_like(q, dtype);
  if (!needs_work(q_out) && !needs_work(k)) return q_out;

  const auto with_rows = [&](const Tensor& cache) {
    return cache.stride(3) == 1 ? cache : copied(cache, cache.sizes(), dtype);
  };
  const Tensor key_rows = with_rows(keys), value_rows = with_rows(values);
  auto [launch, rope] = in.plan(
      call, variant("rope_into_cache", {in.pairing(), dtype, in.weight_dtype(), in.promoted()}),
      q.size(1) + 2 * k.size(1), q_out, key_rows);
  rope.normalise_values = norm_values;
  launch.run(
      CacheWriteParams{rope,
                       {launch.strided<HeadStrides>(v), launch.strided<HeadStrides>(value_rows)},
                       bind_counts(launch, lengths),
                       uint32_t(keys.size(2)),
                       uint32_t(k.size(1))});
  if (!key_rows.is_same(keys)) copy_into(keys, key_rows);
  if (!value_rows.is_same(values)) copy_into(values, value_rows);
  return q_out;
}

// The number of splits for each of `blocks` blocks of heads that see up to `keys` keys. All groups
// must fit on a GPU at once, or a second wave would run nearly alone. This kernel has many
// registers, so it counts on three quarters of the usual number.
int64_t splits_for(int64_t blocks, int64_t keys, const Traits& traits) {
  if (keys <= UNSPLIT_KEYS) return 1;
  return std::clamp<int64_t>(traits.resident_groups * 3 / 4 / blocks, 1,
                             ceil_div(keys, SPLIT_STEP));
}

Tensor decode_attention(const Tensor& q, const Tensor& keys, const Tensor& values,
                        const Tensor& lengths, const OptionalTensor& given_starts,
                        std::optional<double> scale, std::optional<int64_t> window,
                        std::optional<double> softcap, const OptionalTensor& given_sinks) {
  Call call("decode_attention");
  const Tensor starts = or_undefined(given_starts), sinks = or_undefined(given_sinks);
  call.data("q", q);
  call.dims("q", q, 4, HEADS_LAYOUT);
  REQUIRE(call, q.sym_size(3) <= WIDEST_DECODE_HEAD, "the head size must be at most ",
          WIDEST_DECODE_HEAD, ", but is ", q.sym_size(3));
  check_shared_heads(call, "keys", keys, q);
  check_cache(call, q, keys, values, keys.sym_size(1), lengths);
  check_int64(call, "starts", starts);
  call.shape("starts", starts, {q.sym_size(0)});
  call.data("sinks", sinks, {q.sym_size(1)});
  REQUIRE(call, !window || *window > 0, "window must be 1 or more, but is ", *window);
  call.positive("softcap", softcap);
  const Tensor y = at::empty_permuted_symint(q.sym_sizes(), {0, 2, 1, 3}, q.options());
  if (!needs_work(y)) return y;

  const c10::Device device = q.device();
  const Traits traits = backend_of(device).traits(device);
  const uint32_t threads = traits.simd_width == 1 ? 1 : DECODE_THREADS;
  const int64_t batch = q.size(0), heads = q.size(1), queries = q.size(2), width = q.size(3);
  const int64_t capacity = keys.size(2), reach = std::min(window.value_or(capacity), capacity);
  const int64_t sharing = heads / keys.size(1), rows = batch * queries * heads;
  const int64_t blocks =
      queries * keys.size(1) * ceil_div(sharing, BLOCK_HEADS(width)); // of one row
  const int64_t splits = splits_for(batch * blocks, reach, traits);
  Tensor sums, statistics;
  if (splits > 1) {
    sums = call.empty({rows * splits, width}, at::kFloat);
    statistics = call.empty({rows * splits, 2}, at::kFloat);
  }

  const char* widest = width <= 64 ? "64" : width <= 128 ? "128" : width <= 256 ? "256" : "512";
  Launch attend(variant("decode_attention", {q.scalar_type(), widest}), device);
  DecodeParams p{attend.strided<HeadStrides>(q), attend.strided<HeadStrides>(keys),
                 attend.strided<HeadStrides>(values), bind_counts(attend, lengths),
                 bind_counts(attend, starts)};
  attend.elements(sinks).elements(splits == 1 ? y : Tensor()).elements(sums).elements(statistics);
  SplitResults& results = p.results;
  results = {scalars_or(sinks, -INFINITY), uint32_t(heads), uint32_t(width), uint32_t(splits)};
  p.row_groups = blocks * splits;
  p.queries = queries;
  p.sharing = sharing;
  p.capacity = capacity;
  p.window = reach;
  const double factor = scale.value_or(1 / std::sqrt(double(width)));
  p.capped = softcap.has_value();
  p.cap_scale = factor / softcap.value_or(1);
  p.scale = softcap.value_or(factor);
  attend.run_in_slices(p, results.first_group, batch * blocks * splits, threads,
                       (reach / splits + 1) * width * BLOCK_HEADS(width));
  if (splits == 1) return y;

  Launch combine(variant("decode_combine", {q.scalar_type()}), device);
  combine.other_rows(sums);
  combine.elements(statistics).elements(sinks).elements(y);
  combine.run_in_slices(results, results.first_group, rows * ceil_div(width, COMBINED_CHANNELS),
                        threads, splits * COMBINED_CHANNELS);
  return y;
}

} // namespace

TORCH_LIBRARY_FRAGMENT(metaltile_host, library) {
  library.def("widest_decode_head", []() -> int64_t { return WIDEST_DECODE_HEAD; });
}

DEFINE_OPS(ops) {
  ops.op(
      c10::str(
          "rope_into_cache(Tensor q, Tensor k, Tensor v, Tensor cos, Tensor sin, Tensor(a!) keys,"
          " Tensor(b!) values, Tensor lengths, Tensor? q_weight=None, Tensor? k_weight=None,"
          " float eps=1e-06, *, float weight_offset=0., str rounding='once', ",
          ROPE_FORMS, ", bool norm_values=False) -> Tensor"),
      rope_into_cache);
  ops.op(
      "decode_attention(Tensor q, Tensor keys, Tensor values, Tensor lengths, Tensor? starts=None,"
      " *, float? scale=None, int? window=None, float? softcap=None, Tensor? sinks=None) -> Tensor",
      decode_attention);
}

} // namespace metaltile
