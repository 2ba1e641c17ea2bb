// Cross entropy and log-probabilities, of the scores z that params/loss.h defines.
// exp(z - largest) is computed as exp2((z - largest) * log2(e)).
#include "maths.h"
#include "report.h"
#include "team.h"

#include "params/loss.h"

// Whether a row has a loss and a gradient. A target that is no class has neither: a GPU reports it
// late, and training goes on until then.
INLINE bool counts(int64_t target, Classes classes) {
  return target != classes.ignore_index && target >= 0 && target < classes.count;
}

// A plain loss has no option but class weights. Its variants are compiled without the others, which
// would double a GPU's registers.
template <bool Plain>
INLINE Objective known_to_be(Objective o) {
  if (!Plain) return o;
  o.changes_logits = o.capped = o.log_probs = 0;
  o.smoothing = o.z_loss = 0.0f;
  return o;
}

// A score, before its factor.
INLINE real unscaled(real x, Objective o) {
  return o.capped ? maths::tanh(x * o.cap_scale) : x;
}

template <typename P>
INLINE P each_unscaled(P x, Objective o) {
  if (o.capped) {
    EACH(i, P::reals) x.v[i] = unscaled(x.v[i], o);
  }
  return x;
}

// top - z, kept finite so that a weight of zero cancels it.
INLINE real finite_gap(real top, real z) {
  return min(top - z, splat(-LOWEST));
}

INLINE float log_sum_exp(device const float* known) {
  return known[TOP] + known[LOG2_SUM] * LN_2;
}

// Sums over some of a row's scores.
struct Sums {
  real top;    // the largest
  real sum;    // of exp(z - top)
  real spread; // as SPREAD, but with exp(z - top) for the softmax
  real mass;   // as MASS
};

// Refers `spread` to a larger top. Returns the factor that does the same for `sum`.
INLINE real raise_top(thread Sums& r, real top, Objective o) {
  const real shrink = power_of_two((r.top - top) * LOG2_E);
  if (o.log_probs) r.spread = fma(r.sum * shrink, finite_gap(top, r.top), r.spread * shrink);
  if (o.smoothing > 0.0f) r.spread = fma(r.mass, finite_gap(top, r.top), r.spread);
  r.top = top;
  return shrink;
}

template <typename P>
INLINE void add_scores(
    thread Sums& r, P z, device const float* class_weights, Slot<P> s, Objective o) {
  real top = r.top, recent = splat(0.0f), spread = splat(0.0f), mass = splat(0.0f);
  EACH(i, P::reals) top = max(top, z.v[i]);
  const real shrink = raise_top(r, top, o);
  if (o.log_probs) {
    const P inside = padded(z, s, 0.0f);
    EACH(i, P::reals) {
      const real gap = finite_gap(top, z.v[i]), weight = power_of_two((z.v[i] - top) * LOG2_E);
      recent += weight;
      spread = fma(weight, gap, spread);
      mass += inside.v[i];
    }
  } else {
    EACH(i, P::reals) recent += power_of_two((z.v[i] - top) * LOG2_E);
  }
  if (o.smoothing > 0.0f) {
    EACH_ACCESS(k, s, P) {
      typedef Pack<P::access_reals> One;
      const Slot<One> at = part(s, k);
      const One weight = o.weighted ? load(class_weights, at) : padded(filled<One>(1.0f), at, 0.0f);
      One gap;
      EACH(i, One::reals) gap.v[i] = top - z.v[k * One::reals + i];
      spread += dot_of(weight, padded(gap, at, 0.0f));
      EACH(i, One::reals) mass += weight.v[i];
    }
  }
  r.sum = fma(r.sum, shrink, recent);
  r.spread += spread;
  r.mass += mass;
}

