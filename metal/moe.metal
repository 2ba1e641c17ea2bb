// Mixtures of experts. A choice is a token together with one of the k experts that it was routed
// to. An id outside the experts counts as an expert whose result is zero.
#include "columns.h"
#include "experts.h"

// y[t] = the sum over k of weights[t, k] * values[t, k]
template <typename V, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_combine(
    device Y* y [[buffer(0)]],
    device const V* values [[buffer(1)]],
    device const AnyFloat* weights [[buffer(2)]],
    constant CombineParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<V, Y>, MAP_ELEMENTS, 8> P;
  const Team team = team_of(p.rows, group, tid);
  values += offset_of(p.values, team.row, 0) + int64_t(team.column);
  y += start(team, p.y);
  EACH_SLOT(s, team, P) {
    P sum = filled<P>(0.0f);
    for (uint k = 0; k < p.choices.count; ++k) {
      // An access at a time, which lets NVIDIA's compiler load two choices' values at once.
      PackOf<V, Y> v[P::accesses];
      EACH_ACCESS(i, s, P) v[i] = load(values + k * p.values.choice, part(s, i));
      const float weight = weight_of(weights, p.choices, team.row, k);
      EACH_ACCESS(i, s, P) set_part(sum, i, mad(v[i], weight, part(sum, i)));
    }
    store(y, s, sum);
  }
}

// An expert's place in the order of choice: by falling logit, and then by rising id.
template <typename Number>
struct Ranked {
  Number logit;
  Number id;
};

// A thread takes its row a `real` at a time. This is the first expert of its i-th.
INLINE uint expert_at(uint i, Team team) {
  return (i * team.size + team.rank) * REAL_WIDTH;
}

// NaN past the row's end, since a NaN is never chosen.
template <typename T>
INLINE real logits_at(uint i, device const T* logits, Team team) {
  const uint e = expert_at(i, team);
  if (!MASKS_ABSENT_LOADS && e >= team.width) return splat(NAN);
  return keep_before(read_real(logits, e, team.width), e, team.width, NAN);
}

// A thread's first logits, which stay in registers: on a GPU, all those of up to 512 experts.
typedef Pack<16> HeldLogits;

// Runs `statement` on each `real` of this thread's logits, as `x`, whose first expert is `e`.
// To save branches, it looks for the row's end only at powers of two, and so may run past it.
#define EACH_LOGIT(x, e, held, logits, team, statement)                    \
  EACH(i, HeldLogits::reals) {                                             \
    const uint e = expert_at(i, team);                                     \
    if ((i & (i - 1)) == 0 && e - team.rank >= team.width) break;          \
    const real x = held.v[i];                                              \
    statement;                                                             \
  }                                                                        \
  for (uint i = HeldLogits::reals; expert_at(i, team) < team.width; ++i) { \
    const uint e = expert_at(i, team);                                     \
    const real x = logits_at(i, logits, team);                             \
    statement;                                                             \
  }

// Keeps in `best` the first in order of the experts after `last`. Ids must come in rising order.
INLINE void consider(thread Ranked<real>& best, real logit, real id, Ranked<float> last) {
  const auto later = (logit < last.logit) | ((logit == last.logit) & (id > last.id));
  const auto better = later & ((logit > best.logit) | (best.id == INFINITY));
  best.logit = better ? logit : best.logit;
  best.id = better ? id : best.id;
}

// The first in order of all the team's. Its id is infinite if they have none.
INLINE Ranked<float> best_of(Ranked<real> own, Team team) {
  Ranked<float> best;
  best.logit = max_of(own.logit);
  best.id = -max_of(own.logit == best.logit ? -own.id : splat(-INFINITY));
  UNROLL for (uint distance = 1; distance < SIMD_WIDTH; distance *= 2) {
    if (distance >= team.size) break;
    const Ranked<float> other = {simd_shuffle_xor(best.logit, ushort(distance)),
                                 simd_shuffle_xor(best.id, ushort(distance))};
    if (other.logit > best.logit || (other.logit == best.logit && other.id < best.id)) best = other;
  }
  return best;
}

// The expert that comes after `last`. Its id is infinite if only NaNs are left.
template <typename T>
INLINE Ranked<float> next_after(Ranked<float> last,
                                thread const HeldLogits& held,
                                device const T* logits,
                                Team team) {
  Ranked<real> own = {splat(-INFINITY), splat(INFINITY)};
  EACH_LOGIT(x, e, held, logits, team, consider(own, x, counting_from(float(e)), last))
  return best_of(own, team);
}

INLINE float exponential(float x) {
  return first_of(precise::exp(splat(x)));
}

