// Choosing the next token: the filters, the draw, and the end of a step of generation.
#include "params/sample.h"

#include <cmath>

#include "ops/common/launch.h"
#include "ops/common/memory.h"
#include "ops/common/overlap.h"
#include "ops/common/registry.h"

namespace metaltile {
namespace {

const std::string OPTIONS =
    "Tensor? seen=None, Tensor? banned=None, *, float penalty=1.0, float temperature=1.0,"
    " int top_k=0, float top_p=1.0, float min_p=0.0) -> Tensor";

// For a tensor of bools or integers, which may be absent.
void check_typed(Call& call, const char* name, const Tensor& tensor, ScalarType dtype, int64_t dims,
                 const char* meaning) {
  if (!tensor.defined()) return;
  REQUIRE(call, tensor.scalar_type() == dtype, name, " must be ", name_of(dtype), ", but is ",
          name_of(tensor.scalar_type()));
  call.on_device(name, tensor);
  call.dims(name, tensor, dims, meaning);
}

// An empty tensor has no buffer on MPS, so it is given as an absent one.
Tensor packed(const Tensor& tensor) {
  return tensor.defined() && tensor.numel() > 0 ? contiguous(tensor) : Tensor();
}

Operand bind_rows(Launch& launch, const Tensor& tensor) {
  launch.elements(tensor);
  return {tensor.defined() ? tensor.stride(0) : ABSENT};
}

Teams teams_of(uint32_t threads) {
  Teams teams = Teams::on_whole_rows(1);
  teams.least_threads = teams.most_threads = threads;
  return teams;
}

// A value for each piece of each row, and the token that has it.
struct Winners {
  Tensor values, ids;
};

// One call's logits and options, and the launches that work on them.
struct Sampler {
  Call call;
  Tensor logits, seen, banned;
  double penalty, temperature;
  int64_t top_k;
  double top_p, min_p;

  void check() {
    call.data("logits", logits);
    call.dims("logits", logits, 2, "[batch, vocabulary]");
    const c10::SymInt size = logits.sym_size(1);
    REQUIRE(call, size >= 1 && size <= 1 << 24, "logits must have from 1 to 2^24 columns, but has ",
            size);
    check_typed(call, "seen", seen, at::kBool, 2, "[batch, vocabulary]");
    call.shape("seen", seen, logits.sym_sizes());
    check_typed(call, "banned", banned, at::kLong, 1, "a list of ids");
    for (const auto& [name, value] : {std::pair("penalty", penalty), {"temperature", temperature}})
      REQUIRE(call, float(value) > 0 && std::isfinite(float(value)), name,
              " must be positive and finite in float32, but is ", value);
    REQUIRE(call, top_k >= 0, "top_k must be 0 or more, but is ", top_k);
    for (const auto& [name, value] : {std::pair("top_p", top_p), {"min_p", min_p}})
      REQUIRE(call, value >= 0 && value <= 1, name, " must be from 0 to 1, but is ", value);
  }

  int64_t rows() const { return logits.size(0); }
  Vocabulary vocabulary() const {
    return {uint32_t(logits.size(1)), uint32_t(ceil_div(logits.size(1), PIECE_TOKENS))};
  }
  bool by_k() const { return top_k > 0 && top_k < logits.size(1); }
  bool by_p() const { return float(top_p) < 1; }
  float log_min_p() const { return std::log(min_p); }

  Tensor new_scores() const { return call.empty(logits.sym_sizes(), at::kFloat); }
  Tensor for_each_piece() const { return call.empty({rows(), vocabulary().pieces}, at::kFloat); }

  Launch on_pieces(const char* kernel, ScalarType dtype = at::kFloat) const {
    const int64_t pieces = rows() * vocabulary().pieces;
    REQUIRE(call, pieces <= INT32_MAX, "logits is too large, with shape ", logits.sizes());
    return Launch(variant(kernel, {dtype}), logits.device(), Matrix({pieces, PIECE_TOKENS}, 1),
                  teams_of(32));
  }

