// A depthwise causal convolution over tokens, whose channels are contiguous. `starts`, if given,
// marks the tokens at which a new sequence starts, and no sum reaches across one.
#include "activations.h"
#include "tile.h"

#include "params/conv.h"

// How many tokens a sum has, with its own.
INLINE uint reach_of(device const uchar* starts, uint token, constant ConvParams& p) {
  if (token >= p.tokens) return 0;
  const uint most = min(p.taps, p.backward ? p.tokens - token : token + 1);
  uint reach = is_given(p.starts) ? 1 : most;
  while (reach < most && !starts[p.backward ? token + reach : token + 1 - reach]) ++reach;
  return reach;
}

// y = f(bias + the sum of weights[taps - 1 - lag] * x[token - lag]), where f is SiLU or nothing.
// With `grad`, y is instead the gradient of that sum.
template <typename X, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void convolve(
    device const X* x [[buffer(0)]],
    device const X* grad [[buffer(1)]],
    device const float* bias [[buffer(2)]],
    device const uchar* starts [[buffer(3)]],
    device const float* weights [[buffer(4)]],
    device Y* y [[buffer(5)]],
    constant ConvParams& p [[buffer(6)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<X, Y>, 1, 2> P;
  const Team team = team_of(p.rows, group, tid);
  const uint blocks = (p.tokens + CONV_TOKENS - 1) / CONV_TOKENS;
  const uint batch = uint(team.row) / blocks, first = uint(team.row) % blocks * CONV_TOKENS;
  const int64_t step = p.backward ? p.x.token : -p.x.token;
  x += batch * p.x.batch + first * p.x.token + team.column;
  grad += batch * p.grad.batch + first * p.grad.token + team.column;
  y += (uint64_t(batch) * p.tokens + first) * p.rows.width + team.column;
  uint reach[CONV_TOKENS];
  EACH(i, CONV_TOKENS) reach[i] = reach_of(starts + uint64_t(batch) * p.tokens, first + i, p);

  EACH_MASKED_SLOT(s, team, P) {
    P sums[CONV_TOKENS];
    EACH(i, CONV_TOKENS) sums[i] = i ? sums[0] : load_if(is_given(p.bias), bias + team.column, s);
    for (uint lag = 0; lag < p.taps; ++lag) {
      const P weight = load(weights + (p.taps - 1 - lag) * p.rows.width + team.column, s);
      EACH(i, CONV_TOKENS)
        sums[i] =
            mad(load_if(lag < reach[i], x + (i * p.x.token + lag * step), s), weight, sums[i]);
    }
    IN_TILE(i, CONV_TOKENS) {
      if (reach[i] == 0) continue;
      P result = sums[i];
      if (p.has_grad) {
        const P incoming = load(grad + i * p.grad.token, s);
        result = p.silu ? apply_gradient<Silu>(result, incoming) : incoming;
      } else if (p.silu) {
        result = apply<Silu>(result);
      }
      store(y + i * p.rows.width, s, result);
    }
  }
}

// Each row of `shares` sums slopes[token] * x[token - lag] over SUMMED_TOKENS tokens, for one tap.
// After the taps comes a row for the bias. The host adds them up.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void convolve_weight_gradient(
    device const T* x [[buffer(0)]],
    device const float* slopes [[buffer(1)]],
    device const uchar* starts [[buffer(2)]],
    device float* shares [[buffer(3)]],
    constant ConvParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<T>, 1, 4> P;
  const Team team = team_of(p.rows, group, tid);
  const uint blocks = (p.tokens + SUMMED_TOKENS - 1) / SUMMED_TOKENS;
  const uint tap = uint(team.row) % (p.taps + 1), block = uint(team.row) / (p.taps + 1);
  const uint batch = block / blocks, first = block % blocks * SUMMED_TOKENS;
  const uint lag = p.taps - 1 - tap, end = min(first + SUMMED_TOKENS, p.tokens);
  x += batch * p.x.batch + team.column;
  slopes += batch * p.grad.batch + team.column;
  starts += uint64_t(batch) * p.tokens;

  EACH_MASKED_SLOT(s, team, P) {
    P sum = filled<P>(0.0f);
    for (uint token = first; token < end; ++token) {
      const bool reached = lag < reach_of(starts, token, p);
      const P input = load_if(reached, x + (reached ? token - lag : 0) * p.x.token, s);
      sum = mad(load(slopes + token * p.grad.token, s), input + (tap == p.taps ? 1.0f : 0.0f), sum);
    }
    store(shares + team.row * p.rows.width + team.column, s, sum);
  }
}

// variants: convolve<X, Y> for H in halves; X in H float; Y in H float
// variants: convolve_weight_gradient<T> for T in floats
