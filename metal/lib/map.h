// The kernels for any function of one element.
#pragma once
#include "team.h"

// Defines F: its value at x, and the gradient of x given g, that of the value.
#define FUNCTION(F, value_at_x, gradient_of_x)                            \
  struct F {                                                              \
    static INLINE real value(real x) { return value_at_x; }               \
    static INLINE real gradient(real x, real g) { return gradient_of_x; } \
  };

// How many packs make a whole block of `map`.
template <typename F>
struct WholeBlock {
  enum { packs = 2 };
};

template <typename F, int K, typename P, typename X, typename Y>
INLINE void map_block(device const X* x, device Y* y, Team team, uint block) {
  P xs[K];
  EACH(k, K) xs[k] = load<P>(x, slot<P>(team, block, k));
  EACH(k, K) store(y, slot<P>(team, block, k), apply<F>(xs[k]));
}

// y = F(x)
template <typename F, typename X, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void map(
    device const X* x [[buffer(0)]],
    device Y* y [[buffer(1)]],
    constant MapParams& p [[buffer(2)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<X, Y> P;
  constexpr int K = in_flight<P>(MAP_ELEMENTS);
  const Team team = team_of(p.rows, group, tid);
  x += start(team, p.stride[0]);
  y += start(team, p.stride[1]);
  constexpr int Packs = WholeBlock<F>::packs, Whole = Packs * P::size;
  EACH_WHOLE_BLOCK(block, team, Whole) {
    prefetch_block<Whole>(x + block + READ_AHEAD);
    prefetch_block<Whole>(y + block + WRITE_AHEAD);
    map_block<F, Packs, P>(x, y, endless(team), block);
  }
  EACH_REST_BLOCK(block, team, Whole, P, K) map_block<F, K, P>(x, y, team, block);
}

// dx = F'(x) * dy
template <typename F, typename X, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void map_backward(
    device const Y* dy [[buffer(0)]],
    device const X* x [[buffer(1)]],
    device X* dx [[buffer(2)]],
    constant MapParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<X, Y> P;
  constexpr int K = in_flight<P>(MAP_ELEMENTS / 2);
  const Team team = team_of(p.rows, group, tid);
  dy += start(team, p.stride[0]);
  x += start(team, p.stride[1]);
  dx += start(team, p.stride[2]);
  EACH_BLOCK(block, team, P, K) {
    P xs[K], dys[K];
    EACH(k, K) xs[k] = load<P>(x, slot<P>(team, block, k));
    EACH(k, K) dys[k] = load<P>(dy, slot<P>(team, block, k));
    EACH(k, K) store(dx, slot<P>(team, block, k), apply_gradient<F>(xs[k], dys[k]));
  }
}
