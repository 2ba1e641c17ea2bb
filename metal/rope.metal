// Rotary position embeddings.
#include "rotation.h"

// The optional norm and the rotation of each head of q and k. lib/rotation.h has the formula.
template <bool Interleaved, typename X, typename W, typename C, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void rope(
    device const X* q [[buffer(0)]],
    device const X* k [[buffer(1)]],
    device Y* q_out [[buffer(2)]],
    device Y* k_out [[buffer(3)]],
    device const C* cosines [[buffer(4)]],
    device const C* sines [[buffer(5)]],
    device const W* q_weight [[buffer(6)]],
    device const W* k_weight [[buffer(7)]],
    constant RopeParams& p [[buffer(8)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[SCRATCH_FLOATS];
  const Team team = team_of(p.rows, group, tid);
  const HeadIndex at = head_index(team, p);
  const bool is_q = at.head < p.q_heads;
  const uint head = is_q ? at.head : at.head - p.q_heads;
  device const X* x = is_q ? q + offset_of(p.q.input, at.batch, head, at.token)
                           : k + offset_of(p.k.input, at.batch, head, at.token);
  device Y* y = is_q ? q_out + offset_of(p.q.output, at.batch, head, at.token)
                     : k_out + offset_of(p.k.output, at.batch, head, at.token);
  const Head<X, W, C> source = {x, is_q ? q_weight : k_weight, cosines + offset_of(p.cos, at),
                                sines + offset_of(p.sin, at), false};
  rotate_head<Interleaved, false>(y, source, Halves<PackOf<X, C>>(), team, scratch, p);
}

// scale * cos(position * frequency) and the same of sin, in both halves of a token's row.
template <typename F, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void rope_angles(
    device const int64_t* positions [[buffer(0)]],
    device const F* frequencies [[buffer(1)]],
    device Y* cosines [[buffer(2)]],
    device Y* sines [[buffer(3)]],
    constant AnglesParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<F, Y> P;
  const Team team = team_of(p.rows, group, tid);
  const HeadIndex at = {uint(team.row) / p.tokens, uint(team.row) % p.tokens, 0};
  const int64_t position = positions[offset_of(p.positions, at)];
  const uint64_t first = team.row * 2 * p.rows.width + team.column;
  EACH_MASKED_SLOT(s, team, P) {
    const P angle = load(frequencies + team.column, s) * float(position);
    P cosine, sine;
    EACH(i, P::reals) {
      cosine.v[i] = precise::cos(angle.v[i]) * p.scale;
      sine.v[i] = precise::sin(angle.v[i]) * p.scale;
    }
    EACH(i, 2) {
      store(cosines + first + i * p.rows.width, s, cosine);
      store(sines + first + i * p.rows.width, s, sine);
    }
  }
}

// variants: rope<false, X, W, C, Y> for X in floats; W in X float; C in X float; Y in X C
// variants: rope<true, X, float, C, Y> for X in floats; C in X float; Y in X C
// variants: rope_angles<F, Y> for F in floats; Y in floats
