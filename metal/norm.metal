// RMS norms: n(x) = x * rsqrt(mean(x^2) + eps) along each row.
#include "norm.h"

// One block of a + b, or of a alone.
template <bool Add, int K, typename P, typename A, typename B>
INLINE void load_sum(thread P* x, device const A* a, device const B* b, Team team, uint block) {
  EACH(k, K) x[k] = load<P>(a, ordered_slot<P>(team, block, k));
  if (Add)
    EACH(k, K) x[k] = x[k] + load<P>(b, ordered_slot<P>(team, block, k));
}

template <typename A, typename B, typename W, typename Y>
struct NormRow {
  device const A* a;
  device const B* b;
  device A* residual;
  device Y* y;
  device const W* weight;
  bool use_residual; // whether the norm is of the rounded sum
  bool held;         // whether x stays in registers between the passes
};

template <bool Add, int K, typename P, typename A, typename B, typename W, typename Y>
INLINE void add_squares(
    thread LongSum& squares, thread P* x, NormRow<A, B, W, Y> row, Team team, uint block) {
  load_sum<Add, K>(x, row.a, row.b, team, block);
  prefetch_block<K * P::size>(row.y + block);
  if (Add)
    EACH(k, K) store(row.residual, ordered_slot<P>(team, block, k), x[k]);
  if (row.use_residual)
    EACH(k, K) x[k] = rounded<A>(x[k]);
  EACH(k, K) add_dot(squares, x[k], x[k]);
}

template <bool Add, int K, typename P, typename A, typename B, typename W, typename Y>
INLINE void store_normed(thread P* x,
                         float scale,
                         NormRow<A, B, W, Y> row,
                         constant NormParams& p,
                         Team team,
                         uint block) {
  // A CPU fetches the next row meanwhile, so that memory is busy in both passes.
  prefetch_block<K * P::size>(row.a + p.map.stride[0] + block);
  if (Add) prefetch_block<K * P::size>(row.b + p.map.stride[1] + block);
  if (Add) prefetch_block<K * P::size>(row.residual + p.map.stride[2] + block);
  if (!row.held && row.use_residual) load_sum<false, K>(x, row.residual, row.b, team, block);
  if (!row.held && !row.use_residual) load_sum<Add, K>(x, row.a, row.b, team, block);
  EACH(k, K) {
    const P w = load_weight<P>(row.weight, ordered_slot<P>(team, block, k), p.options);
    x[k] = normalised<A>(x[k], scale, p.options) * w;
  }
  EACH(k, K) store(row.y, ordered_slot<P>(team, block, k), x[k]);
}

// residual = a + b, and y = n(residual) * (weight + offset). A is at least as wide as B.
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
  // The order of summation depends on A alone, so that Y changes nothing but the last rounding.
  typedef PackOf<A> P;
  constexpr int K = in_flight<P>(NORM_ELEMENTS), Whole = NORM_ELEMENTS / P::size;
  threadgroup float scratch[SCRATCH_FLOATS];
  const Team team = team_of(p.map.rows, group, tid);
  NormRow<A, B, W, Y> row;
  row.a = a + start(team, p.map.stride[0]);
  row.b = b + (Add ? start(team, p.map.stride[1]) : 0);
  row.residual = residual + (Add ? start(team, p.map.stride[2]) : 0);
  row.y = y + start(team, p.map.stride[3]);
  row.weight = weight;
  row.use_residual = Add && (p.options.rounding != ROUND_ONCE || sizeof(A) == 4);
  row.held = SIMD_WIDTH > 1 && team.width <= team.size * P::size * K;

  P x[Whole];
  LongSum squares = empty_sum();
  EACH_WHOLE_BLOCK(block, team, NORM_ELEMENTS)
    add_squares<Add, Whole>(squares, x, row, endless(team), block);
  EACH_REST_BLOCK(block, team, NORM_ELEMENTS, P, K)
    add_squares<Add, K>(squares, x, row, team, block);
  const float scale = inverse_rms(team_sum(squares, team, scratch), team.width, p.options);
  EACH_WHOLE_BLOCK(block, team, NORM_ELEMENTS)
    store_normed<Add, Whole>(x, scale, row, p, endless(team), block);
  EACH_REST_BLOCK(block, team, NORM_ELEMENTS, P, K)
    store_normed<Add, K>(x, scale, row, p, team, block);
}

