// Gated activations.
#include "activations.h"

// A gate is activated(gate) * factor(up). These have the gradients of the two, given g.
template <typename F>
struct Gate {
  static INLINE real activated(real x, Clamp) { return F::value(x); }
  static INLINE real factor(real up, Clamp) { return up; }
  static INLINE real d_gate(real x, real g, Clamp) { return F::gradient(x, g); }
  static INLINE real d_up(real, real g, Clamp) { return g; }
};

struct ClampedSilu {};

// As in torch's clamp, an input at the limit still has a gradient.
template <>
struct Gate<ClampedSilu> {
  static INLINE real activated(real x, Clamp c) { return clamped_silu(x, c); }
  static INLINE real factor(real up, Clamp c) { return clamped_up(up, c); }
  static INLINE real d_gate(real x, real g, Clamp c) {
    return x <= c.limit ? Silu::gradient(x * c.alpha, g) : splat(0.0f);
  }
  static INLINE real d_up(real up, real g, Clamp c) {
    return fabs(up) <= c.limit ? g : splat(0.0f);
  }
};

// y = activated(gate) * factor(up)
template <typename F, typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void gated(
    device const T* gate [[buffer(0)]],
    device const T* up [[buffer(1)]],
    device T* y [[buffer(2)]],
    constant GatedParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<T>, MAP_ELEMENTS> P;
  const Team team = team_of(p.rows, group, tid);
  gate += start(team, p.gate);
  up += start(team, p.up);
  y += start(team, p.y);
  EACH_SLOT(s, team, P) {
    // By accesses: given whole packs, NVIDIA's compiler loads `up` only after computing F.
    PackOf<T> x[P::accesses], u[P::accesses];
    EACH_ACCESS(k, s, P) x[k] = load(gate, part(s, k));
    EACH_ACCESS(k, s, P) u[k] = load(up, part(s, k));
    EACH_ACCESS(k, s, P) {
      EACH(i, P::access_reals)
        x[k].v[i] = Gate<F>::activated(x[k].v[i], p.clamp) * Gate<F>::factor(u[k].v[i], p.clamp);
      store(y, part(s, k), x[k]);
    }
  }
}

// d_gate = activated'(gate) * factor(up) * dy, and d_up = activated(gate) * factor'(up) * dy
template <typename F, typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void gated_backward(
    device const T* dy [[buffer(0)]],
    device const T* gate [[buffer(1)]],
    device const T* up [[buffer(2)]],
    device T* d_gate [[buffer(3)]],
    device T* d_up [[buffer(4)]],
    constant GatedBackwardParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  const Team team = team_of(p.rows, group, tid);
  EACH_SLOT(s, team, P) {
    const P g = load(dy + start(team, p.dy), s);
    const P x = load(gate + start(team, p.gate), s);
    const P u = load(up + start(team, p.up), s);
    P d;
    if (is_given(p.d_gate)) {
      EACH(i, P::reals)
        d.v[i] = Gate<F>::d_gate(x.v[i], g.v[i] * Gate<F>::factor(u.v[i], p.clamp), p.clamp);
      store(d_gate + start(team, p.d_gate), s, d);
    }
    if (is_given(p.d_up)) {
      EACH(i, P::reals)
        d.v[i] = Gate<F>::d_up(u.v[i], Gate<F>::activated(x.v[i], p.clamp) * g.v[i], p.clamp);
      store(d_up + start(team, p.d_up), s, d);
    }
  }
}

// clang-format off
// variants: gated<F, T> for F in Sigmoid Silu Gelu GeluTanh ClampedSilu; T in floats
// variants: gated_backward<F, T> for F in Sigmoid Silu Gelu GeluTanh ClampedSilu; T in floats