// With w the classes' weights, e the smoothing, t the target and L = logsumexp(z), in one pass:
//   loss = (1 - e) w[t] (L - z[t]) + e mean(w (L - z)) + z_loss L^2
// Or z[t] - L, and the entropy. The columns may come in several launches, in order.
template <bool Plain, typename T, typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void row_losses(
    device const T* logits [[buffer(0)]],
    device const float* class_weights [[buffer(1)]],
    device const I* targets [[buffer(2)]],
    device float* losses [[buffer(3)]],
    device float* entropies [[buffer(4)]],
    device float* statistics [[buffer(5)]],
    constant RowLossesParams& p [[buffer(6)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<T>, LOSS_ELEMENTS / (Plain ? 1 : 2)> P;
  threadgroup float scratch[4 * SCRATCH_FLOATS];
  const Objective o = known_to_be<Plain>(p.objective);
  const Team team = summing(team_of(p.rows, group, tid));
  logits += start(team, p.logits);

  // Each thread keeps its largest score so far, and rescales its sums when that changes.
  Sums own = {splat(LOWEST), splat(0.0f), splat(0.0f), splat(0.0f)};
  EACH_MASKED_SLOT(s, team, P) {
    P z = load(logits, s);
    if (o.changes_logits) z = each_unscaled(z, o) * o.factor;
    add_scores(own, padded(z, s, -INFINITY), class_weights + p.first_column, s, o);
  }
  device float* known = statistics + team.row * ROW_STATISTICS;
  const bool resumes = p.first_column > 0 && is_leader(team);
  const float largest = max(max_of(own.top), resumes ? known[TOP] : LOWEST);
  const float top = across_team<Larger>(largest, team, scratch);
  const real shrink = raise_top(own, splat(top), o);
  float sums[3] = {sum_of(own.sum * shrink), sum_of(own.spread), sum_of(own.mass)};
  each_across_team<Plus, 3>(sums, team, scratch + SCRATCH_FLOATS);
  if (!is_leader(team)) return;

  if (resumes) {
    const real sum = power_of_two(splat(known[LOG2_SUM]));
    const real spread = known[SPREAD] * (o.log_probs ? sum : splat(1.0f));
    Sums earlier = {splat(known[TOP]), sum, spread, splat(known[MASS])};
    sums[0] += first_of(sum * raise_top(earlier, splat(top), o));
    sums[1] += first_of(earlier.spread);
    sums[2] += known[MASS];
  }
  const int64_t target = targets[team.row], column = target - p.first_column;
  const bool counted = counts(target, o.classes);
  if (counted && column >= 0 && column < int64_t(team.width)) {
    known[CHOSEN] = first_of(unscaled(splat(load_one(logits + column)), o)) * o.factor;
  } else if (!resumes) {
    known[CHOSEN] = 0.0f;
  }
  known[TOP] = top;
  known[LOG2_SUM] = first_of(precise::log2(splat(sums[0])));
  known[SPREAD] = o.log_probs && sums[0] > 0.0f ? sums[1] / sums[0] : sums[1];
  known[MASS] = sums[2];

  const float log_sum = known[LOG2_SUM] * LN_2;
  float loss = (top - known[CHOSEN]) + log_sum;
  if (o.weighted && counted) loss *= class_weights[target];
  if (o.smoothing > 0.0f) {
    const float even = (sums[1] + sums[2] * log_sum) / float(o.classes.count);
    loss = (1.0f - o.smoothing) * loss + o.smoothing * even;
  }
  if (o.z_loss > 0.0f) loss += o.z_loss * log_sum_exp(known) * log_sum_exp(known);
  losses[team.row] = !counted ? 0.0f : o.log_probs ? -loss : loss;
  if (o.log_probs) entropies[team.row] = counted ? known[SPREAD] + log_sum : 0.0f;
}

// Kahan's sum, for a thread that may add up millions of numbers one by one.
struct Compensated {
  float sum;
  float lost;
};

INLINE void add(thread Compensated& c, float x) {
  const float term = x - c.lost, sum = c.sum + term;
  c.lost = (sum - c.sum) - term;
  c.sum = sum;
}

// The sum or the mean of the losses and of the z-losses, which `losses` leaves out, and what each
// of the two was divided by. One team takes them all, and reports a target that is neither a class
// nor ignored.
template <typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void total_loss(
    device const float* losses [[buffer(0)]],
    device const I* targets [[buffer(1)]],
    device const float* class_weights [[buffer(2)]],
    device const float* statistics [[buffer(3)]],
    device float* loss [[buffer(4)]],
    device float* divisors [[buffer(5)]],
    device Report* report [[buffer(6)]],
    constant TotalLossParams& p [[buffer(7)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<float> P;
  threadgroup float scratch[5 * SCRATCH_FLOATS];
  constant Objective& o = p.objective;
  const Team team = summing(team_of(p.rows, group, tid));
  LongSum sum = empty_sum();
  EACH_SLOT(s, team, P) add_dot(sum, load(losses, s), filled<P>(1.0f), s);
  uint counted = 0;
  Compensated weights = {}, squares = {};
  int64_t bad = o.classes.ignore_index; // until this thread meets a bad target
  for (uint i = team.rank; i < team.width; i += team.size) {
    const int64_t target = targets[i];
    if (!counts(target, o.classes)) {
      if (bad == o.classes.ignore_index) bad = target;
      continue;
    }
    ++counted;
    if (o.weighted) add(weights, class_weights[target]);
    if (o.z_loss > 0.0f) {
      const float whole = log_sum_exp(statistics + uint64_t(i) * ROW_STATISTICS);
      add(squares, whole * whole);
    }
  }
  const float total = team_sum(sum, team, scratch);
  float sums[3] = {float(counted), o.weighted ? weights.sum : float(counted), squares.sum};
  each_across_team<Plus, 3>(sums, team, scratch + SCRATCH_FLOATS);
  // Only one thread may report: the first of those that met a bad target.
  const float claim = bad == o.classes.ignore_index ? 0.0f : float(team.size - team.rank);
  const float best_claim = across_team<Larger>(claim, team, scratch + 4 * SCRATCH_FLOATS);
  if (claim > 0.0f && claim == best_claim) complain(report, p.complaint, bad);
  if (tid > 0) return;
  // The mean of no rows is NaN, as torch's is, but bad targets must not make it so.
  const bool divides = p.mean && (sums[0] > 0.0f || best_claim == 0.0f);
  divisors[0] = divides ? sums[1] : 1.0f;
  divisors[1] = divides ? sums[0] : 1.0f;
  *loss = divides ? total / sums[1] + o.z_loss * sums[2] / sums[0] : total + o.z_loss * sums[2];
}

// The gradient of `row_losses`, for some of the columns. With P = softmax(z), that of z is
//   own * (P - onehot(target)) + P * (level + slope * (top - z)) - even * w.
// Without `logits` it works in place, since Metal does not let two buffer arguments overlap.
template <bool Plain, typename T, typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void loss_backward(
    device const T* logits [[buffer(0)]],
    device T* d_logits [[buffer(1)]],
    device const float* d_loss [[buffer(2)]],
    device const float* d_second [[buffer(3)]],
    device const float* class_weights [[buffer(4)]],
    device const I* targets [[buffer(5)]],
    device const float* statistics [[buffer(6)]],
    constant LossBackwardParams& p [[buffer(7)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> One;
  typedef Unrolled<One, MAP_ELEMENTS> P;
  const Objective o = known_to_be<Plain>(p.objective);
  const Team team = team_of(p.rows, group, tid);
  d_logits += start(team, p.d_logits);
  logits = is_given(p.logits) ? logits + start(team, p.logits) : d_logits;
  const int64_t target = targets[team.row], first = p.first_column + int64_t(team.column);
  const bool counted = counts(target, o.classes);
  const int64_t in_piece = (counted ? target : -1) - first;
  const int column = in_piece >= 0 && in_piece < int64_t(team.width) ? int(in_piece) : -1;
  device const float* known = statistics + team.row * ROW_STATISTICS;
  const float top = known[TOP], log2_sum = known[LOG2_SUM];
  const float scale = d_loss[team.row * p.d_loss.stride];
  const bool more_terms = !Plain && (is_given(p.d_second) || o.smoothing > 0.0f);
  float own = (o.log_probs ? -scale : scale) * (1.0f - o.smoothing);
  if (o.weighted && counted) own *= class_weights[target];
  float level = 0.0f, slope = 0.0f, even = 0.0f;
  if (more_terms) {
    const float second = is_given(p.d_second) ? d_second[team.row * p.d_second.stride] : 0.0f;
    even = scale * o.smoothing / float(o.classes.count);
    slope = o.log_probs ? second : 0.0f;
    level = o.log_probs ? -second * known[SPREAD]
                        : even * known[MASS] + second * 2.0f * o.z_loss * log_sum_exp(known);
  }
  EACH_SLOT(s, team, P) {
    const P all = load(logits, s);
    EACH_ACCESS(k, s, P) {
      const Slot<One> at = part(s, k);
      One x = part(all, k), z = x, softmax;
      if (o.changes_logits) x = each_unscaled(x, o), z = x * o.factor;
      EACH(i, One::reals) softmax.v[i] = power_of_two((z.v[i] - top) * LOG2_E - log2_sum);
      One gradient = (softmax - one_at(column, at)) * own;
      if (more_terms) {
        EACH(i, One::reals) {
          const real sloped = softmax.v[i] * slope * finite_gap(splat(top), z.v[i]);
          gradient.v[i] += fma(softmax.v[i], level, sloped);
        }
        const bool weighs = o.weighted && o.smoothing > 0.0f;
        gradient = gradient - (weighs ? load(class_weights + first, at) : filled<One>(1.0f)) * even;
      }
      if (o.changes_logits) {
        EACH(i, One::reals) {
          gradient.v[i] *=
              (o.capped ? maths::one_minus_square(x.v[i]) * o.cap_scale : splat(1.0f)) * o.factor;
        }
      }
      store(d_logits, at, counted ? gradient : filled<One>(0.0f));
    }
  }
}

// variants: row_losses<Plain, T, I> for Plain in true false; T in floats; I in int int64_t
// variants: total_loss<I> for I in int int64_t
// variants: loss_backward<Plain, T, I> for Plain in true false; T in floats; I in int int64_t
