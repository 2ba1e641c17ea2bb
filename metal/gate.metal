// Gated activations.
#include "activations.h"

// y = F(gate) * up
template <typename F, typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void gated(
    device const T* gate [[buffer(0)]],
    device const T* up [[buffer(1)]],
    device T* y [[buffer(2)]],
    constant MapParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  constexpr int K = in_flight<P>(MAP_ELEMENTS);
  const Team team = team_of(p.rows, group, tid);
  gate += start(team, p.stride[0]);
  up += start(team, p.stride[1]);
  y += start(team, p.stride[2]);
  EACH_BLOCK(block, team, P, K) {
    P gates[K], ups[K];
    EACH(k, K) gates[k] = load<P>(gate, slot<P>(team, block, k));
    EACH(k, K) ups[k] = load<P>(up, slot<P>(team, block, k));
    EACH(k, K) store(y, slot<P>(team, block, k), apply<F>(gates[k]) * ups[k]);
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
    constant MapParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  const Team team = team_of(p.rows, group, tid);
  EACH_BLOCK(block, team, P, 1) {
    const Slot s = slot<P>(team, block, 0);
    const P g = load<P>(dy + start(team, p.stride[0]), s);
    const P x = load<P>(gate + start(team, p.stride[1]), s);
    const P u = load<P>(up + start(team, p.stride[2]), s);
    if (p.stride[3] != ABSENT) {
      store(d_gate + start(team, p.stride[3]), s, apply_gradient<F>(x, g * u));
    }
    if (p.stride[4] != ABSENT) store(d_up + start(team, p.stride[4]), s, apply<F>(x) * g);
  }
}

// clang-format off
// variants: gated<F, T> for F in Sigmoid Silu Gelu GeluTanh; T in floats
// variants: gated_backward<F, T> for F in Sigmoid Silu Gelu GeluTanh; T in floats
