// Cross entropy. exp(x - largest) is computed as exp2((x - largest) * log2(e)).
#include "maths.h"
#include "report.h"
#include "team.h"

#include "params/loss.h"

struct PowerOfTwo {
  static INLINE real value(real x) { return power_of_two(x); }
};

// Whether a row has a loss and a gradient. A target that is no class has neither: a GPU reports it
// late, and training goes on until then.
INLINE bool counts(int64_t target, constant Classes& classes) {
  return target != classes.ignore_index && target >= 0 && target < classes.count;
}

// loss = logsumexp(logits) - logits[target], in one pass. `statistics` gets each row's largest
// logit and the log2 of its sum. The columns may come in several launches, in order; until the
// last, `losses` holds the target's logit.
template <typename T, typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void row_losses(
    device const T* logits [[buffer(0)]],
    device const I* targets [[buffer(1)]],
    device float* losses [[buffer(2)]],
    device float* statistics [[buffer(3)]],
    constant RowLossesParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<T>, LOSS_ELEMENTS> P;
  threadgroup float scratch[2 * SCRATCH_FLOATS];
  const Team team = summing(team_of(p.rows, group, tid));
  logits += start(team, p.logits);

  // Each thread keeps its largest logit so far, and rescales its sum when that changes.
  real largest = splat(LOWEST), sum = splat(0.0f);
  EACH_MASKED_SLOT(s, team, P) {
    const P x = padded(load(logits, s), s, -INFINITY);
    const real before = largest;
    EACH(i, P::reals) largest = max(largest, x.v[i]);
    real recent = splat(0.0f);
    EACH(i, P::reals) recent += power_of_two((x.v[i] - largest) * LOG2_E);
    sum = fma(sum, power_of_two((before - largest) * LOG2_E), recent);
  }
  float top = across_team<Larger>(max_of(largest), team, scratch);
  const float own = sum_of(sum * power_of_two((largest - top) * LOG2_E));
  float total = across_team<Plus>(own, team, scratch + SCRATCH_FLOATS);
  if (!is_leader(team)) return;

  if (p.first_column > 0) {
    const float earlier_top = statistics[2 * team.row], both = max(top, earlier_top);
    const float earlier = (earlier_top - both) * LOG2_E + statistics[2 * team.row + 1];
    total =
        first_of(total * power_of_two(splat((top - both) * LOG2_E)) + power_of_two(splat(earlier)));
    top = both;
  }
  const float log2_sum = first_of(precise::log2(splat(total)));
  const int64_t target = targets[team.row], column = target - p.first_column;
  float loss = 0.0f;
  if (counts(target, p.classes) && column < int64_t(team.width)) {
    loss = column < 0 ? losses[team.row] : load_one(logits + column);
    if (p.first_column + team.width == p.classes.count) loss = (top - loss) + log2_sum * LN_2;
  }
  losses[team.row] = loss;
  statistics[2 * team.row] = top;
  statistics[2 * team.row + 1] = log2_sum;
}

// The sum or the mean of the losses, and what it was divided by. One team takes them all, and
// reports a target that is neither a class nor ignored.
template <typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void total_loss(
    device const float* losses [[buffer(0)]],
    device const I* targets [[buffer(1)]],
    device float* loss [[buffer(2)]],
    device float* divisor [[buffer(3)]],
    device Report* report [[buffer(4)]],
    constant TotalLossParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<float> P;
  threadgroup float scratch[3 * SCRATCH_FLOATS];
  const Team team = summing(team_of(p.rows, group, tid));
  LongSum sum = empty_sum();
  EACH_SLOT(s, team, P) add_dot(sum, load(losses, s), filled<P>(1.0f), s);
  uint counted = 0;
  int64_t bad = p.classes.ignore_index; // until this thread meets a bad target
  for (uint i = team.rank; i < team.width; i += team.size) {
    const int64_t target = targets[i];
    counted += counts(target, p.classes);
    if (!counts(target, p.classes) && bad == p.classes.ignore_index) bad = target;
  }
  const float total = team_sum(sum, team, scratch);
  const float count = across_team<Plus>(float(counted), team, scratch + SCRATCH_FLOATS);
  // Only one thread may report: the first of those that met a bad target.
  const float claim = bad == p.classes.ignore_index ? 0.0f : float(team.size - team.rank);
  const float best_claim = across_team<Larger>(claim, team, scratch + 2 * SCRATCH_FLOATS);
  if (claim > 0.0f && claim == best_claim) complain(report, p.complaint, bad);
  if (tid > 0) return;
  // The mean of no rows is NaN, as torch's is, but bad targets must not make it so.
  const float rows = best_claim > 0.0f ? max(count, 1.0f) : count;
  *divisor = p.mean ? rows : 1.0f;
  *loss = p.mean ? total / rows : total;
}

// d_logits = (softmax(logits) - onehot(target)) * d_loss, for some of the columns. Without
// `logits` it works in place, since Metal does not let two buffer arguments overlap.
template <typename T, typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void loss_backward(
    device const T* logits [[buffer(0)]],
    device T* d_logits [[buffer(1)]],
    device const float* d_loss [[buffer(2)]],
    device const I* targets [[buffer(3)]],
    device const float* statistics [[buffer(4)]],
    constant LossBackwardParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<T>, MAP_ELEMENTS> P;
  const Team team = team_of(p.rows, group, tid);
  d_logits += start(team, p.d_logits);
  logits = is_given(p.logits) ? logits + start(team, p.logits) : d_logits;
  const int64_t target = targets[team.row];
  const bool counted = counts(target, p.classes);
  const int64_t in_piece = (counted ? target : -1) - p.first_column - int64_t(team.column);
  const int column = in_piece >= 0 && in_piece < int64_t(team.width) ? int(in_piece) : -1;
  const float top = statistics[2 * team.row], log2_sum = statistics[2 * team.row + 1];
  const float scale = d_loss[team.row * p.d_loss.stride];
  EACH_SLOT(s, team, P) {
    const P softmax = apply<PowerOfTwo>((load(logits, s) - top) * LOG2_E - log2_sum);
    const P gradient = (softmax - one_at(column, s)) * scale;
    store(d_logits, s, counted ? gradient : filled<P>(0.0f));
  }
}

// variants: row_losses<T, I> for T in floats; I in int int64_t
// variants: total_loss<I> for I in int int64_t
// variants: loss_backward<T, I> for T in floats; I in int int64_t
