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
    device const AnyFloat* strength [[buffer(3)]],
    constant XsaParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<T>, MAP_ELEMENTS> P;
  threadgroup float scratch[2 * SCRATCH_FLOATS];
  const Team team = summing(team_of(p.grid.rows, group, tid));
  const HeadRow at = head_row(team, p.grid);
  y += offset_of(p.y, at);
  v += offset_of(p.v, at.batch, at.head / p.sharing, at.token);
  out += offset_of(p.out, at);

  P ys, vs;
  real along = splat(0.0f), square = splat(0.0f);
  EACH_SLOT(s, team, P) {
    ys = load(y, s);
    vs = load(v, s);
    add_dot(along, ys, vs, s);
    add_dot(square, vs, vs, s);
  }
  float sums[2] = {sum_of(along), sum_of(square)};
  each_across_team<Plus, 2>(sums, team, scratch);
  const float share = row_scalar(strength, p.strength, at.head) * share_of(sums[0], sums[1], p.eps);
  EACH_SLOT(s, team, P) {
    if (!takes_one_turn<P>(team)) {
      ys = load(y, s);
      vs = load(v, s);
    }
    store(out, s, mad(vs, -share, ys));
  }
}

// With g the gradient of out, s the strength, and a and b the `share_along` v of y and of g:
// dy = g - s b v, and dv = s (2 a b v - a g - b y). The term in v is absent where norm(v) < eps.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void xsa_project_backward(
    device const T* y [[buffer(0)]],
    device const T* v [[buffer(1)]],
    device const T* g [[buffer(2)]],
    device const AnyFloat* strength [[buffer(3)]],
    device T* dy [[buffer(4)]],
    device T* dv [[buffer(5)]],
    device float* d_strength [[buffer(6)]],
    constant XsaParams& p [[buffer(7)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  threadgroup float scratch[3 * SCRATCH_FLOATS];
  const Team team = summing(team_of(p.grid.rows, group, tid));
  const HeadRow at = head_row(team, p.grid);
  y += offset_of(p.y, at);
  v += offset_of(p.v, at.batch, at.head / p.sharing, at.token);
  g += offset_of(p.out, at);

  real y_along = splat(0.0f), g_along = splat(0.0f), square = splat(0.0f);
  EACH_SLOT(s, team, P) {
    const P vs = load(v, s);
    add_dot(y_along, load(y, s), vs, s);
    add_dot(g_along, load(g, s), vs, s);
    add_dot(square, vs, vs, s);
  }
  float sums[3] = {sum_of(y_along), sum_of(g_along), sum_of(square)};
  each_across_team<Plus, 3>(sums, team, scratch);
  const float y_dot_v = sums[0], g_dot_v = sums[1], v_dot_v = sums[2];
  const float a = share_of(y_dot_v, v_dot_v, p.eps), b = share_of(g_dot_v, v_dot_v, p.eps);
  const float scale = row_scalar(strength, p.strength, at.head);
  const float radial = v_dot_v < p.eps * p.eps ? 0.0f : 2.0f * a * b;

  EACH_SLOT(s, team, P) {
    const P vs = load(v, s), gs = load(g, s), ys = load(y, s);
    if (p.dy_wanted) store(dy + offset_of(p.dy, at), s, mad(vs, -scale * b, gs));
    if (p.dv_wanted) {
      store(dv + offset_of(p.dv, at), s, mad(ys, -b, mad(gs, -a, vs * radial)) * scale);
    }
  }
  if (p.d_strength_wanted && is_leader(team)) d_strength[index_of(at, p.grid)] = -a * g_dot_v;
}

// variants: xsa_project<T> for T in floats
// variants: xsa_project_backward<T> for T in floats