  // Fills `scores` and `masses`, where they are given.
  Winners score(const Tensor& scores = {}, const Tensor& masses = {}) const {
    const Winners tops{for_each_piece(), for_each_piece()};
    const Tensor flags = !seen.defined() || penalty == 1 ? Tensor()
        : seen.stride(1) == 1                            ? seen
                                                         : contiguous(seen);
    Launch launch = on_pieces("score_pieces", logits.scalar_type());
    ScoreParams p{.pieces = launch.grid(),
                  .vocabulary = vocabulary(),
                  .logits = launch.strided<Operand>(logits),
                  .seen = bind_rows(launch, flags),
                  .scores = launch.other_rows(scores),
                  .penalty = float(penalty),
                  .temperature = float(temperature),
                  .banned = uint32_t(banned.defined() ? banned.numel() : 0),
                  .with_masses = masses.defined()};
    launch.elements(packed(banned)).elements(tops.values).elements(tops.ids).elements(masses);
    launch.run(p);
    return tops;
  }

  struct Filtered {
    Tensor tops, cuts;
  };

  // Fills `scores`, and finds each row's `Cut`.
  Filtered score_and_cut(const Tensor& scores) const {
    const Tensor masses = by_p() && !by_k() ? for_each_piece() : Tensor();
    const Tensor tops = score(scores, masses).values;
    // Every thread has room for all the scores that it reads, in whole turns of the SIMD groups.
    const int64_t turn = MAX_THREADS / 32 * PIECE_TOKENS;
    const int64_t capacity = ceil_div(logits.size(1), turn) * turn;
    const Tensor workspace =
        by_k() || by_p() ? call.empty({rows(), 2, capacity}, at::kFloat) : Tensor();
    const Tensor cuts = call.empty({rows(), int64_t(sizeof(Cut) / sizeof(float))}, at::kFloat);
    Launch launch(variant("find_cut", {at::kFloat}), logits.device(), Matrix(logits.sizes(), 1),
                  teams_of(MAX_THREADS));
    launch.rows(scores);
    launch.elements(tops).elements(masses).elements(workspace).elements(cuts);
    launch.run(CutParams{launch.grid(), vocabulary(), uint32_t(capacity),
                         uint32_t(by_k() ? top_k : 0), float(top_p)});
    return {tops, cuts};
  }

