// Cross entropy. Exponentials are in base 2, of the distance from the row's largest logit.
#include "index.h"
#include "maths.h"
#include "team.h"

#include "params/loss.h"

struct PowerOfTwo {
  static INLINE real value(real x) { return power_of_two(x); }
};

// loss = logsumexp(logits) - logits[target], in one pass. `statistics` gets each row's largest
// logit and the log2 of its sum. A target outside the row gives NaN.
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
  const bool found = target >= 0 && target < int64_t(team.width);
  const float loss = found ? (top - load_one(logits + target)) + log2_sum * LN_2 : NAN;
  losses[team.row] = target == p.ignore_index ? 0.0f : loss;
  statistics[2 * team.row] = top;
  statistics[2 * team.row + 1] = found ? log2_sum : NAN;
}

// The sum or the mean of the losses, and what it was divided by. One team takes them all.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void total_loss(
    device const T* losses [[buffer(0)]],
    device const int* targets [[buffer(1)]],
    device T* loss [[buffer(2)]],
    device T* divisor [[buffer(3)]],
    constant LossParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  threadgroup float scratch[2 * SCRATCH_FLOATS];
  const Team team = team_of(p.map.rows, group, tid);
  LongSum sum = empty_sum();
  EACH_BLOCK(block, team, P, 1) {
    add_dot(sum, load<P>(losses, ordered_slot<P>(team, block, 0)), filled<P>(1.0f));
  }
  uint counted = 0;
  for (uint i = team.rank; i < team.width; i += team.size) {
    counted += load_index(targets, i, p.wide_targets) != p.ignore_index;
  }
  const float total = team_sum(sum, team, scratch);
  const float count = across_team<Plus>(float(counted), team, scratch + SCRATCH_FLOATS);
  if (tid > 0) return;
  *divisor = p.mean ? count : 1.0f;
  *loss = p.mean ? total / count : total;
}

// d_logits = (softmax(logits) - onehot(target)) * scale, for some of the columns. May be in place.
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
  logits += start(team, p.map.stride[0]);
  d_logits += start(team, p.map.stride[1]);
  const int64_t target = load_index(targets, team.row, p.wide_targets);
  const int64_t in_piece = target - p.first_column - int64_t(team.column);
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
      store(d_logits, s, target == p.ignore_index ? filled<P>(0.0f) : gradient);
    }
  }
}

// variants: row_losses<T> for T in floats
// variants: total_loss<T> for T in float
// variants: loss_backward<T> for T in floats