// With g = dy * w and r the inverse RMS: dx = r * (g - n(x) * mean(g * n(x))) + d_residual.
// Each team takes many rows, and sums their dy * n(x) into its own row of `shares`.
template <typename X, typename W, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void rms_norm_backward(
    device const Y* dy [[buffer(0)]],
    device const X* d_residual [[buffer(1)]],
    device const X* x [[buffer(2)]],
    device X* dx [[buffer(3)]],
    device float* shares [[buffer(4)]],
    device const W* weight [[buffer(5)]],
    constant NormBackwardParams& p [[buffer(6)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<X, Y> P;
  constexpr int K = in_flight<P>(NORM_BACKWARD_ELEMENTS);
  // Two, used in turn: the barrier of each sum frees the other's scratch.
  threadgroup float scratch[2 * SCRATCH_FLOATS];
  const Team owner = team_of(p.map.rows, group, tid);
  const bool held = SIMD_WIDTH > 1 && owner.width <= owner.size * P::size * K;
  const bool dw_wanted = p.map.stride[4] != ABSENT;
  shares += dw_wanted ? start(owner, p.map.stride[4]) : 0;

  P xs[K], dys[K], dw[K];
  EACH(k, K) dw[k] = filled<P>(0.0f);
  for (uint64_t first = 0; first < p.all_rows; first += p.map.rows.count) {
    Team team = owner;
    team.row += first;
    team.width = team.row < p.all_rows ? team.width : 0;
    device const X* x_row = x + start(team, p.map.stride[2]);
    device const Y* dy_row = dy + start(team, p.map.stride[0]);

    LongSum squares = empty_sum(), products = empty_sum();
    EACH_BLOCK(block, team, P, K) {
      EACH(k, K) xs[k] = load<P>(x_row, ordered_slot<P>(team, block, k));
      EACH(k, K) dys[k] = load<P>(dy_row, ordered_slot<P>(team, block, k));
      EACH(k, K) {
        const P w = load_weight<P>(weight, ordered_slot<P>(team, block, k), p.options);
        add_dot(squares, xs[k], xs[k]);
        add_dot(products, dys[k] * w, xs[k]);
      }
    }
    const float r = inverse_rms(team_sum(squares, team, scratch), team.width, p.options);
    const float mean = team_sum(products, team, scratch + SCRATCH_FLOATS) * r / float(team.width);

    EACH_BLOCK(block, team, P, K) {
      P passed[K];
      EACH(k, K) {
        const Slot s = ordered_slot<P>(team, block, k);
        if (!held) {
          xs[k] = load<P>(x_row, s);
          dys[k] = load<P>(dy_row, s);
          dw[k] = load_if<P>(dw_wanted && first > 0, shares, s);
        }
        passed[k] =
            load_if<P>(p.map.stride[1] != ABSENT, d_residual + start(team, p.map.stride[1]), s);
      }
      EACH(k, K) {
        const Slot s = ordered_slot<P>(team, block, k);
        const P n = xs[k] * r;
        const P g = dys[k] * load_weight<P>(weight, s, p.options);
        if (p.map.stride[3] != ABSENT) {
          store(dx + start(team, p.map.stride[3]), s, mad(mad(n, -mean, g), r, passed[k]));
        }
        dw[k] = mad(dys[k], n, dw[k]);
        if (dw_wanted && !held) store(shares, s, dw[k]);
      }
    }
  }
  if (dw_wanted && held)
    EACH(k, K) store(shares, ordered_slot<P>(owner, 0, k), dw[k]);
}

// clang-format off
// variants: rms_norm<false, X, X, W, Y> for H in halves; X in H float; W in H float; Y in H float
// variants: rms_norm<true, A, B, W, Y> for H in halves; A in H float; B in H A; W in H float; Y in H float
// variants: rms_norm_backward<X, W, Y> for H in halves; X in H float; W in H float; Y in H float
