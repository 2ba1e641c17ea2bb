// The kernels for any function of one element.
#pragma once
#include "team.h"

#include "params/map.h"

// Defines F: its value at x, and the gradient of x given g, that of the value.
#define FUNCTION(F, value_at_x, gradient_of_x)                            \
  struct F {                                                              \
    static INLINE real value(real x) { return value_at_x; }               \
    static INLINE real gradient(real x, real g) { return gradient_of_x; } \
  };

// The vector registers that `map` takes in one turn on a CPU.
template <typename F>
struct MapRegisters {
  enum { count = 2 };
};

// y = F(x)
template <typename F, typename X, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void map(
    device const X* x [[buffer(0)]],
    device Y* y [[buffer(1)]],
    constant MapParams& p [[buffer(2)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<X, Y>, MAP_ELEMENTS, MapRegisters<F>::count> P;
  const Team team = team_of(p.rows, group, tid);
  x += start(team, p.x);
  y += start(team, p.y);
  EACH_SLOT_WITH(s, team, P, streaming(x, y)) store(y, s, apply<F>(load(x, s)));
}

// dx = F'(x) * dy
template <typename F, typename X, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void map_backward(
    device const Y* dy [[buffer(0)]],
    device const X* x [[buffer(1)]],
    device X* dx [[buffer(2)]],
    constant MapBackwardParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<X, Y>, MAP_ELEMENTS / 2> P;
  const Team team = team_of(p.rows, group, tid);
  dy += start(team, p.dy);
  x += start(team, p.x);
  dx += start(team, p.dx);
  EACH_SLOT(s, team, P) store(dx, s, apply_gradient<F>(load(x, s), load(dy, s)));
}
