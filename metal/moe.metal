// Mixtures of experts. An id outside the experts counts as an expert whose result is zero.
#include "index.h"
#include "matvec.h"

#include "params/moe.h"

INLINE float weight_of(device const uchar* weights,
                       constant Choices& choices,
                       uint64_t token,
                       uint k) {
  return row_scalar(weights, choices.weights,
                    token * choices.token_stride + k * choices.choice_stride);
}

// y[t] = the sum over k of weights[t, k] * values[t, k]
template <typename V, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_combine(
    device Y* y [[buffer(0)]],
    device const V* values [[buffer(1)]],
    device const uchar* weights [[buffer(2)]],
    constant CombineParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<V, Y> P;
  constexpr int K = SIMD_WIDTH > 1 ? in_flight<P>(MAP_ELEMENTS) : 8;
  const Team team = team_of(p.map.rows, group, tid);
  values += start(team, p.values.at[0]);
  y += start(team, p.map.stride[0]);
  EACH_BLOCK(block, team, P, K) {
    P sums[K], v[K];
    EACH(i, K) sums[i] = filled<P>(0.0f);
    for (uint k = 0; k < p.choices.count; ++k) {
      EACH(i, K) v[i] = load<P>(values + k * p.values.at[1], slot<P>(team, block, i));
      const float weight = weight_of(weights, p.choices, team.row, k);
      EACH(i, K) sums[i] = mad(v[i], weight, sums[i]);
    }
    EACH(i, K) store(y, slot<P>(team, block, i), sums[i]);
  }
}

// An expert's place in the order of choice: by falling logit, and then by rising id.
struct Ranked {
  float logit;
  float id;
};

// The expert that comes after `last`. Its id is infinite if only NaNs are left.
template <typename T>
INLINE Ranked next_after(Ranked last, device const T* logits, Team team) {
  Ranked best = {-INFINITY, INFINITY};
  for (uint e = team.rank; e < team.width; e += team.size) {
    const Ranked own = {load_one(logits + e), float(e)};
    const bool later = own.logit < last.logit || (own.logit == last.logit && own.id > last.id);
    if (later && (own.logit > best.logit || best.id == INFINITY)) best = own;
  }
  const float logit = across_lanes<Larger>(best.logit, team.size);
  return Ranked{logit,
                -across_lanes<Larger>(best.logit == logit ? -best.id : -INFINITY, team.size)};
}

INLINE float exponential(float x) {
  return first_of(precise::exp(splat(x)));
}

// The largest k of softmax(logits) and their ids. A team is at most a SIMD group here.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_route(
    device const T* logits [[buffer(0)]],
    device T* weights [[buffer(1)]],
    device int64_t* ids [[buffer(2)]],
    constant RouteParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  const Team team = team_of(p.map.rows, group, tid);
  logits += start(team, p.map.stride[0]);
  const Ranked first = next_after(Ranked{INFINITY, -1.0f}, logits, team);

  float own = 0.0f;
  for (uint e = team.rank; e < team.width; e += team.size) {
    own += exponential(load_one(logits + e) - first.logit);
  }
  float sum = across_lanes<Plus>(own, team.size);
  if (p.renormalise) {
    sum *= 0.0f; // keeps a NaN
    Ranked chosen = first;
    for (uint k = 0; k < p.choices; ++k, chosen = next_after(chosen, logits, team)) {
      sum += exponential(chosen.logit - first.logit);
    }
  }
  Ranked chosen = first;
  for (uint k = 0; k < p.choices; ++k, chosen = next_after(chosen, logits, team)) {
    if (team.rank > 0 || team.width == 0) continue;
    store_one(weights + team.row * p.choices + k, exponential(chosen.logit - first.logit) / sum);
    ids[team.row * p.choices + k] = chosen.id < INFINITY ? int(chosen.id) : 0;
  }
}

