// Gated activations.
#include "activations.h"

#include "params/gate.h"

// y = F(gate) * up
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
    EACH_ACCESS(k, s, P) store(y, part(s, k), apply<F>(x[k]) * u[k]);
  }
}

// d_gate = F'(gate) * up * dy, and d_up = F(gate) * dy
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
    if (is_given(p.d_gate)) store(d_gate + start(team, p.d_gate), s, apply_gradient<F>(x, g * u));
    if (is_given(p.d_up)) store(d_up + start(team, p.d_up), s, apply<F>(x) * g);
  }
}

// clang-format off
// variants: gated<F, T> for F in Sigmoid Silu Gelu GeluTanh; T in floats
// variants: gated_backward<F, T> for F in Sigmoid Silu Gelu GeluTanh; T in floats
