// The search, without sorting, for the score at which top-k or top-p cuts a row, and what it keeps.
#pragma once
#include "maths.h"
#include "vocabulary.h"

// A thread's share of some numbers: `count` of them, a team's size apart. The shares interleave,
// and may differ in length.
struct Share {
  device const float* first;
  uint count;
};

// In the order of top-k, where a NaN is as large as can be.
INLINE real ranked(real x) {
  return x == x ? x : splat(INFINITY);
}

// The share's numbers from the i-th on, and -inf past its end.
INLINE real read_share(Share share, uint i, Team team) {
  const real x = read_real(share.first + i * team.size, 0, i < share.count ? share.count - i : 0);
  return keep_before(ranked(x), i, share.count, -INFINITY);
}

// Unlike `across_team`, this leaves `scratch` free for the next use.
template <typename Op>
INLINE float across_group(real x, Team team, threadgroup float* scratch) {
  float own = element(x, 0);
  EACH(j, REAL_WIDTH - 1) own = Op::combine(own, element(x, j + 1));
  const float all = across_team<Op>(own, team, scratch);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return all;
}

// What a number weighs in a search.
struct ByCount {};
struct ByMass {
  float top;
};
INLINE real weight_of(real, ByCount) {
  return splat(1.0f);
}
INLINE real weight_of(real x, ByMass by) {
  return precise::exp(x - by.top);
}

// A thread's numbers on the two sides of a bound.
struct Split {
  real weight; // of those that reach the bound
  real least_above;
  real largest_below;
};

template <typename By>
INLINE Split split_at(float bound, Share share, By by, Team team) {
  constexpr uint TOGETHER = 4, SUMMED = 32 * TOGETHER * REAL_WIDTH;
  Split split = {splat(0.0f), splat(INFINITY), splat(-INFINITY)};
  for (uint first = 0; first < share.count; first += SUMMED) {
    real recent = splat(0.0f); // a sum in two levels stays accurate along a whole row
    for (uint i = first; i < min(first + SUMMED, share.count); i += TOGETHER * REAL_WIDTH) {
      real x[TOGETHER];
      EACH(j, TOGETHER) x[j] = read_share(share, i + j * REAL_WIDTH, team);
      EACH(j, TOGETHER) {
        recent += x[j] >= bound ? weight_of(x[j], by) : splat(0.0f);
        split.least_above = min(split.least_above, x[j] >= bound ? x[j] : splat(INFINITY));
        split.largest_below = max(split.largest_below, x[j] >= bound ? splat(-INFINITY) : x[j]);
      }
    }
    split.weight += recent;
  }
  return split;
}

struct Found {
  float number;
  float ahead; // the weight of the larger numbers
};

// Going down from `high`, the number at which the weight of the team's numbers reaches `wanted`;
// or `low`, if it has not by then. Each step halves the range and then shrinks it to the numbers
// that are in it, so a few steps settle a few numbers, however they are spread.
template <typename By>
INLINE Found search(Share share,
                    By by,
                    float wanted,
                    float low,
                    float high,
                    Team team,
                    threadgroup float* scratch) {
  float ahead = 0.0f;
  while (low < high) {
    const float middle = 0.5f * low + 0.5f * high;
    const Split split = split_at(middle > low && middle < high ? middle : high, share, by, team);
    const float weight = across_group<Plus>(split.weight, team, scratch);
    if (weight >= wanted) {
      low = -across_group<Larger>(-split.least_above, team, scratch);
    } else {
      high = across_group<Larger>(split.largest_below, team, scratch);
      ahead = weight;
    }
  }
  return Found{low, ahead};
}

// Copies the row's scores that reach `least`, and their ids, to the threads' shares of
// `candidates` and `ids`. Returns the length of this thread's.
INLINE uint gather(device float* candidates,
                   device float* ids,
                   float least,
                   device const float* scores,
                   device const float* tops,
                   constant Vocabulary& vocabulary,
                   Team team) {
  uint count = 0;
  // The SIMD groups take the pieces in turn.
  for (uint n = team.rank / SIMD_WIDTH; n < vocabulary.pieces; n += team.size / SIMD_WIDTH) {
    if (tops[n] < least) continue;
    const Team piece = on_piece(team, n, vocabulary);
    EACH_SLOT(s, piece, Scores) {
      const Scores x = padded(load(scores + piece.column, s), s, -INFINITY);
      EACH_REAL(i, s) {
        const real keys = ranked(x.v[i]);
        if (max_of(keys) < least) continue;
        EACH(j, REAL_WIDTH) { // without a branch: one that falls short is overwritten
          candidates[count * team.size] = element(keys, j);
          ids[count * team.size] = float(uint(piece.column) + column_at(s, i) + j);
          count += element(keys, j) >= least;
        }
      }
    }
  }
  return count;
}

INLINE Cut cut_of(device const Cut* cuts, Team team) {
  return Cut{cuts[team.row].score, cuts[team.row].id, cuts[team.row].top};
}

// The scores, with -inf for those that the cut or min-p removes.
INLINE Scores kept(Scores x, Scores ids, Cut cut, float log_min_p) {
  EACH(i, Scores::reals) {
    const real score = x.v[i];
    const auto under_cut = (score < cut.score) | ((score == cut.score) & (ids.v[i] < cut.id));
    x.v[i] = (under_cut | (score - cut.top < log_min_p)) ? splat(-INFINITY) : score;
  }
  return x;
}
