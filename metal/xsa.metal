// The projection of exclusive self-attention, for use after any attention.
#include "heads.h"

INLINE float share_of(float dot, float square, float eps) {
  return first_of(share_along(splat(dot), splat(square), eps));
}

// out = y - strength * <y, u> u, with u = v / max(norm(v), eps)
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void xsa_project(
    device const T* y [[buffer(0)]],
    device const T* v [[buffer(1)]],
    device T* out [[buffer(2)]],
    device const uchar* strength [[buffer(3)]],
    constant HeadRowsParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  constexpr int K = in_flight<P>(MAP_ELEMENTS);
  threadgroup float scratch[2 * SCRATCH_FLOATS];
  const Team team = team_of(p.rows, group, tid);
  const HeadRow at = head_row(team, p);
  y += offset_of(p.strides[0], at);
  v += offset_of(p.strides[1], at.batch, at.head / p.sharing, at.token);
  out += offset_of(p.strides[2], at);
  const bool held = SIMD_WIDTH > 1 && team.width <= team.size * P::size * K;

  P ys[K], vs[K];
  real along = splat(0.0f), square = splat(0.0f);
  EACH_BLOCK(block, team, P, K) {
    EACH(k, K) ys[k] = load<P>(y, ordered_slot<P>(team, block, k));
    EACH(k, K) vs[k] = load<P>(v, ordered_slot<P>(team, block, k));
    EACH(k, K) along = add_dot(along, ys[k], vs[k]), square = add_dot(square, vs[k], vs[k]);
  }
  float sums[2] = {sum_of(along), sum_of(square)};
  each_across_team<Plus, 2>(sums, team, scratch);
  const float share = row_scalar(strength, p.strength, at.head) * share_of(sums[0], sums[1], p.eps);
  EACH_BLOCK(block, team, P, K)
    EACH(k, K) {
      const Slot s = ordered_slot<P>(team, block, k);
      store(out, s, held ? mad(vs[k], -share, ys[k]) : mad(load<P>(v, s), -share, load<P>(y, s)));
    }
}

// With a and b the shares of v in y and in g, and s the strength: dy = g - s b v, and
// dv = s (2 a b v - a g - b y), whose first term is absent while eps floors the norm.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void xsa_project_backward(
    device const T* y [[buffer(0)]],
    device const T* v [[buffer(1)]],
    device const T* g [[buffer(2)]],
    device T* dy [[buffer(3)]],
    device T* dv [[buffer(4)]],
    device float* d_strength [[buffer(5)]],
    device const uchar* strength [[buffer(6)]],
    constant HeadRowsParams& p [[buffer(7)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  threadgroup float scratch[3 * SCRATCH_FLOATS];
  const Team team = team_of(p.rows, group, tid);
  const HeadRow at = head_row(team, p);
  y += offset_of(p.strides[0], at);
  v += offset_of(p.strides[1], at.batch, at.head / p.sharing, at.token);
  g += offset_of(p.strides[2], at);

  real y_along = splat(0.0f), g_along = splat(0.0f), square = splat(0.0f);
  EACH_BLOCK(block, team, P, 1) {
    const Slot s = ordered_slot<P>(team, block, 0);
    const P vs = load<P>(v, s);
    y_along = add_dot(y_along, load<P>(y, s), vs);
    g_along = add_dot(g_along, load<P>(g, s), vs);
    square = add_dot(square, vs, vs);
  }
  float sums[3] = {sum_of(y_along), sum_of(g_along), sum_of(square)};
  each_across_team<Plus, 3>(sums, team, scratch);
  const float a = share_of(sums[0], sums[2], p.eps), b = share_of(sums[1], sums[2], p.eps);
  const float scale = row_scalar(strength, p.strength, at.head);
  const float radial = sums[2] < p.eps * p.eps ? 0.0f : 2.0f * a * b;

  EACH_BLOCK(block, team, P, 1) {
    const Slot s = ordered_slot<P>(team, block, 0);
    const P vs = load<P>(v, s), gs = load<P>(g, s), ys = load<P>(y, s);
    if (p.wanted & 1) store(dy + offset_of(p.strides[3], at), s, mad(vs, -scale * b, gs));
    if (p.wanted & 2)
      store(dv + offset_of(p.strides[4], at), s, mad(ys, -b, mad(gs, -a, vs * radial)) * scale);
  }
  if ((p.wanted & 4) && team.rank == 0 && team.width > 0)
    d_strength[index_of(at, p)] = -a * sums[1];
}

// variants: xsa_project<T> for T in floats
// variants: xsa_project_backward<T> for T in floats
