// Layer norms: n(x) = (x - mean(x)) * rsqrt(variance(x) + eps) along each row.
//
// The mean is found in two steps, a rough one and then the mean of what that leaves. So nothing
// cancels, however large it is beside the spread.
#include "hint.h"
#include "team.h"

#include "params/layer_norm.h"

// The division is a product with the reciprocal, which is exact for rows under 2^32 - 1.
template <typename T>
INLINE device const T* row_of(device const T* buffer, constant Repeated& operand, uint64_t row) {
  const uint64_t next = uint(row) + 1u, low = next * operand.reciprocal_low >> 32;
  return buffer + uint((next * operand.reciprocal_high + low) >> 32) * operand.rows.stride;
}

// EACH_ACCESS, without those that lie past the row's end in the aligned form. They would be a
// quarter of the arithmetic on a row of 3072, of which these kernels have more than memory hides.
#define EACH_INSIDE(k, s, P) \
  EACH_ACCESS(k, s, P)       \
    if (!ALIGNED || s.whole || column_of(s, k) < s.end)

// Access k, for use in EACH_INSIDE. In the aligned form it has no mask, not even for `load_if`.
template <typename P>
INLINE Slot<Pack<P::access_reals>> inside(Slot<P> s, int k) {
  s.whole = s.whole || ALIGNED;
  return part(s, k);
}

// x - mean, and zero past the row's end. For use in EACH_INSIDE.
template <typename P>
INLINE P centred(P x, float mean, Slot<P> s) {
  x = x - mean;
  if (!s.whole) x = padded(x, s, 0.0f);
  return x;
}

// A loop's turn first sums its own terms, so that turns wait for each other only here.
INLINE void add_turn(thread LongSum& sum, real term, bool only) {
  sum.recent = only ? term : sum.recent + term;
  if (!only && ++sum.terms % 32 == 0) {
    sum.earlier += sum.recent;
    sum.recent = splat(0.0f);
  }
}

template <int N>
INLINE real plus_all(real sum, Pack<N> x) {
  EACH(i, N) sum += x.v[i];
  return sum;
}

template <int N>
INLINE real plus_products(real sum, Pack<N> a, Pack<N> b) {
  EACH(i, N) sum = fma(a.v[i], b.v[i], sum);
  return sum;
}

INLINE float inverse_spread(float mean_square, float mean, float eps) {
  const float variance = mean_square - mean * mean;
  return precise::rsqrt((variance < 0.0f ? 0.0f : variance) + eps);
}

// x * (factor + Offset) + term, of which either may be absent.
template <int Offset, typename P, typename W>
INLINE P scaled(
    P x, device const W* factor, bool has_factor, device const W* term, bool has_term, Slot<P> s) {
  if (!has_factor) return has_term ? x + load(term, s) : x;
  const P by = Offset ? load(factor, s) + float(Offset) : load(factor, s);
  return has_term ? mad(x, by, load(term, s)) : x * by;
}