  Winners race(const Tensor& noise) const {
    static const uint32_t no_softmax = complaint(
        "sample: to draw a token, a row's scores must have no NaN or +inf, and must not all be"
        " -inf; this fails in row ");
    const Tensor scores = new_scores();
    const Filtered filtered = score_and_cut(scores);
    const Winners winners{for_each_piece(), for_each_piece()};
    Launch launch = on_pieces("race_pieces");
    const KeptParams p{
        launch.grid(), vocabulary(), launch.other_rows(scores), launch.other_rows(noise),
        log_min_p(),   no_softmax};
    launch.elements(filtered.tops).elements(filtered.cuts);
    launch.elements(winners.values).elements(winners.ids).report().run(p);
    return winners;
  }
};

Tensor filter_logits(const Tensor& logits, const OptionalTensor& seen, const OptionalTensor& banned,
                     double penalty, double temperature, int64_t top_k, double top_p,
                     double min_p) {
  Sampler sampler{Call("filter_logits"),
                  logits,
                  or_undefined(seen),
                  or_undefined(banned),
                  penalty,
                  temperature,
                  top_k,
                  top_p,
                  min_p};
  sampler.check();
  const Tensor scores = sampler.new_scores();
  if (!needs_work(scores)) return scores;
  if (!sampler.by_k() && !sampler.by_p() && min_p == 0) {
    sampler.score(scores);
    return scores;
  }
  const Tensor cuts = sampler.score_and_cut(scores).cuts;
  Launch launch = sampler.on_pieces("apply_cut");
  const KeptParams p{.pieces = launch.grid(),
                     .vocabulary = sampler.vocabulary(),
                     .scores = launch.other_rows(scores),
                     .log_min_p = sampler.log_min_p()};
  launch.elements(cuts).run(p);
  return scores;
}

Tensor sample(const Tensor& logits, const OptionalTensor& given_noise, const OptionalTensor& seen,
              const OptionalTensor& banned, double penalty, double temperature, int64_t top_k,
              double top_p, double min_p) {
  Sampler sampler{
      Call("sample"), logits, or_undefined(seen), or_undefined(banned), penalty, temperature, top_k,
      top_p,          min_p};
  sampler.check();
  const Tensor noise = or_undefined(given_noise);
  sampler.call.data("noise", noise, logits.sym_sizes(), at::kFloat);
  const Tensor tokens = sampler.call.empty({logits.sym_size(0)}, at::kLong);
  if (!needs_work(tokens)) return tokens;
  // Of the filters, only top-p can remove the first of the largest scores.
  const Winners winners = noise.defined() || sampler.by_p() ? sampler.race(noise) : sampler.score();
  Launch launch(variant("choose_token", {at::kFloat}), logits.device(),
                Matrix(winners.values.sizes(), 1), teams_of(32));
  const ChooseParams p{launch.grid(), launch.rows(winners.values), launch.rows(winners.ids)};
  launch.elements(tokens).run(p);
  return tokens;
}

Tensor append_token(const Tensor& chosen, const Tensor& ids, const Tensor& counters,
                    const Tensor& unfinished, const OptionalTensor& given_seen,
                    const OptionalTensor& given_ends, int64_t pad) {
  Call call("append_token");
  const Tensor seen = or_undefined(given_seen), ends = or_undefined(given_ends);
  for (const auto& [name, tensor] :
       {std::pair("chosen", &chosen), {"ids", &ids}, {"unfinished", &unfinished}}) {
    check_typed(call, name, *tensor, at::kLong, 1, "[batch]");
    call.shape(name, *tensor, chosen.sym_sizes());
  }
  const c10::SymInt batch = chosen.sym_size(0);
  check_typed(call, "counters", counters, at::kLong, 2, "[counters, batch]");
  call.shape("counters", counters, {counters.sym_size(0), batch});
  check_typed(call, "seen", seen, at::kBool, 2, "[batch, vocabulary]");
  if (seen.defined()) call.shape("seen", seen, {batch, seen.sym_size(1)});
  check_typed(call, "ends", ends, at::kLong, 1, "a list of ids");
  const Tensor result = call.empty({2, batch}, at::kLong);
  if (!needs_work(result)) return result;

  const int64_t vocabulary = seen.defined() ? seen.size(1) : 0;
  REQUIRE(call, counters.is_contiguous() && (vocabulary <= 1 || seen.stride(1) == 1),
          "counters and each row of seen must be contiguous");
  for (const Tensor* written : {&ids, &counters, &unfinished, &seen}) {
    if (!written->defined()) continue;
    REQUIRE(call, !overlaps_itself(*written), "a tensor that is written must not be expanded");
    written->unsafeGetTensorImpl()->bump_version();
  }
  Launch launch(variant("append_token", {at::kLong}), chosen.device(),
                Matrix({chosen.size(0), 1}, 1), teams_of(1));
  const AppendParams p{.rows = launch.grid(),
                       .chosen = bind_rows(launch, chosen),
                       .ids = bind_rows(launch, ids),
                       .unfinished = bind_rows(launch, unfinished),
                       .seen = bind_rows(launch, vocabulary > 0 ? seen : Tensor()),
                       .vocabulary = vocabulary,
                       .ends = ends.defined() ? ends.numel() : ABSENT,
                       .counters = counters.size(0),
                       .pad = pad};
  launch.elements(packed(counters)).elements(packed(ends)).elements(result).run(p);
  return result;
}

} // namespace

DEFINE_OPS(ops) {
  ops.op("filter_logits(Tensor logits, " + OPTIONS, filter_logits);
  ops.op("sample(Tensor logits, Tensor? noise=None, " + OPTIONS, sample);
  ops.op(
      "append_token(Tensor chosen, Tensor(a!) ids, Tensor(b!) counters, Tensor(c!) unfinished,"
      " Tensor(d!)? seen, Tensor? ends, int pad) -> Tensor",
      append_token);
}

} // namespace metaltile
