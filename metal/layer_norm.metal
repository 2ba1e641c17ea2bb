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
  return load_if(is_given(operand), row, s) + (is_given(operand) ? 0.0f : 1.0f);
}

// x - mean, and zero past the row's end.
template <typename P>
INLINE P centred(P x, float mean, Slot<P> s) {
  return s.whole ? x - mean : padded(x - mean, s, 0.0f);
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
  typedef Unrolled<PackOf<X>, LAYER_NORM_ELEMENTS> P;
  threadgroup float scratch[3 * SCRATCH_FLOATS];
  const Team team = summing(team_of(p.rows, group, tid));
  const bool add = is_given(p.b);
  a += start(team, p.a);
  b = optional_row(b, p.b, team);
  gate = row_of(gate, p.gate, team.row);
  residual = optional_row(residual, p.residual, team);
  y += start(team, p.y);
  device const X* row = add ? residual : a;

  P x;
  LongSum values = empty_sum();
  EACH_SLOT(s, team, P) {
    x = load(a, s);
    const P branch = load_if(add, b, s), factor = load_or_one(gate, p.gate.rows, s);
    // Where absent loads are masked, a branch here would keep them waiting for each other.
    if (add || MASKS_ABSENT_LOADS) x = rounded<X>(x + factor * branch);
    if (add) store(residual, s, x);
    add_dot(values, x, filled<P>(1.0f), s);
  }
  const float rough = team_sum(values, team, scratch) / float(team.width);

  LongSum rests = empty_sum(), squares = empty_sum();
  EACH_SLOT_WITH(s, team, P, followed_by(y)) {
    x = centred(takes_one_turn<P>(team) ? x : load(row, s), rough, s);
    add_dot(rests, x, filled<P>(1.0f), s);
    add_dot(squares, x, x, s);
  }
  float sums[2] = {total_of(rests), total_of(squares)};
  each_across_team<Plus, 2>(sums, team, scratch + SCRATCH_FLOATS);
  const float rest = sums[0] / float(team.width);
  const float r = inverse_spread(sums[1] / float(team.width), rest, p.eps);

  scale = row_of(scale, p.scale, team.row);
  shift = row_of(shift, p.shift, team.row);
  const bool affine = is_given(p.weight) || is_given(p.bias);
  const bool modulated = is_given(p.scale.rows) || is_given(p.shift.rows);
  EACH_SLOT_WITH(s, team, P, followed_by(a + p.a.stride, b + p.b.stride)) {
    x = ((takes_one_turn<P>(team) ? x : load(row, s) - rough) - rest) * r;
    if (affine) x = mad(x, load_or_one(weight, p.weight, s), load_if(is_given(p.bias), bias, s));
    if (modulated) {
      x = mad(x, load_if(is_given(p.scale.rows), scale, s) + 1.0f,
              load_if(is_given(p.shift.rows), shift, s));
    }
    store(y, s, x);
  }
}

// The gradient of n(x), given dy.
template <typename P, typename W>
INLINE P before_scaling(P dy,
                        device const W* weight,
                        device const W* scale,
                        constant LayerNormBackwardParams& p,
                        Slot<P> s) {
  return dy * load_or_one(weight, p.weight, s) * (load_if(is_given(p.scale.rows), scale, s) + 1.0f);
}

