// Layer norms: n(x) = (x - mean(x)) * rsqrt(variance(x) + eps) along each row.
//
// The mean is found in two steps, a rough one and then the mean of what that leaves. So nothing
// cancels, however large it is beside the spread.
#include "team.h"

#include "params/layer_norm.h"

template <typename T>
INLINE device const T* row_of(device const T* buffer, constant Repeated& operand, uint64_t row) {
  return buffer + (operand.rows.stride > 0 ? uint(row) / operand.repeat * operand.rows.stride : 0);
}

template <typename T>
INLINE device T* optional_row(device T* buffer, constant Operand& operand, Team team) {
  return buffer + (is_given(operand) ? start(team, operand) : 0);
}

template <typename P, typename T>
INLINE P load_or_one(device const T* row, constant Operand& operand, Slot<P> s) {
  if (!MASKS_ABSENT_LOADS) return is_given(operand) ? load(row, s) : filled<P>(1.0f);
  return load_if(is_given(operand), row, s) + (is_given(operand) ? 0.0f : 1.0f);
}

// EACH_ACCESS, without those that lie past the row's end in the aligned form. They would be a
// quarter of the arithmetic on a row of 3072, of which these kernels have more than memory hides.
#define EACH_INSIDE(k, s, P) \
  EACH_ACCESS(k, s, P)       \
    if (!ALIGNED || s.whole || column_of(s, k) < s.end)

// x - mean, and zero past the row's end. For use in EACH_INSIDE.
template <typename P>
INLINE P centred(P x, float mean, Slot<P> s) {
  x = x - mean;
  if (!ALIGNED && !s.whole) x = padded(x, s, 0.0f);
  return x;
}

