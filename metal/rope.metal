// Rotary position embeddings.
#include "norm.h"

#include "params/rope.h"

// With a head's rotating channels cut in halves: y1 = x1 cos1 - x2 sin1, y2 = x2 cos2 + x1 sin2.
// Backward is the transpose, which has -sin2 for sin1 and -sin1 for sin2.
template <typename X, typename W, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void rope(
    device const X* q [[buffer(0)]],
    device const X* k [[buffer(1)]],
    device Y* q_out [[buffer(2)]],
    device Y* k_out [[buffer(3)]],
    device const Y* cosines [[buffer(4)]],
    device const Y* sines [[buffer(5)]],
    device const W* q_weight [[buffer(6)]],
    device const W* k_weight [[buffer(7)]],
    constant RopeParams& p [[buffer(8)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<X, Y> P;
  threadgroup float scratch[SCRATCH_FLOATS];
  const Team team = team_of(p.rows, group, tid);
  const uint position = uint(team.row) / p.heads, any_head = uint(team.row) % p.heads;
  const uint batch = position / p.tokens, token = position % p.tokens;
  const bool is_q = any_head < p.q_heads;
  const uint head = is_q ? any_head : any_head - p.q_heads;
  device const X* x = is_q ? q + offset_of(p.q.input, batch, head, token)
                           : k + offset_of(p.k.input, batch, head, token);
  device Y* y = is_q ? q_out + offset_of(p.q.output, batch, head, token)
                     : k_out + offset_of(p.k.output, batch, head, token);
  device const W* weight = is_q ? q_weight : k_weight;
  cosines += batch * p.cos.batch + token * p.cos.token;
  sines += batch * p.sin.batch + token * p.sin.token;

  float scale = 1.0f;
  if (p.normalise) {
    typedef Pack<P::access_reals, 2> Twice;
    LongSum squares = empty_sum();
    EACH_SLOT(s, summing(team), Twice) {
      const Twice xs = load(x, s);
      add_dot(squares, xs, xs, s);
    }
    scale = inverse_rms(team_sum(squares, team, scratch), team.width, p.norm);
  }
  if (team.width == 0) return;

  const Team rotating = with_width(team, p.pairs);
  const float sign = p.backward ? -1.0f : 1.0f;
  EACH_SLOT(s, rotating, P) {
    P x1 = load(x, s), x2 = load(x + p.pairs, s);
    const P cos1 = load(cosines, s), cos2 = load(cosines + p.pairs, s);
    const P sin1 = load(sines + (p.backward ? p.pairs : 0), s) * -sign;
    const P sin2 = load(sines + (p.backward ? 0 : p.pairs), s) * sign;
    if (p.normalise) {
      x1 = rounded<Y>(normalised<X>(x1, scale, weight, s, p.norm));
      x2 = rounded<Y>(normalised<X>(x2, scale, weight + p.pairs, s, p.norm));
    }
    store(y, s, mad(x2, sin1, x1 * cos1));
    store(y + p.pairs, s, mad(x1, sin2, x2 * cos2));
  }
  // The channels after the rotating ones only go through the norm.
  const Team passing = with_width(team, team.width - 2 * p.pairs);
  EACH_SLOT(s, passing, P) {
    P rest = load(x + 2 * p.pairs, s);
    if (p.normalise) rest = rounded<Y>(normalised<X>(rest, scale, weight + 2 * p.pairs, s, p.norm));
    store(y + 2 * p.pairs, s, rest);
  }
}

// variants: rope<X, W, Y> for X in floats; W in X float; Y in X float
