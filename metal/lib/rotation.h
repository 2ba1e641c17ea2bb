// The norm and rotation of one head by a team, for every kernel that has RoPE inside.
//
// With a head's rotating channels cut in halves: y1 = x1 cos1 - x2 sin1, y2 = x2 cos2 + x1 sin2.
// Interleaved, the halves are the even channels and the odd ones.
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

template <typename X, typename W, typename C>
struct Head {
  device const X* x;
  device const W* weight;
  device const C* cosines;
  device const C* sines;
  bool is_value; // which is not rotated
};

// All that a thread reads for one slot of each half.
template <typename P>
struct Halves {
  P x[2];
  P weight[2];
  P cosine[2];
  P sine[2];
};

// Of an interleaved row: the even and the odd channels of the slot's pairs. P has one access.
template <typename P, typename T>
INLINE void load_pairs(thread P* halves, device const T* row, Slot<P> s) {
  real both[2 * P::reals];
#if ALIGNED
  const uint at = column_of(s, 0);
  EACH(i, 2) {
    read_pack<P::reals>(both + i * P::reals, row + 2 * at + i * P::reals, s.whole || at < s.end);
  }
#else
  EACH(i, 2 * P::reals)
    both[i] = read_real(row, 2 * column_of(s, 0, i / 2) + i % 2 * REAL_WIDTH, 2 * s.end);
#endif
  EACH(i, 2 * P::reals) {
    real x = splat(0.0f);
    EACH(lane, REAL_WIDTH) {
      const int from = (i / 2 * REAL_WIDTH + lane) * 2 + i % 2;
      set_element(x, lane, element(both[from / REAL_WIDTH], from % REAL_WIDTH));
    }
    halves[i % 2].v[i / 2] = x;
  }
}

template <typename P, typename T>
INLINE void store_pairs(device T* row, Slot<P> s, thread const P* halves) {
  real both[2 * P::reals];
  EACH(i, 2 * P::reals) {
    both[i] = splat(0.0f);
    EACH(lane, REAL_WIDTH) {
      const int to = i * REAL_WIDTH + lane;
      set_element(both[i], lane, element(halves[to % 2].v[i / 2], to / 2 % REAL_WIDTH));
    }
  }
#if ALIGNED
  const uint at = column_of(s, 0);
  if (unmasked(s.whole || at < s.end)) {
    EACH(i, 2) write_pack<P::reals>(row + 2 * at + i * P::reals, both + i * P::reals);
  }
#else
  EACH(i, 2 * P::reals)
    write_real(row, 2 * column_of(s, 0, i / 2) + i % 2 * REAL_WIDTH, 2 * s.end, both[i]);
#endif
}

template <bool Interleaved, typename P, typename X, typename W, typename C>
INLINE Halves<P> load_halves(Head<X, W, C> head, Slot<P> s, constant RopeParams& p) {
  Halves<P> h;
  if (!Interleaved) {
    const uint step = p.half_tables ? 0 : p.pairs;
    EACH(i, 2) {
      h.x[i] = load(head.x + i * p.pairs, s);
      h.weight[i] = load_weight(head.weight + i * p.pairs, s, p.norm);
      h.cosine[i] = load(head.cosines + i * step, s);
      h.sine[i] = load(head.sines + (p.backward ? 1 - i : i) * step, s);
    }
    return h;
  }
  load_pairs(h.x, head.x, s);
  EACH(i, 2) h.weight[i] = filled<P>(1.0f);
  if (p.norm.has_weight) load_pairs(h.weight, head.weight, s);
  EACH(i, 2) h.weight[i] = h.weight[i] + p.norm.weight_offset;
  if (p.half_tables) {
    h.cosine[0] = h.cosine[1] = load(head.cosines, s);
    h.sine[0] = h.sine[1] = load(head.sines, s);
  } else {
    P sines[2];
    load_pairs(h.cosine, head.cosines, s);
    load_pairs(sines, head.sines, s);
    EACH(i, 2 * P::reals) {
      h.sine[i % 2].v[i / 2] = p.backward ? sines[1 - i % 2].v[i / 2] : sines[i % 2].v[i / 2];
    }
  }
  return h;
}

// The whole threadgroup must call it. A kernel that is bound by latency passes `first`, this
// thread's first slot, loaded ahead so that it need not wait for the norm's sum.
template <bool Interleaved,
          bool HasFirst,
          typename P,
          typename X,
          typename W,
          typename C,
          typename Y>
INLINE void rotate_head(device Y* y,
                        Head<X, W, C> head,
                        Halves<P> first,
                        Team team,
                        threadgroup float* scratch,
                        constant RopeParams& p) {
  float scale = 1.0f;
  if (p.normalise || p.normalise_values) {
    typedef Pack<P::access_reals, 2> Twice;
    LongSum squares = empty_sum();
    EACH_SLOT(s, summing(team), Twice) {
      const Twice xs = load(head.x, s);
      add_dot(squares, xs, xs, s);
    }
    scale = inverse_rms(team_sum(squares, team, scratch), team.width, p.norm);
  }
  if (team.width == 0) return;

  const bool normalise = p.normalise && !head.is_value;
  const bool only_scale = p.normalise_values && head.is_value;
  const Team rotating = with_width(team, p.pairs);
  const float sign = p.backward ? -1.0f : 1.0f;
  EACH_SLOT(s, rotating, P) {
    Halves<P> h =
        HasFirst && takes_one_turn<P>(rotating) ? first : load_halves<Interleaved>(head, s, p);
    if (normalise) {
      EACH(i, 2) h.x[i] = rounded<C>(weighted<X>(h.x[i] * scale, h.weight[i], p.norm));
    }
    if (only_scale) {
      EACH(i, 2) h.x[i] = h.x[i] * scale;
    }
    P results[2];
    EACH(i, 2) {
      const P turned = mad(h.x[1 - i], h.sine[i] * (i ? sign : -sign), h.x[i] * h.cosine[i]);
      results[i] = head.is_value ? h.x[i] : turned;
    }
    if (Interleaved) {
      store_pairs(y, s, results);
    } else {
      EACH(i, 2) store(y + i * p.pairs, s, results[i]);
    }
  }
  // The channels after the rotating ones only go through the norm.
  const uint rest = 2 * p.pairs;
  const Team passing = with_width(team, team.width - rest);
  EACH_SLOT(s, passing, P) {
    P x = load(head.x + rest, s);
    if (normalise) x = rounded<C>(normalised<X>(x, scale, head.weight + rest, s, p.norm));
    if (only_scale) x = x * scale;
    store(y + rest, s, x);
  }
}
