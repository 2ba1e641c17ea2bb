// The norm and rotation of one head by a team, for every kernel that has RoPE inside.
//
// With a head's rotating channels cut in halves: y1 = x1 cos1 - x2 sin1, y2 = x2 cos2 + x1 sin2.
// Backward is the transpose, which has -sin2 for sin1 and -sin1 for sin2.
#pragma once
#include "norm.h"

#include "params/rope.h"

// What a team's row is.
struct HeadIndex {
  uint batch;
  uint token;
  uint head; // counting those of q first
};

INLINE HeadIndex head_index(Team team, constant RopeParams& p) {
  const uint position = uint(team.row) / p.heads;
  return {position / p.tokens, position % p.tokens, uint(team.row) % p.heads};
}

INLINE int64_t offset_of(constant AngleStrides& strides, HeadIndex at) {
  return at.batch * strides.batch + at.token * strides.token;
}

template <typename X, typename W, typename Y>
struct Head {
  device const X* x;
  device const W* weight;
  device const Y* cosines;
  device const Y* sines;
  bool plain; // only to be copied
};

// All that a thread reads for one slot of each half.
template <typename P>
struct Halves {
  P x[2];
  P weight[2];
  P cosine[2];
  P sine[2];
};

template <typename P, typename X, typename W, typename Y>
INLINE Halves<P> load_halves(Head<X, W, Y> head, Slot<P> s, constant RopeParams& p) {
  Halves<P> h;
  EACH(i, 2) {
    h.x[i] = load(head.x + i * p.pairs, s);
    h.weight[i] = load_weight(head.weight + i * p.pairs, s, p.norm);
    h.cosine[i] = load(head.cosines + i * p.pairs, s);
    h.sine[i] = load(head.sines + (p.backward ? 1 - i : i) * p.pairs, s);
  }
  return h;
}

// The whole threadgroup must call it. A kernel that is bound by latency passes `first`, this
// thread's first slot, loaded ahead so that it need not wait for the norm's sum.
template <bool HasFirst, typename P, typename X, typename W, typename Y>
INLINE void rotate_head(device Y* y,
                        Head<X, W, Y> head,
                        Halves<P> first,
                        Team team,
                        threadgroup float* scratch,
                        constant RopeParams& p) {
  float scale = 1.0f;
  if (p.normalise) {
    typedef Pack<P::access_reals, 2> Twice;
    LongSum squares = empty_sum();
    EACH_SLOT(s, summing(team), Twice) {
      const Twice xs = load(head.x, s);
      add_dot(squares, xs, xs, s);
    }
    scale = inverse_rms(team_sum(squares, team, scratch), team.width, p.norm);
  }
  if (team.width == 0) return;

  const bool normalise = p.normalise && !head.plain;
  const Team rotating = with_width(team, p.pairs);
  const float sign = p.backward ? -1.0f : 1.0f;
  EACH_SLOT(s, rotating, P) {
    Halves<P> h = HasFirst && takes_one_turn<P>(rotating) ? first : load_halves(head, s, p);
    if (normalise) {
      EACH(i, 2) h.x[i] = rounded<Y>(weighted<X>(h.x[i] * scale, h.weight[i], p.norm));
    }
    EACH(i, 2) {
      const P turned = mad(h.x[1 - i], h.sine[i] * (i ? sign : -sign), h.x[i] * h.cosine[i]);
      store(y + i * p.pairs, s, head.plain ? h.x[i] : turned);
    }
  }
  // The channels after the rotating ones only go through the norm.
  const uint rest = 2 * p.pairs;
  const Team passing = with_width(team, team.width - rest);
  EACH_SLOT(s, passing, P) {
    P x = load(head.x + rest, s);
    if (normalise) x = rounded<Y>(normalised<X>(x, scale, head.weight + rest, s, p.norm));
    store(y + rest, s, x);
  }
}