// The threads take the choices in turn, and later read back only the ids that they wrote.
INLINE void store_choice(device int64_t* ids, uint k, Ranked<float> chosen, Team team) {
  if ((k & (team.size - 1)) == team.rank && team.width > 0) {
    ids[k] = chosen.id < INFINITY ? int(chosen.id) : 0;
  }
}

// A row's scores: the sigmoid or the softmax of its logits. All are NaN if any logit is.
template <typename T>
struct Scores {
  device const T* logits;
  device const AnyFloat* bias;
  float top;
  float factor;
};

template <typename T>
INLINE real score_of(real logit, Scores<T> row, constant RouteParams& p) {
  return (p.sigmoid ? maths::sigmoid(logit) : precise::exp(logit - row.top)) * row.factor;
}

// By score plus bias, the expert after `last` in the groups whose bits are set.
template <typename T>
INLINE Ranked<float> next_by_score(
    Ranked<float> last, uint groups, Scores<T> row, Team team, constant RouteParams& p) {
  const uint group_size = uint(p.rows.width) / p.groups;
  Ranked<real> own = {splat(-INFINITY), splat(INFINITY)};
  for (uint i = 0; expert_at(i, team) < team.width; ++i) {
    const uint first = expert_at(i, team);
    real added = splat(NAN);
    for (uint lane = 0; lane < REAL_WIDTH && first + lane < team.width; ++lane) {
      const uint e = first + lane;
      if (groups >> (e / group_size) & 1) set_element(added, lane, row_scalar(row.bias, p.bias, e));
    }
    const real key = score_of(logits_at(i, row.logits, team), row, p) + added;
    consider(own, key, counting_from(float(first)), last);
  }
  return best_of(own, team);
}

// The bits of the groups whose two best experts have the largest sum.
template <typename T>
INLINE uint best_groups(Scores<T> row, Team team, constant RouteParams& p) {
  if (p.top_groups == p.groups) return ~0u;
  float merits[MOST_GROUPS];
  for (uint g = 0; g < p.groups; ++g) {
    Ranked<float> chosen = {INFINITY, -1.0f};
    merits[g] = 0.0f;
    for (int i = 0; i < 2; ++i) {
      chosen = next_by_score(chosen, 1u << g, row, team, p);
      merits[g] += chosen.logit;
    }
  }
  uint best = 0;
  for (uint g = 0; g < p.groups; ++g) {
    uint better = 0;
    for (uint h = 0; h < p.groups; ++h)
      better += merits[h] > merits[g] || (merits[h] == merits[g] && h < g);
    best |= uint(better < p.top_groups) << g;
  }
  return best;
}

template <typename T>
INLINE void route_by_score(device const T* logits,
                           device const AnyFloat* bias,
                           device const AnyFloat* scales,
                           device T* weights,
                           device int64_t* ids,
                           Team team,
                           constant RouteParams& p) {
  real tops = splat(LOWEST), own = splat(0.0f);
  for (uint i = 0; expert_at(i, team) < team.width; ++i)
    tops = max(tops, logits_at(i, logits, team));
  Scores<T> row = {logits, bias, across_lanes<Larger>(max_of(tops), team.size), 1.0f};
  for (uint i = 0; expert_at(i, team) < team.width; ++i) {
    own += keep_before(score_of(logits_at(i, logits, team), row, p), expert_at(i, team), team.width,
                       0.0f);
  }
  const float all = across_lanes<Plus>(sum_of(own), team.size);
  row.factor = p.sigmoid ? 1.0f + all * 0.0f : 1.0f / all;

  const uint groups = best_groups(row, team, p);
  Ranked<float> chosen = {INFINITY, -1.0f};
  float sum = 0.0f;
  for (uint k = 0; k < p.choices; ++k) {
    chosen = next_by_score(chosen, groups, row, team, p);
    store_choice(ids, k, chosen, team);
    const float logit = load_one(logits + (chosen.id < INFINITY ? int(chosen.id) : 0));
    sum += first_of(score_of(splat(logit), row, p));
  }
  for (uint k = team.rank; k < p.choices && team.width > 0; k += team.size) {
    const float score = first_of(score_of(splat(load_one(logits + ids[k])), row, p));
    const float weight = p.renormalise ? score / (sum + 1e-20f) : score;
    store_one(weights + k, weight * (row_scalar(scales, p.scales, ids[k]) * p.scale));
  }
}