// With e = ids[t, k]: y[t, k] = activation(norm(x[t]) gate[e]^T) * (norm(x[t]) up[e]^T).
// Each expert's matrix holds its gate above its up.
template <typename T, typename W>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_gate_up(
    device const T* x [[buffer(0)]],
    device const W* norm_weight [[buffer(1)]],
    device const T* gate_up [[buffer(2)]],
    device const int* ids [[buffer(3)]],
    device T* y [[buffer(4)]],
    constant GateUpParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[SUMS * SCRATCH_FLOATS];
  const Team team = team_of(p.blocks, group, tid);
  const uint choice = uint(team.row) / p.experts.blocks, rows = p.experts.rows;
  const uint first = uint(team.row) % p.experts.blocks * (TEAM_ROWS / 2);
  const int64_t id = load_index(ids, choice, p.experts.wide_ids), stride = p.experts.strides.at[1];
  const bool found = id >= 0 && id < int64_t(p.experts.count);
  gate_up += found ? id * p.experts.strides.at[0] : 0;
  const WeightRows<T> both = halves_of(rows_from(gate_up, stride, first, rows),
                                       rows_from(gate_up + rows * stride, stride, first, rows));
  Partial<1> sums = no_sums<1>();
  if (found)
    add_products(sums, both, x + choice / p.choices * p.x.stride, 1, norm_weight, p.x, team);
  Products<1> products = finished(sums, p.x, team, scratch);
  EACH(r, TEAM_ROWS) products.at[r] = found ? products.at[r] : 0.0f;
  if (team.rank > 0 || team.width == 0) return;
  store_gated(y + uint64_t(choice) * rows, products.at, first, rows, p.activation);
}

// total += factor * (rows x)
template <typename T>
INLINE void add_scaled(thread Partial<1>& total,
                       float factor,
                       WeightRows<T> rows,
                       device const T* x,
                       constant Vectors& plain,
                       Team team) {
  Partial<1> sums = no_sums<1>();
  add_products(sums, rows, x, 1, x, plain, team);
  EACH(r, TEAM_ROWS) total.at[r] = fma(sums.at[r], factor, total.at[r]);
}