// residual = a + gate * b, and y = (n(residual) * weight + bias) * (1 + scale) + shift. The norm is
// of the residual as it is stored, or of a if there is no b.
template <typename X, typename B, typename W, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void layer_norm(
    device const X* a [[buffer(0)]],
    device const B* b [[buffer(1)]],
    device const B* gate [[buffer(2)]],
    device X* residual [[buffer(3)]],
    device Y* y [[buffer(4)]],
    device const W* weight [[buffer(5)]],
    device const W* bias [[buffer(6)]],
    device const W* scale [[buffer(7)]],
    device const W* shift [[buffer(8)]],
    constant LayerNormParams& p [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<X> Part;
  typedef Unrolled<Part, LAYER_NORM_ELEMENTS> P;
  threadgroup float scratch[3 * SCRATCH_FLOATS];
  Team team = summing(team_of(p.rows, group, tid, /*whole_rows=*/true));
  const bool add = is_given(p.b);
  a += start(team, p.a);
  b += start(team, p.b);
  gate = row_of(gate, p.gate, team.row);
  scale = row_of(scale, p.scale, team.row);
  shift = row_of(shift, p.shift, team.row);
  residual += start(team, p.residual);
  y += start(team, p.y);
  device const X* row = add ? residual : a;
  const float share = 1.0f / float(team.width);

  IN_EITHER_CASE(held, team, P, p.rows) {
    if (held && team.row + p.rows_ahead < p.rows.count) {
      will_read_row(a + p.rows_ahead * p.a.stride, team);
      if (add) will_read_row(b + p.rows_ahead * p.b.stride, team);
    }
    Part x[P::accesses];
    LongSum values = empty_sum();
    EACH_SLOT(s, team, P) {
      Part branch[P::accesses];
      EACH_ACCESS(k, s, P) x[k] = load(a, part(s, k));
      EACH_ACCESS(k, s, P) branch[k] = load_if(add, b, part(s, k));
      real sum = splat(0.0f);
      EACH_INSIDE(k, s, P) {
        if (add) {
          if (is_given(p.gate.rows)) branch[k] = branch[k] * load(gate, inside(s, k));
          x[k] = rounded<X>(x[k] + branch[k]);
          store(residual, inside(s, k), x[k]);
        }
        sum = plus_all(sum, x[k]);
      }
      add_turn(values, sum, held);
    }
    const float rough = team_sum(values, team, scratch) * share;

    LongSum rests = empty_sum(), squares = empty_sum();
    EACH_SLOT_WITH(s, team, P, followed_by(y)) {
      real sum = splat(0.0f), square = sum;
      EACH_INSIDE(k, s, P) {
        if (!held) x[k] = load(row, inside(s, k));
        x[k] = centred(x[k], rough, inside(s, k));
        sum = plus_all(sum, x[k]);
        square = plus_products(square, x[k], x[k]);
      }
      add_turn(rests, sum, held);
      add_turn(squares, square, held);
    }
    float sums[2] = {total_of(rests), total_of(squares)};
    each_across_team<Plus, 2>(sums, team, scratch + SCRATCH_FLOATS);
    const float rest = sums[0] * share;
    const float r = inverse_spread(sums[1] * share, rest, p.eps);

    // Prefetching an absent b would be slow, since its address is not mapped.
    device const B* next_b = add ? b + p.b.stride : reinterpret_cast<device const B*>(a);
    EACH_SLOT_WITH(s, team, P, followed_by(a + p.a.stride, next_b)) {
      EACH_INSIDE(k, s, P) {
        const Slot<Part> at = inside(s, k);
        Part n = mad(held ? x[k] : load(row, at) - rough, r, filled<Part>(-rest * r));
        n = scaled<0>(n, weight, is_given(p.weight), bias, is_given(p.bias), at);
        n = scaled<1>(n, scale, is_given(p.scale.rows), shift, is_given(p.shift.rows), at);
        store(y, at, n);
      }
    }
  }
}

// The gradient of n(x), given dy.
template <typename P, typename W>
INLINE P before_scaling(P dy,
                        device const W* weight,
                        device const W* scale,
                        constant LayerNormBackwardParams& p,
                        Slot<P> s) {
  if (is_given(p.weight)) dy = dy * load(weight, s);
  if (is_given(p.scale.rows)) dy = dy * (load(scale, s) + 1.0f);
  return dy;
}

// Adds to a team's sum over its rows, where that lies in memory.
template <typename P>
INLINE void add_row(device float* sum, Slot<P> s, P term, bool first) {
  store(sum, s, first ? term : load(sum, s) + term);
}

// With g the gradient of n(x), and r the inverse spread:
//   dx = r * (g - mean(g) - n(x) * mean(g * n(x))) + d_residual, and db = dx * gate.
// Each team takes many rows of one modulation, and sums their dy * n(x), dy and dx * b into rows of
// its own. The host makes all the other gradients from those.
template <typename X, typename B, typename W, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void layer_norm_backward(
    device const Y* dy [[buffer(0)]],
    device const X* d_residual [[buffer(1)]],
    device const X* x [[buffer(2)]],
    device const B* b [[buffer(3)]],
    device const B* gate [[buffer(4)]],
    device const W* weight [[buffer(5)]],
    device const W* scale [[buffer(6)]],
    device X* dx [[buffer(7)]],
    device B* db [[buffer(8)]],
    device float* dy_n_sums [[buffer(9)]],
    device float* dy_sums [[buffer(10)]],
    device float* dx_b_sums [[buffer(11)]],
    constant LayerNormBackwardParams& p [[buffer(12)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<X, Y> Part;
  typedef Unrolled<Part, LAYER_NORM_BACKWARD_ELEMENTS, 1> P;
  // For two steps, in turn. The barrier in each makes it safe to overwrite the other's part.
  threadgroup float scratch[5 * SCRATCH_FLOATS];
  Team owner = summing(team_of(p.rows, group, tid, /*whole_rows=*/true));
  const uint64_t run = uint(owner.row) / p.teams_on_a_run * p.rows_in_a_run;
  const uint place = uint(owner.row) % p.teams_on_a_run;
  gate = row_of(gate, p.gate, run);
  scale = row_of(scale, p.scale, run);
  dy_n_sums += start(owner, p.dy_n_sums);
  dy_sums += start(owner, p.dy_sums);
  dx_b_sums += start(owner, p.dx_b_sums);
  const float share = 1.0f / float(owner.width);

  // If `held`, x and dy stay in registers between the loops, and the sums from row to row.
  IN_EITHER_CASE(held, owner, P, p.rows) {
    Part dy_n[P::accesses], dy_1[P::accesses], dx_b[P::accesses];
    EACH(k, P::accesses) dy_n[k] = dy_1[k] = dx_b[k] = filled<Part>(0.0f);
    for (uint64_t first = 0; first < p.rows_in_a_run; first += p.teams_on_a_run) {
      Team team = with_width(owner, first + place < p.rows_in_a_run ? owner.width : 0);
      team.row = run + first + place;
      device const X* x_row = x + start(team, p.x);
      device const Y* dy_row = dy + start(team, p.dy);
      device const X* passed_row = d_residual + start(team, p.d_residual);
      device const B* b_row = b + start(team, p.b);
      device const X* next_x = x_row + p.teams_on_a_run * p.x.stride;
      if (held && is_given(p.d_residual)) will_read_row(passed_row, team);
      if (held && is_given(p.dx_b_sums)) will_read_row(b_row, team);
      if (held && first + place + p.teams_on_a_run < p.rows_in_a_run) {
        will_read_row(next_x, team);
        will_read_row(dy_row + p.teams_on_a_run * p.dy.stride, team);
      }

      Part xs[P::accesses], dys[P::accesses];
      LongSum values = empty_sum();
      EACH_SLOT_WITH(s, team, P, followed_by(dy_row)) {
        EACH_ACCESS(k, s, P) {
          xs[k] = load(x_row, part(s, k));
          if (held) dys[k] = load(dy_row, part(s, k));
        }
        real sum = splat(0.0f);
        EACH_INSIDE(k, s, P) sum = plus_all(sum, xs[k]);
        add_turn(values, sum, held);
      }
      const float rough = team_sum(values, team, scratch) * share;

      LongSum rests = empty_sum(), squares = empty_sum(), gs = empty_sum(), products = empty_sum();
      EACH_SLOT(s, team, P) {
        real sum = splat(0.0f), square = sum, g_sum = sum, product = sum;
        EACH_INSIDE(k, s, P) {
          const Slot<Part> at = inside(s, k);
          const Part d = xs[k] = centred(held ? xs[k] : load(x_row, at), rough, at);
          const Part g = before_scaling(held ? dys[k] : load(dy_row, at), weight, scale, p, at);
          sum = plus_all(sum, d);
          square = plus_products(square, d, d);
          g_sum = plus_all(g_sum, g);
          product = plus_products(product, g, d);
        }
        add_turn(rests, sum, held);
        add_turn(squares, square, held);
        add_turn(gs, g_sum, held);
        add_turn(products, product, held);
      }
      float sums[4] = {total_of(rests), total_of(squares), total_of(gs), total_of(products)};
      each_across_team<Plus, 4>(sums, team, scratch + SCRATCH_FLOATS);
      const float rest = sums[0] * share, mean_g = sums[2] * share;
      const float r = inverse_spread(sums[1] * share, rest, p.eps);
      const float mean_g_n = (sums[3] * share - rest * mean_g) * r;

      EACH_SLOT_WITH(s, team, P, followed_by(next_x)) {
        EACH_INSIDE(k, s, P) {
          const Slot<Part> at = inside(s, k);
          const Part passed = load_if(is_given(p.d_residual), passed_row, part(s, k));
          const Part branch = load_if(is_given(p.dx_b_sums), b_row, part(s, k));
          const Part n = ((held ? xs[k] : load(x_row, at) - rough) - rest) * r;
          const Part given = held ? dys[k] : load(dy_row, at);
          const Part g = before_scaling(given, weight, scale, p, at);
          const Part d = mad(mad(n, -mean_g_n, g - mean_g), r, passed);
          if (is_given(p.db)) store(db + start(team, p.db), at, d * load(gate, at));
          if (is_given(p.dx)) store(dx + start(team, p.dx), at, d);
          if (held) {
            dy_n[k] = mad(given, n, dy_n[k]);
            dy_1[k] = dy_1[k] + given;
            dx_b[k] = mad(d, branch, dx_b[k]);
          } else {
            if (is_given(p.dy_n_sums)) add_row(dy_n_sums, at, given * n, first == 0);
            if (is_given(p.dy_sums)) add_row(dy_sums, at, given, first == 0);
            if (is_given(p.dx_b_sums)) add_row(dx_b_sums, at, d * branch, first == 0);
          }
        }
      }
    }
    if (!held) continue;
    EACH(k, P::accesses) {
      const Slot<Part> s = part(first_slot<P>(owner), k);
      if (is_given(p.dy_n_sums)) store(dy_n_sums, s, dy_n[k]);
      if (is_given(p.dy_sums)) store(dy_sums, s, dy_1[k]);
      if (is_given(p.dx_b_sums)) store(dx_b_sums, s, dx_b[k]);
    }
  }
}

// clang-format off
// variants: layer_norm<X, H, W, Y> for H in halves; X in H float; W in H float; Y in H float
// variants: layer_norm<float, float, float, Y> for Y in floats
// variants: layer_norm_backward<X, H, W, Y> for H in halves; X in H float; W in H float; Y in H float
// variants: layer_norm_backward<float, float, float, Y> for Y in floats