// Each row's k experts and their weights. The host keeps a team within one SIMD group.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_route(
    device const T* logits [[buffer(0)]],
    device T* weights [[buffer(1)]],
    device int64_t* ids [[buffer(2)]],
    device const AnyFloat* bias [[buffer(3)]],
    device const AnyFloat* scales [[buffer(4)]],
    constant RouteParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  const Team team = team_of(p.rows, group, tid);
  logits += start(team, p.logits);
  weights += team.row * p.choices;
  ids += team.row * p.choices;
  if (!p.by_logit) {
    route_by_score(logits, bias, scales, weights, ids, team, p);
    return;
  }
  HeldLogits held;
  EACH(i, HeldLogits::reals) held.v[i] = logits_at(i, logits, team);

  Ranked<float> chosen = {INFINITY, -1.0f};
  float top = 0.0f, chosen_sum = 0.0f;
  for (uint k = 0; k < p.choices; ++k) {
    chosen = next_after(chosen, held, logits, team);
    top = k == 0 ? chosen.logit : top;
    chosen_sum += exponential(chosen.logit - top);
    store_choice(ids, k, chosen, team);
  }
  real own = splat(0.0f);
  EACH_LOGIT(x, e, held, logits, team,
             own += keep_before(precise::exp(x - top), e, team.width, 0.0f))
  const float all = across_lanes<Plus>(sum_of(own), team.size);
  const float sum = p.renormalise ? chosen_sum + all * 0.0f : all; // NaN if any logit is
  for (uint k = team.rank; k < p.choices && team.width > 0; k += team.size) {
    const float scale = row_scalar(scales, p.scales, ids[k]) * p.scale;
    store_one(weights + k, exponential(load_one(logits + ids[k]) - top) / sum * scale);
  }
}