// y[t] = residual[t] + the sum over k of weights[t, k] * (hidden[t, k] down[ids[t, k]]^T)
//        + sigmoid(shared_gate[t]) * (shared_hidden[t] shared_down^T)
template <typename T, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_down(
    device const T* hidden [[buffer(0)]],
    device const T* down [[buffer(1)]],
    device const int* ids [[buffer(2)]],
    device const uchar* weights [[buffer(3)]],
    device const T* shared_hidden [[buffer(4)]],
    device const T* shared_down [[buffer(5)]],
    device const uchar* shared_gate [[buffer(6)]],
    device const Y* residual [[buffer(7)]],
    device Y* y [[buffer(8)]],
    constant DownParams& p [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[SUMS * SCRATCH_FLOATS];
  const Team team = team_of(p.blocks, group, tid);
  const uint token = uint(team.row) / p.experts.blocks, rows = p.experts.rows;
  const uint first = uint(team.row) % p.experts.blocks * TEAM_ROWS;

  Partial<1> total = no_sums<1>();
  for (uint k = 0; k < p.choices.count; ++k) {
    const int64_t id = load_index(ids, uint64_t(token) * p.choices.count + k, p.experts.wide_ids);
    if (id < 0 || id >= int64_t(p.experts.count)) continue;
    device const T* expert = down + id * p.experts.strides.at[0];
    add_scaled(total, weight_of(weights, p.choices, token, k),
               rows_from(expert, p.experts.strides.at[1], first, rows),
               hidden + offset_of(p.hidden, token, k, 0), p.plain, team);
  }
  if (p.shared_width > 0) {
    const float gate =
        first_of(maths::sigmoid(splat(row_scalar(shared_gate, p.shared_gate, token))));
    add_scaled(total, p.shared_is_gated ? gate : 1.0f,
               rows_from(shared_down, p.shared_weight_stride, first, rows),
               shared_hidden + token * p.shared_hidden_stride, p.plain,
               with_width(team, p.shared_width));
  }
  const Products<1> products = finished(total, p.plain, team, scratch);
  EACH(r, TEAM_ROWS) {
    const uint row = first + r;
    if (team.rank > 0 || team.width == 0 || row >= rows) continue;
    const float added =
        load_one(residual + token * p.residual_stride + row, p.residual_stride != ABSENT);
    store_one(y + uint64_t(token) * rows + row, products.at[r] + added);
  }
}

// The three kernels below serve calls that need gradients. A choice c is a token and one of its
// k experts, and e = ids[c].

// y[c, r] = <x[c], matrices[e, r]>
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_products(
    device const float* x [[buffer(0)]],
    device const T* matrices [[buffer(1)]],
    device const int* ids [[buffer(2)]],
    device float* y [[buffer(3)]],
    constant ProductsParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T, float> P;
  threadgroup float scratch[SCRATCH_FLOATS];
  const Team team = team_of(p.map.rows, group, tid);
  const uint choice = uint(team.row) / p.experts.rows, row = uint(team.row) % p.experts.rows;
  const int64_t id = load_index(ids, choice, p.experts.wide_ids);
  const bool found = id >= 0 && id < int64_t(p.experts.count);
  x += offset_of(p.x, choice / p.choices, choice % p.choices, 0);
  matrices += offset_of(p.experts.strides, found ? uint(id) : 0, row, 0);
  LongSum sum = empty_sum();
  EACH_BLOCK(block, team, P, 1) {
    const Slot s = ordered_slot<P>(team, block, 0);
    add_dot(sum, load<P>(x, s), load<P>(matrices, s));
  }
  const float dot = team_sum(sum, team, scratch);
  if (team.rank == 0 && team.width > 0) y[team.row] = found ? dot : 0.0f;
}

// dx[c] = the sum over r of dy[c, r] * matrices[e, r]
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void moe_products_dx(
    device float* dx [[buffer(0)]],
    device const T* matrices [[buffer(1)]],
    device const int* ids [[buffer(2)]],
    device const float* dy [[buffer(3)]],
    constant ProductsParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T, float> P;
  constexpr int K = in_flight<P>(MAP_ELEMENTS);
  const Team team = team_of(p.map.rows, group, tid);
  const int64_t id = load_index(ids, team.row, p.experts.wide_ids);
  const uint rows = id >= 0 && id < int64_t(p.experts.count) ? p.experts.rows : 0;
  matrices += (rows > 0 ? id * p.experts.strides.at[0] : 0) + int64_t(team.column);
  dy += team.row * p.experts.rows;
  dx += start(team, p.map.stride[0]);
  EACH_BLOCK(block, team, P, K) {
    P sums[K];
    EACH(i, K) sums[i] = filled<P>(0.0f);
    for (uint r = 0; r < rows; ++r) {
      device const T* row = matrices + r * p.experts.strides.at[1];
      EACH(i, K) sums[i] = mad(load<P>(row, slot<P>(team, block, i)), dy[r], sums[i]);
    }
    EACH(i, K) store(dx, slot<P>(team, block, i), sums[i]);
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
  typedef PackOf<T, float> P;
  constexpr int K = in_flight<P>(MAP_ELEMENTS);
  const Team team = team_of(p.map.rows, group, tid);
  const uint expert = uint(team.row) / p.experts.rows;
  const uint first = uint(starts[expert]), end = uint(starts[expert + 1]);
  x += team.column;
  dy += uint(team.row) % p.experts.rows;
  d_matrices += start(team, p.map.stride[0]);
  EACH_BLOCK(block, team, P, K) {
    P sums[K];
    EACH(i, K) sums[i] = filled<P>(0.0f);
    for (uint n = first; n < end; ++n) {
      const uint choice = uint(order[n]);
      device const float* row = x + offset_of(p.x, choice / p.choices, choice % p.choices, 0);
      const float factor = dy[uint64_t(choice) * p.experts.rows];
      EACH(i, K) sums[i] = mad(load<P>(row, slot<P>(team, block, i)), factor, sums[i]);
    }
    EACH(i, K) store(d_matrices, slot<P>(team, block, i), sums[i]);
  }
}

// variants: moe_combine<V, Y> for V in floats; Y in V float
// variants: moe_route<T> for T in floats
// variants: moe_gate_up<T, W> for T in floats; W in T float
// variants: moe_down<T, Y> for T in floats; Y in T float
// variants: moe_products<T> for T in floats
// variants: moe_products_dx<T> for T in floats
// variants: moe_products_dw<T> for T in floats
