// Sums of tensors, scaled by one number or by one for each row.
#include "maths.h"
#include "team.h"

#include "params/fma.h"

INLINE float factor_of(float scalar, bool sigmoid) {
  return sigmoid ? first_of(maths::sigmoid(splat(scalar))) : scalar;
}

// y = base + factor * value, where the factor is the row's scalar or its sigmoid
template <typename V, typename B, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void scalar_fma(
    device const V* value [[buffer(0)]],
    device const B* base [[buffer(1)]],
    device Y* y [[buffer(2)]],
    device const AnyFloat* scalar [[buffer(3)]],
    constant FmaParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<Y>, MAP_ELEMENTS> P;
  const Team team = team_of(p.rows, group, tid);
  value += start(team, p.value);
  base += start(team, p.base);
  y += start(team, p.y);
  float factor = 0.0f;
  EACH_SLOT_WITH(s, team, P, streaming(value, base, y)) {
    const P v = load(value, s), b = load(base, s);
    // Read after the first packs, so that a GPU waits for all three loads at once.
    if (s.column == 0) factor = factor_of(row_scalar(scalar, p.scalar, team.row), p.sigmoid);
    store(y, s, mad(v, factor, b));
  }
}

// d_value = factor * dy. Each team also writes its share of the scalar's gradient, for the host to
// sum.
template <typename V, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void scale_backward(
    device const Y* dy [[buffer(0)]],
    device const V* value [[buffer(1)]],
    device V* d_value [[buffer(2)]],
    device const AnyFloat* scalar [[buffer(3)]],
    device float* shares [[buffer(4)]],
    constant ScaleBackwardParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<V, Y> P;
  threadgroup float scratch[SCRATCH_FLOATS];
  const Team team = summing(team_of(p.rows, group, tid));
  const float given = row_scalar(scalar, p.scalar, team.row);
  const float factor = factor_of(given, p.sigmoid);
  LongSum sum = empty_sum();
  EACH_SLOT(s, team, P) {
    const P g = load(dy + start(team, p.dy), s);
    if (p.d_scalar_wanted) add_dot(sum, g, load(value + start(team, p.value), s), s);
    if (is_given(p.d_value)) store(d_value + start(team, p.d_value), s, g * factor);
  }
  if (!p.d_scalar_wanted) return;
  const float slope = p.sigmoid ? first_of(maths::sigmoid_slope(splat(given))) : 1.0f;
  const float share = slope * team_sum(sum, team, scratch);
  if (is_leader(team)) shares[team.row * p.rows.pieces + team.piece] = share;
}

template <typename Scalars>
INLINE void read_factors(thread float* factors,
                         Scalars scalars,
                         constant ChainParams& p,
                         uint64_t row) {
  EACH(i, CHAIN_LENGTH) factors[i] = row_scalar(scalars[i], p.scalars[i], row);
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
    device const AnyFloat* s0 [[buffer(9)]],
    device const AnyFloat* s1 [[buffer(10)]],
    device const AnyFloat* s2 [[buffer(11)]],
    device const AnyFloat* s3 [[buffer(12)]],
    device const AnyFloat* s4 [[buffer(13)]],
    device const AnyFloat* s5 [[buffer(14)]],
    device const AnyFloat* s6 [[buffer(15)]],
    device const AnyFloat* s7 [[buffer(16)]],
    constant ChainParams& p [[buffer(17)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<Y> P;
  const Team team = team_of(p.rows, group, tid);
  device const V* rows[CHAIN_LENGTH] = {v0, v1, v2, v3, v4, v5, v6, v7};
  device const AnyFloat* scalars[CHAIN_LENGTH] = {s0, s1, s2, s3, s4, s5, s6, s7};
  float factors[CHAIN_LENGTH] = {};
  EACH(i, CHAIN_LENGTH) rows[i] += start(team, p.values[i]);
  y += start(team, p.y);
  // The aligned form reads the factors after its first packs, to wait for all the loads at once.
  // The other has a load for each element, and would run out of registers.
  if (!ALIGNED) read_factors(factors, scalars, p, team.row);
  EACH_SLOT(s, team, P) {
    P values[CHAIN_LENGTH];
    EACH(i, CHAIN_LENGTH) values[i] = load(rows[i], s);
    if (ALIGNED && s.column == 0) read_factors(factors, scalars, p, team.row);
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
