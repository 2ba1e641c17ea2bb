// RMS norms: n(x) = x * rsqrt(mean(x^2) + eps) along each row.
#include "norm.h"

template <bool Add, typename P, typename A, typename B>
INLINE P load_sum(device const A* a, device const B* b, Slot<P> s) {
  const P x = load(a, s);
  return Add ? x + load(b, s) : x;
}

// residual = a + b, and y = n(residual) * (weight + offset). Without `Add`, y is the norm of a.
// A is at least as wide as B.
template <bool Add, typename A, typename B, typename W, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void rms_norm(
    device const A* a [[buffer(0)]],
    device const B* b [[buffer(1)]],
    device A* residual [[buffer(2)]],
    device Y* y [[buffer(3)]],
    device const W* weight [[buffer(4)]],
    constant NormParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  // The pack sets the order of the sum. It depends on A alone, so Y changes only the last rounding.
  typedef Unrolled<PackOf<A>, NORM_ELEMENTS> P;
  threadgroup float scratch[SCRATCH_FLOATS];
  const Team team = summing(team_of(p.rows, group, tid));
  a += start(team, p.a);
  b += Add ? start(team, p.b) : 0;
  residual += Add ? start(team, p.residual) : 0;
  y += start(team, p.y);
  // Whether the norm is of the sum as it is stored, not as it was before rounding.
  const bool of_residual = Add && (p.options.rounding != ROUND_ONCE || sizeof(A) == 4);

  P x;
  LongSum squares = empty_sum();
  EACH_SLOT_WITH(s, team, P, followed_by(y)) {
    x = load_sum<Add>(a, b, s);
    if (Add) store(residual, s, x);
    if (of_residual) x = rounded<A>(x);
    add_dot(squares, x, x, s);
  }
  const float scale = inverse_rms(team_sum(squares, team, scratch), team.width, p.options);
  EACH_SLOT_WITH(s, team, P,
                 followed_by(a + p.a.stride, only_if<Add>(b + p.b.stride),
                             only_if<Add>(residual + p.residual.stride))) {
    if (!takes_one_turn<P>(team)) x = of_residual ? load(residual, s) : load_sum<Add>(a, b, s);
    x = normalised<A>(x, scale, weight, s, p.options);
    store(y, s, x);
  }
}

// With g = dy * w and r the inverse RMS: dx = r * (g - n(x) * mean(g * n(x))) + d_residual.
// Each team takes many rows, and sums their dy * n(x) into its own row of `dw_shares`. The host
// adds those up to the weight's gradient.
template <typename X, typename W, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void rms_norm_backward(
    device const Y* dy [[buffer(0)]],
    device const X* d_residual [[buffer(1)]],
    device const X* x [[buffer(2)]],
    device X* dx [[buffer(3)]],
    device float* dw_shares [[buffer(4)]],
    device const W* weight [[buffer(5)]],
    constant NormBackwardParams& p [[buffer(6)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<X, Y>, NORM_BACKWARD_ELEMENTS, 1> P;
  // For two sums, in turn. The barrier in each makes it safe to overwrite the other's half.
  threadgroup float scratch[2 * SCRATCH_FLOATS];
  const Team owner = summing(team_of(p.rows, group, tid));
  // If so, x and dy stay in registers between the loops, and dw from one row to the next.
  const bool held = takes_one_turn<P>(owner);
  const bool dw_wanted = is_given(p.dw_shares);
  dw_shares += dw_wanted ? start(owner, p.dw_shares) : 0;

  P xs, dys, dw = filled<P>(0.0f);
  for (uint64_t first = 0; first < p.all_rows; first += p.rows.count) {
    Team team = owner;
    team.row += first;
    team.width = team.row < p.all_rows ? team.width : 0;
    device const X* x_row = x + start(team, p.x);
    device const Y* dy_row = dy + start(team, p.dy);

    LongSum squares = empty_sum(), products = empty_sum();
    EACH_SLOT(s, team, P) {
      xs = load(x_row, s);
      dys = load(dy_row, s);
      const P g = dys * load_weight(weight, s, p.options);
      add_dot(squares, xs, xs, s);
      add_dot(products, g, xs, s);
    }
    const float r = inverse_rms(team_sum(squares, team, scratch), team.width, p.options);
    const float mean = team_sum(products, team, scratch + SCRATCH_FLOATS) * r / float(team.width);

    EACH_SLOT(s, team, P) {
      if (!held) {
        xs = load(x_row, s);
        dys = load(dy_row, s);
        dw = load_if(dw_wanted && first > 0, dw_shares, s);
      }
      const P passed = load_if(is_given(p.d_residual), d_residual + start(team, p.d_residual), s);
      const P n = xs * r;
      if (is_given(p.dx)) {
        const P g = dys * load_weight(weight, s, p.options);
        store(dx + start(team, p.dx), s, mad(mad(n, -mean, g), r, passed));
      }
      dw = mad(dys, n, dw);
      if (dw_wanted && !held) store(dw_shares, s, dw);
    }
  }
  if (dw_wanted && held) store(dw_shares, first_slot<P>(owner), dw);
}

// clang-format off
// variants: rms_norm<false, X, X, W, Y> for H in halves; X in H float; W in H float; Y in H float
// variants: rms_norm<true, A, B, W, Y> for H in halves; A in H float; B in H A; W in H float; Y in H float
// variants: rms_norm_backward<X, W, Y> for H in halves; X in H float; W in H float; Y in H float
