// Sums of tensors, scaled by one number or by one for each row.
#include "maths.h"
#include "team.h"

#include "params/fma.h"

INLINE float factor_of(float scalar, constant FmaParams& p) {
  return p.sigmoid ? first_of(maths::sigmoid(splat(scalar))) : scalar;
}

template <int K, typename P, typename V, typename B, typename Y>
INLINE void fma_block(device const V* value,
                      device const B* base,
                      device Y* y,
                      device const uchar* scalar,
                      thread float& factor,
                      constant FmaParams& p,
                      Team team,
                      uint block) {
  P values[K], bases[K];
  EACH(k, K) values[k] = load<P>(value, slot<P>(team, block, k));
  EACH(k, K) bases[k] = load<P>(base, slot<P>(team, block, k));
  // Read last, so that waiting for it does not hold up the loads above.
  if (block == 0) factor = factor_of(row_scalar(scalar, p.scalar, team.row), p);
  EACH(k, K) store(y, slot<P>(team, block, k), mad(values[k], factor, bases[k]));
}

// y = base + factor * value
template <typename V, typename B, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void scalar_fma(
    device const V* value [[buffer(0)]],
    device const B* base [[buffer(1)]],
    device Y* y [[buffer(2)]],
    device const uchar* scalar [[buffer(3)]],
    constant FmaParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<Y> P;
  constexpr int K = in_flight<P>(MAP_ELEMENTS);
  const Team team = team_of(p.map.rows, group, tid);
  value += start(team, p.map.stride[0]);
  base += start(team, p.map.stride[1]);
  y += start(team, p.map.stride[2]);
  float factor = 0.0f;
  EACH_WHOLE_BLOCK(block, team, 2 * P::size) {
    prefetch_block<2 * P::size>(value + block + READ_AHEAD);
    prefetch_block<2 * P::size>(base + block + READ_AHEAD);
    prefetch_block<2 * P::size>(y + block + WRITE_AHEAD);
    fma_block<2, P>(value, base, y, scalar, factor, p, endless(team), block);
  }
  EACH_REST_BLOCK(block, team, 2 * P::size, P, K)
    fma_block<K, P>(value, base, y, scalar, factor, p, team, block);
}

// d_value = factor * dy, and for each piece its share of the scalar's gradient
template <typename V, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void scale_backward(
    device const Y* dy [[buffer(0)]],
    device const V* value [[buffer(1)]],
    device V* d_value [[buffer(2)]],
    device const uchar* scalar [[buffer(3)]],
    device float* shares [[buffer(4)]],
    constant FmaParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<V, Y> P;
  threadgroup float scratch[SCRATCH_FLOATS];
  const Team team = team_of(p.map.rows, group, tid);
  const float given = row_scalar(scalar, p.scalar, team.row);
  const float factor = factor_of(given, p);
  LongSum sum = empty_sum();
  EACH_BLOCK(block, team, P, 1) {
    const Slot s = ordered_slot<P>(team, block, 0);
    const P g = load<P>(dy + start(team, p.map.stride[0]), s);
    if (p.sum_wanted) add_dot(sum, g, load<P>(value + start(team, p.map.stride[1]), s));
    if (p.map.stride[2] != ABSENT) store(d_value + start(team, p.map.stride[2]), s, g * factor);
  }
  if (!p.sum_wanted) return;
  const float slope = p.sigmoid ? first_of(maths::sigmoid_slope(splat(given))) : 1.0f;
  const float share = slope * team_sum(sum, team, scratch);
  if (team.rank == 0 && team.width > 0) shares[team.row * p.map.rows.pieces + team.piece] = share;
}

template <typename Scalars>
INLINE void read_factors(thread float* factors,
                         Scalars scalars,
                         constant ChainParams& p,
                         uint64_t row) {
  EACH(i, CHAIN_LENGTH) factors[i] = row_scalar(scalars[i], p.scalar[i], row);
}

// y = s0 * v0 + ... + s7 * v7
template <typename V, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void fma_chain(
    device const V* v0 [[buffer(0)]],
    device const V* v1 [[buffer(1)]],
    device const V* v2 [[buffer(2)]],
    device const V* v3 [[buffer(3)]],
    device const V* v4 [[buffer(4)]],
    device const V* v5 [[buffer(5)]],
    device const V* v6 [[buffer(6)]],
    device const V* v7 [[buffer(7)]],
    device Y* y [[buffer(8)]],
    device const uchar* s0 [[buffer(9)]],
    device const uchar* s1 [[buffer(10)]],
    device const uchar* s2 [[buffer(11)]],
    device const uchar* s3 [[buffer(12)]],
    device const uchar* s4 [[buffer(13)]],
    device const uchar* s5 [[buffer(14)]],
    device const uchar* s6 [[buffer(15)]],
    device const uchar* s7 [[buffer(16)]],
    constant ChainParams& p [[buffer(17)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<Y> P;
  const Team team = team_of(p.map.rows, group, tid);
  device const V* rows[CHAIN_LENGTH] = {v0, v1, v2, v3, v4, v5, v6, v7};
  device const uchar* scalars[CHAIN_LENGTH] = {s0, s1, s2, s3, s4, s5, s6, s7};
  float factors[CHAIN_LENGTH] = {};
  EACH(i, CHAIN_LENGTH) rows[i] += start(team, p.map.stride[i]);
  y += start(team, p.map.stride[CHAIN_LENGTH]);
  // Behind the first loads where those are few, and otherwise before them, to spare registers.
  if (!ALIGNED) read_factors(factors, scalars, p, team.row);
  EACH_BLOCK(block, team, P, 1) {
    const Slot s = slot<P>(team, block, 0);
    P values[CHAIN_LENGTH];
    EACH(i, CHAIN_LENGTH) values[i] = load<P>(rows[i], s);
    if (ALIGNED && block == 0) read_factors(factors, scalars, p, team.row);
    P sum = values[0] * factors[0];
    EACH(i, CHAIN_LENGTH - 1) sum = mad(values[i + 1], factors[i + 1], sum);
    store(y, s, sum);
  }
}

// clang-format off
// variants: scalar_fma<H, H, H> for H in halves
// variants: scalar_fma<V, B, float> for H in halves; V in H float; B in H float
// variants: scale_backward<V, Y> for V in floats; Y in V float
// variants: fma_chain<V, Y> for V in floats; Y in V float