// Adds to a team's sum over its rows: to access k of `sum` if that is `held`, or else in memory.
template <typename P, typename Part>
INLINE void
add_up(thread P& sum, int k, Part term, bool held, bool first, device float* row, Slot<Part> s) {
  if (held) set_part(sum, k, part(sum, k) + term);
  if (!held) store(row, s, load_if(!first, row, s) + term);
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
  typedef Unrolled<PackOf<X, Y>, LAYER_NORM_BACKWARD_ELEMENTS, 1> P;
  typedef Pack<P::access_reals> Part;
  // For two steps, in turn. The barrier in each makes it safe to overwrite the other's part.
  threadgroup float scratch[5 * SCRATCH_FLOATS];
  const Team owner = summing(team_of(p.rows, group, tid));
  // If so, x and dy stay in registers between the loops, and the sums from one row to the next.
  const bool held = takes_one_turn<P>(owner);
  const uint64_t run = uint(owner.row) / p.teams_on_a_run * p.rows_in_a_run;
  const uint place = uint(owner.row) % p.teams_on_a_run;
  gate = row_of(gate, p.gate, run);
  scale = row_of(scale, p.scale, run);
  dy_n_sums = optional_row(dy_n_sums, p.dy_n_sums, owner);
  dy_sums = optional_row(dy_sums, p.dy_sums, owner);
  dx_b_sums = optional_row(dx_b_sums, p.dx_b_sums, owner);

  P xs, dys, dy_n = filled<P>(0.0f), dy_1 = dy_n, dx_b = dy_n;
  for (uint64_t first = 0; first < p.rows_in_a_run; first += p.teams_on_a_run) {
    Team team = with_width(owner, first + place < p.rows_in_a_run ? owner.width : 0);
    team.row = run + first + place;
    const float count = float(owner.width);
    device const X* x_row = x + start(team, p.x);
    device const Y* dy_row = dy + start(team, p.dy);

    LongSum values = empty_sum();
    EACH_SLOT(s, team, P) {
      xs = load(x_row, s);
      if (held) dys = load(dy_row, s);
      add_dot(values, xs, filled<P>(1.0f), s);
    }
    const float rough = team_sum(values, team, scratch) / count;

    LongSum rests = empty_sum(), squares = empty_sum(), gs = empty_sum(), products = empty_sum();
    EACH_SLOT(s, team, P) {
      if (!held) dys = load(dy_row, s);
      xs = centred(held ? xs : load(x_row, s), rough, s);
      const P g = before_scaling(dys, weight, scale, p, s);
      add_dot(rests, xs, filled<P>(1.0f), s);
      add_dot(squares, xs, xs, s);
      add_dot(gs, g, filled<P>(1.0f), s);
      add_dot(products, g, xs, s);
    }
    float sums[4] = {total_of(rests), total_of(squares), total_of(gs), total_of(products)};
    each_across_team<Plus, 4>(sums, team, scratch + SCRATCH_FLOATS);
    const float rest = sums[0] / count, mean_g = sums[2] / count;
    const float r = inverse_spread(sums[1] / count, rest, p.eps);
    const float mean_g_n = (sums[3] / count - rest * mean_g) * r;

    EACH_SLOT(all, team, P) {
      if (!held) {
        xs = load(x_row, all) - rough;
        dys = load(dy_row, all);
      }
      const P passed = load_if(is_given(p.d_residual), d_residual + start(team, p.d_residual), all);
      const P branch = load_if(is_given(p.dx_b_sums), b + start(team, p.b), all);
      EACH_ACCESS(k, all, P) {
        const Slot<Part> s = part(all, k);
        const Part n = (part(xs, k) - rest) * r, given = part(dys, k);
        const Part g = before_scaling(given, weight, scale, p, s);
        const Part d = mad(mad(n, -mean_g_n, g - mean_g), r, part(passed, k));
        if (is_given(p.dx)) store(dx + start(team, p.dx), s, d);
        if (is_given(p.db)) store(db + start(team, p.db), s, d * load(gate, s));
        if (is_given(p.dy_n_sums)) add_up(dy_n, k, given * n, held, first == 0, dy_n_sums, s);
        if (is_given(p.dy_sums)) add_up(dy_1, k, given, held, first == 0, dy_sums, s);
        if (is_given(p.dx_b_sums))
          add_up(dx_b, k, d * part(branch, k), held, first == 0, dx_b_sums, s);
      }
    }
  }
  if (!held) return;
  const Slot<P> s = first_slot<P>(owner);
  if (is_given(p.dy_n_sums)) store(dy_n_sums, s, dy_n);
  if (is_given(p.dy_sums)) store(dy_sums, s, dy_1);
  if (is_given(p.dx_b_sums)) store(dx_b_sums, s, dx_b);
}

// clang-format off
// variants: layer_norm<X, H, W, Y> for H in halves; X in H float; W in H float; Y in H float
// variants: layer_norm<float, float, float, Y> for Y in floats
// variants: layer_norm_backward<X, H, W, Y> for H in halves; X in H float; W in H float; Y in H float
// variants: layer_norm_backward<float, float, float, Y> for Y in floats