// A loop's turn first sums its own terms, so that turns wait for each other only here.
INLINE void add_turn(thread LongSum& sum, real term) {
  sum.recent += term;
  if (++sum.terms % 32 == 0) {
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

INLINE float total_of(LongSum sum) {
  return sum_of(sum.earlier + sum.recent);
}

INLINE float inverse_spread(float mean_square, float mean, float eps) {
  const float variance = mean_square - mean * mean;
  return precise::rsqrt((variance < 0.0f ? 0.0f : variance) + eps);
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
  const Team team = summing(team_of(p.rows, group, tid));
  const bool add = is_given(p.b);
  a += start(team, p.a);
  b = optional_row(b, p.b, team);
  gate = row_of(gate, p.gate, team.row);
  residual = optional_row(residual, p.residual, team);
  y += start(team, p.y);
  device const X* row = add ? residual : a;
  const bool held = takes_one_turn<P>(team);
  const float share = 1.0f / float(team.width);

  Part x[P::accesses];
  LongSum values = empty_sum();
  EACH_SLOT(s, team, P) {
    Part branch[P::accesses];
    EACH_ACCESS(k, s, P) x[k] = load(a, part(s, k));
    EACH_ACCESS(k, s, P) branch[k] = load_if(add, b, part(s, k));
    real sum = splat(0.0f);
    EACH_INSIDE(k, s, P) {
      if (add) {
        x[k] = rounded<X>(x[k] + load_or_one(gate, p.gate.rows, part(s, k)) * branch[k]);
        store(residual, part(s, k), x[k]);
      }
      sum = plus_all(sum, x[k]);
    }
    add_turn(values, sum);
  }
  const float rough = team_sum(values, team, scratch) * share;

  LongSum rests = empty_sum(), squares = empty_sum();
  EACH_SLOT_WITH(s, team, P, followed_by(y)) {
    real sum = splat(0.0f), square = sum;
    EACH_INSIDE(k, s, P) {
      if (!held) x[k] = load(row, part(s, k));
      x[k] = centred(x[k], rough, part(s, k));
      sum = plus_all(sum, x[k]);
      square = plus_products(square, x[k], x[k]);
    }
    add_turn(rests, sum);
    add_turn(squares, square);
  }
  float sums[2] = {total_of(rests), total_of(squares)};
  each_across_team<Plus, 2>(sums, team, scratch + SCRATCH_FLOATS);
  const float rest = sums[0] * share;
  const float r = inverse_spread(sums[1] * share, rest, p.eps);

  scale = row_of(scale, p.scale, team.row);
  shift = row_of(shift, p.shift, team.row);
  const bool affine = is_given(p.weight) || is_given(p.bias);
  const bool modulated = is_given(p.scale.rows) || is_given(p.shift.rows);
  // Prefetching an absent b would be slow, since its address is not mapped.
  device const B* next_b = add ? b + p.b.stride : reinterpret_cast<device const B*>(a);
  EACH_SLOT_WITH(s, team, P, followed_by(a + p.a.stride, next_b)) {
    EACH_INSIDE(k, s, P) {
      if (!held) x[k] = load(row, part(s, k)) - rough;
      x[k] = mad(x[k], r, filled<Part>(-rest * r));
    }
    if (affine) {
      EACH_INSIDE(k, s, P) {
        x[k] = mad(x[k], load_or_one(weight, p.weight, part(s, k)),
                   load_if(is_given(p.bias), bias, part(s, k)));
      }
    }
    if (modulated) {
      EACH_INSIDE(k, s, P) {
        x[k] = mad(x[k], load_if(is_given(p.scale.rows), scale, part(s, k)) + 1.0f,
                   load_if(is_given(p.shift.rows), shift, part(s, k)));
      }
    }
    EACH_ACCESS(k, s, P) store(y, part(s, k), x[k]);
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

// Adds to a team's sum over its rows, which is `held` in registers, or else lies in memory.
template <typename P>
INLINE void add_row(thread P& sum, P term, bool held, bool first, device float* row, Slot<P> s) {
  if (held) sum = sum + term;
  if (!held) store(row, s, load_if(!first, row, s) + term);
}

// Allowing for twice the threads leaves each half the registers, so that two groups share a core.
#define TWO_GROUPS (2 * MAX_THREADS)

// With g the gradient of n(x), and r the inverse spread:
//   dx = r * (g - mean(g) - n(x) * mean(g * n(x))) + d_residual, and db = dx * gate.
// Each team takes many rows of one modulation, and sums their dy * n(x), dy and dx * b into rows of
// its own. The host makes all the other gradients from those.
template <typename X, typename B, typename W, typename Y>
[[max_total_threads_per_threadgroup(TWO_GROUPS)]] kernel void layer_norm_backward(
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
  const Team owner = summing(team_of(p.rows, group, tid));
  // If so, the sums stay in registers from one row to the next. That leaves no room for x and dy,
  // which each loop reads again from the cache.
  const bool held = takes_one_turn<P>(owner);
  const uint64_t run = uint(owner.row) / p.teams_on_a_run * p.rows_in_a_run;
  const uint place = uint(owner.row) % p.teams_on_a_run;
  gate = row_of(gate, p.gate, run);
  scale = row_of(scale, p.scale, run);
  dy_n_sums = optional_row(dy_n_sums, p.dy_n_sums, owner);
  dy_sums = optional_row(dy_sums, p.dy_sums, owner);
  dx_b_sums = optional_row(dx_b_sums, p.dx_b_sums, owner);

  Part dy_n[P::accesses], dy_1[P::accesses], dx_b[P::accesses];
  EACH(k, P::accesses) dy_n[k] = dy_1[k] = dx_b[k] = filled<Part>(0.0f);
  for (uint64_t first = 0; first < p.rows_in_a_run; first += p.teams_on_a_run) {
    Team team = with_width(owner, first + place < p.rows_in_a_run ? owner.width : 0);
    team.row = run + first + place;
    const float count = float(owner.width);
    device const X* x_row = x + start(team, p.x);
    device const Y* dy_row = dy + start(team, p.dy);
    device const X* passed_row = d_residual + start(team, p.d_residual);
    device const B* b_row = b + start(team, p.b);

    // Where the sums are held, this loop also sums dy, so that it waits for both inputs at once.
    LongSum values = empty_sum();
    EACH_SLOT_WITH(all, team, P, followed_by(dy_row)) {
      Part xs[P::accesses], dys[P::accesses];
      EACH_ACCESS(k, all, P) {
        const Slot<Part> s = part(all, k);
        xs[k] = load(x_row, s);
        dys[k] = load_if(held, dy_row, s);
      }
      real sum = splat(0.0f);
      EACH_ACCESS(k, all, P) {
        sum = plus_all(sum, xs[k]);
        dy_1[k] = dy_1[k] + dys[k];
      }
      add_turn(values, sum);
    }
    const float rough = team_sum(values, team, scratch) / count;

    LongSum rests = empty_sum(), squares = empty_sum(), gs = empty_sum(), products = empty_sum();
    EACH_SLOT(all, team, P) {
      real sum = splat(0.0f), square = sum, g_sum = sum, product = sum;
      EACH_INSIDE(k, all, P) {
        const Slot<Part> s = part(all, k);
        const Part d = centred(load(x_row, s), rough, s);
        const Part g = before_scaling(load(dy_row, s), weight, scale, p, s);
        sum = plus_all(sum, d);
        square = plus_products(square, d, d);
        g_sum = plus_all(g_sum, g);
        product = plus_products(product, g, d);
      }
      add_turn(rests, sum);
      add_turn(squares, square);
      add_turn(gs, g_sum);
      add_turn(products, product);
    }
    float sums[4] = {total_of(rests), total_of(squares), total_of(gs), total_of(products)};
    each_across_team<Plus, 4>(sums, team, scratch + SCRATCH_FLOATS);
    const float rest = sums[0] / count, mean_g = sums[2] / count;
    const float r = inverse_spread(sums[1] / count, rest, p.eps);
    const float mean_g_n = (sums[3] / count - rest * mean_g) * r;

    EACH_SLOT_WITH(all, team, P, followed_by(x_row + p.teams_on_a_run * p.x.stride)) {
      Part passed[P::accesses], branch[P::accesses];
      EACH_ACCESS(k, all, P) {
        passed[k] = load_if(is_given(p.d_residual), passed_row, part(all, k));
        branch[k] = load_if(is_given(p.dx_b_sums), b_row, part(all, k));
      }
      EACH_INSIDE(k, all, P) {
        const Slot<Part> s = part(all, k);
        const Part n = (load(x_row, s) - rough - rest) * r, given = load(dy_row, s);
        const Part g = before_scaling(given, weight, scale, p, s);
        const Part d = mad(mad(n, -mean_g_n, g - mean_g), r, passed[k]);
        if (is_given(p.db)) store(db + start(team, p.db), s, d * load(gate, s));
        if (is_given(p.dx)) store(dx + start(team, p.dx), s, d);
        if (is_given(p.dy_n_sums)) add_row(dy_n[k], given * n, held, first == 0, dy_n_sums, s);
        if (is_given(p.dy_sums) && !held) add_row(dy_1[k], given, held, first == 0, dy_sums, s);
        if (is_given(p.dx_b_sums)) add_row(dx_b[k], d * branch[k], held, first == 0, dx_b_sums, s);
      }
    }
  }
  if (!held) return;
  EACH(k, P::accesses) {
    const Slot<Part> s = part(first_slot<P>(owner), k);
    if (is_given(p.dy_n_sums)) store(dy_n_sums, s, dy_n[k]);
    if (is_given(p.dy_sums)) store(dy_sums, s, dy_1[k]);
    if (is_given(p.dx_b_sums)) store(dx_b_sums, s, dx_b[k]);
  }
}

// clang-format off
// variants: layer_norm<X, H, W, Y> for H in halves; X in H float; W in H float; Y in H float
// variants: layer_norm<float, float, float, Y> for Y in floats
// variants: layer_norm_backward<X, H, W, Y> for H in halves; X in H float; W in H float; Y in H float
// variants: layer_norm_backward<float, float, float, Y> for Y in floats
