// Cross entropy. Exponentials are in base 2, of the distance from the row's largest logit.
#include "index.h"
#include "maths.h"
#include "report.h"
#include "team.h"

#include "params/loss.h"

struct PowerOfTwo {
  static INLINE real value(real x) { return power_of_two(x); }
};

// Other rows have no loss and no gradient. A GPU reports a bad target late, and training goes on
// until then.
INLINE bool counts(int64_t target, constant LossParams& p) {
  return target != p.ignore_index && target >= 0 && target < int64_t(p.classes);
}

// loss = logsumexp(logits) - logits[target], in one pass. `statistics` gets each row's largest
// logit and the log2 of its sum.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void row_losses(
    device const T* logits [[buffer(0)]],
    device const int* targets [[buffer(1)]],
    device float* losses [[buffer(2)]],
    device float* statistics [[buffer(3)]],
    constant LossParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  constexpr int K = SIMD_WIDTH > 1 ? in_flight<P>(LOSS_ELEMENTS) : 4;
  threadgroup float scratch[2 * SCRATCH_FLOATS];
  const Team team = team_of(p.map.rows, group, tid);
  logits += start(team, p.map.stride[0]);

  real largest = splat(LOWEST), sum = splat(0.0f);
  EACH_BLOCK(block, team, P, K) {
    P x[K];
    EACH(k, K) x[k] = load<P>(logits, ordered_slot<P>(team, block, k));
    EACH(k, K) x[k] = padded(x[k], ordered_slot<P>(team, block, k), -INFINITY);
    const real before = largest;
    EACH(k, K)
      EACH(i, P::reals) largest = max(largest, x[k].v[i]);
    real recent = splat(0.0f);
    EACH(k, K)
      EACH(i, P::reals) recent += power_of_two((x[k].v[i] - largest) * LOG2_E);
    sum = fma(sum, power_of_two((before - largest) * LOG2_E), recent);
  }
  const float top = across_team<Larger>(max_of(largest), team, scratch);
  const float own = sum_of(sum * power_of_two((largest - top) * LOG2_E));
  const float total = across_team<Plus>(own, team, scratch + SCRATCH_FLOATS);
  if (team.rank > 0 || team.width == 0) return;

  const float log2_sum = first_of(precise::log2(splat(total)));
  const int64_t target = load_index(targets, team.row, p.wide_targets);
  losses[team.row] = counts(target, p) ? (top - load_one(logits + target)) + log2_sum * LN_2 : 0.0f;
  statistics[2 * team.row] = top;
  statistics[2 * team.row + 1] = log2_sum;
}

// The sum or the mean of the losses, and what it was divided by. One team takes them all, and
// reports a target that is neither a class nor ignored.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void total_loss(
    device const T* losses [[buffer(0)]],
    device const int* targets [[buffer(1)]],
    device T* loss [[buffer(2)]],
    device T* divisor [[buffer(3)]],
    device Report* report [[buffer(4)]],
    constant LossParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  threadgroup float scratch[3 * SCRATCH_FLOATS];
  const Team team = team_of(p.map.rows, group, tid);
  LongSum sum = empty_sum();
  EACH_BLOCK(block, team, P, 1) {
    add_dot(sum, load<P>(losses, ordered_slot<P>(team, block, 0)), filled<P>(1.0f));
  }
  uint counted = 0;
  int64_t bad = p.ignore_index; // until this thread meets a bad target
  for (uint i = team.rank; i < team.width; i += team.size) {
    const int64_t target = load_index(targets, i, p.wide_targets);
    counted += counts(target, p);
    if (!counts(target, p) && bad == p.ignore_index) bad = target;
  }
  const float total = team_sum(sum, team, scratch);
  const float count = across_team<Plus>(float(counted), team, scratch + SCRATCH_FLOATS);
  // Of the threads that met one, the first reports.
  const float claim = bad == p.ignore_index ? 0.0f : float(team.size - team.rank);
  const float best_claim = across_team<Larger>(claim, team, scratch + 2 * SCRATCH_FLOATS);
  if (claim > 0.0f && claim == best_claim) complain(report, p.complaint, bad);
  if (tid > 0) return;
  // The mean of no rows is NaN, as torch's is, but bad targets must not make it so.
  const float rows = best_claim > 0.0f ? max(count, 1.0f) : count;
  *divisor = p.mean ? rows : 1.0f;
  *loss = p.mean ? total / rows : total;
}

// d_logits = (softmax(logits) - onehot(target)) * scale, for some of the columns. Without
// `logits` it works in place, since Metal does not let two buffer arguments overlap.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void loss_backward(
    device const T* logits [[buffer(0)]],
    device T* d_logits [[buffer(1)]],
    device const int* targets [[buffer(2)]],
    device const float* statistics [[buffer(3)]],
    device const uchar* scales [[buffer(4)]],
    constant LossParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  constexpr int K = in_flight<P>(MAP_ELEMENTS);
  const Team team = team_of(p.map.rows, group, tid);
  d_logits += start(team, p.map.stride[1]);
  logits = p.map.stride[0] == ABSENT ? d_logits : logits + start(team, p.map.stride[0]);
  const int64_t target = load_index(targets, team.row, p.wide_targets);
  const int64_t in_piece =
      (counts(target, p) ? target : -1) - p.first_column - int64_t(team.column);
  const int column = in_piece >= 0 && in_piece < int64_t(team.width) ? int(in_piece) : -1;
  const float top = statistics[2 * team.row], log2_sum = statistics[2 * team.row + 1];
  const float scale = row_scalar(scales, p.scale, team.row);
  EACH_BLOCK(block, team, P, K) {
    P x[K];
    EACH(k, K) x[k] = load<P>(logits, slot<P>(team, block, k));
    EACH(k, K) {
      const Slot s = slot<P>(team, block, k);
      const P softmax = apply<PowerOfTwo>((x[k] - top) * LOG2_E - log2_sum);
      const P gradient = (softmax - one_at<P>(column, s)) * scale;
      store(d_logits, s, counts(target, p) ? gradient : filled<P>(0.0f));
    }
  }
}

// variants: row_losses<T> for T in floats
// variants: total_loss<T> for T in float
// variants: loss_backward<T> for T in floats