// The two products of a decode step. See experts.h.
template <typename T, typename W, typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_gate_up(
    device const T* x [[buffer(0)]],
    device const W* norm_weight [[buffer(1)]],
    device const T* gate_up [[buffer(2)]],
    device const I* ids [[buffer(3)]],
    device T* y [[buffer(4)]],
    device const AnyFloat* bias [[buffer(5)]],
    constant GateUpParams& p [[buffer(6)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[MATVEC_SCRATCH(1, TEAM_ROWS)];
  experts_gate_up(gate_up, x, norm_weight, ids, y, Floats{bias, p.types.x}, p,
                  team_of(p.blocks, group, tid), scratch);
}

template <typename T, typename I, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_down(
    device const T* hidden [[buffer(0)]],
    device const T* down [[buffer(1)]],
    device const I* ids [[buffer(2)]],
    device const AnyFloat* weights [[buffer(3)]],
    device const T* shared_hidden [[buffer(4)]],
    device const T* shared_down [[buffer(5)]],
    device const AnyFloat* shared_gate [[buffer(6)]],
    device const Y* residual [[buffer(7)]],
    device Y* y [[buffer(8)]],
    device const AnyFloat* bias [[buffer(9)]],
    constant DownParams& p [[buffer(10)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[MATVEC_SCRATCH(1, TEAM_ROWS)];
  const SharedExpert<device const T*, device const T*> shared = {shared_down, shared_hidden,
                                                                 shared_gate};
  experts_down(down, hidden, ids, weights, shared, residual, y, Floats{bias, p.types.x}, p,
               team_of(p.blocks, group, tid), scratch);
}

// The same two, for matrices that are stored [experts, inputs, outputs].
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_gate_up_by_columns(
    device const AnyFloat* x [[buffer(0)]],
    device const AnyFloat* norm_weight [[buffer(1)]],
    device const T* gate_up [[buffer(2)]],
    device const int* ids [[buffer(3)]],
    device T* y [[buffer(4)]],
    device const AnyFloat* bias [[buffer(5)]],
    constant GateUpParams& p [[buffer(6)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[MATVEC_SCRATCH(1, WeightColumns<T>::count)];
  experts_gate_up(ByColumns<T>{gate_up}, Floats{x, p.types.x},
                  Floats{norm_weight, p.types.norm_weight}, Ids{ids, p.experts.id_bytes}, y,
                  Floats{bias, p.types.x}, p, team_of(p.blocks, group, tid), scratch);
}

template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_down_by_columns(
    device const AnyFloat* hidden [[buffer(0)]],
    device const T* down [[buffer(1)]],
    device const int* ids [[buffer(2)]],
    device const AnyFloat* weights [[buffer(3)]],
    device const AnyFloat* shared_hidden [[buffer(4)]],
    device const T* shared_down [[buffer(5)]],
    device const AnyFloat* shared_gate [[buffer(6)]],
    device const AnyFloat* residual [[buffer(7)]],
    device AnyFloat* y [[buffer(8)]],
    device const AnyFloat* bias [[buffer(9)]],
    constant DownParams& p [[buffer(10)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[MATVEC_SCRATCH(1, WeightColumns<T>::count)];
  const SharedExpert<ByColumns<T>, Floats> shared = {
      {shared_down}, {shared_hidden, p.types.x}, shared_gate};
  experts_down(ByColumns<T>{down}, Floats{hidden, p.types.x}, Ids{ids, p.experts.id_bytes}, weights,
               shared, Floats{residual, p.types.residual}, Results{y, p.types.y},
               Floats{bias, p.types.x}, p, team_of(p.blocks, group, tid), scratch);
}

// The three kernels below serve calls that need gradients. c is a choice, and e = ids[c].

// y[c, r] = <x[c], matrices[e, r]>
template <typename T, typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_products(
    device const float* x [[buffer(0)]],
    device const T* matrices [[buffer(1)]],
    device const I* ids [[buffer(2)]],
    device float* y [[buffer(3)]],
    constant ProductsParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T, float> P;
  threadgroup float scratch[SCRATCH_FLOATS];
  const Team team = summing(team_of(p.rows, group, tid));
  const uint choice = uint(team.row) / p.experts.rows, row = uint(team.row) % p.experts.rows;
  const bool found = is_expert(ids[choice], p.experts);
  x += offset_of(p.x, choice / p.choices, choice % p.choices);
  matrices += (found ? ids[choice] : 0) * p.experts.layout.expert + row * p.experts.layout.row;
  LongSum sum = empty_sum();
  EACH_SLOT(s, team, P) add_dot(sum, load(x, s), load(matrices, s), s);
  const float dot = team_sum(sum, team, scratch);
  if (is_leader(team)) y[team.row] = found ? dot : 0.0f;
}

// dx[c] = the sum over r of dy[c, r] * matrices[e, r]
template <typename T, typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_products_dx(
    device float* dx [[buffer(0)]],
    device const T* matrices [[buffer(1)]],
    device const I* ids [[buffer(2)]],
    device const float* dy [[buffer(3)]],
    constant ProductsParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<T, float>, MAP_ELEMENTS> P;
  const Team team = team_of(p.rows, group, tid);
  const int64_t id = ids[team.row];
  const uint rows = is_expert(id, p.experts) ? p.experts.rows : 0;
  matrices += (rows > 0 ? id * p.experts.layout.expert : 0) + int64_t(team.column);
  dy += team.row * p.experts.rows;
  dx += start(team, p.gradient);
  EACH_SLOT(s, team, P) {
    P sum = filled<P>(0.0f);
    for (uint r = 0; r < rows; ++r) {
      sum = mad(load(matrices + r * p.experts.layout.row, s), dy[r], sum);
    }
    store(dx, s, sum);
  }
}

// d_matrices[e, r] = the sum of dy[c, r] * x[c] over the choices of expert e, which are
// order[starts[e]] up to order[starts[e + 1]].
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_products_dw(
    device T* d_matrices [[buffer(0)]],
    device const float* x [[buffer(1)]],
    device const int64_t* order [[buffer(2)]],
    device const int64_t* starts [[buffer(3)]],
    device const float* dy [[buffer(4)]],
    constant ProductsParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<T, float>, MAP_ELEMENTS> P;
  const Team team = team_of(p.rows, group, tid);
  const uint expert = uint(team.row) / p.experts.rows;
  const uint first = uint(starts[expert]), end = uint(starts[expert + 1]);
  x += team.column;
  dy += uint(team.row) % p.experts.rows;
  d_matrices += start(team, p.gradient);
  EACH_SLOT(s, team, P) {
    P sum = filled<P>(0.0f);
    for (uint n = first; n < end; ++n) {
      const uint choice = uint(order[n]);
      device const float* row = x + offset_of(p.x, choice / p.choices, choice % p.choices);
      sum = mad(load(row, s), dy[uint64_t(choice) * p.experts.rows], sum);
    }
    store(d_matrices, s, sum);
  }
}

// variants: moe_combine<V, Y> for V in floats; Y in V float
// variants: moe_route<T> for T in floats
// variants: moe_gate_up<T, W, I> for T in floats; W in T float; I in int int64_t
// variants: moe_down<T, I, Y> for T in floats; I in int int64_t; Y in T float
// variants: moe_gate_up_by_columns<T> for T in floats
// variants: moe_down_by_columns<T> for T in floats
// variants: moe_products<T, I> for T in floats; I in int int64_t
// variants: moe_products_dx<T, I> for T in floats; I in int int64_t
// variants: moe_products_dw<T> for T in floats
