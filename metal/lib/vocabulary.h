// A row of scores in pieces, one for each SIMD group, and the argmax of a piece.
// Token ids are held as floats, which are exact up to 2^24.
#pragma once
#include "team.h"

#include "params/sample.h"

typedef Unrolled<PackOf<float>, PIECE_TOKENS / 32, 2> Scores;

// The `real`s that a slot has in use.
#define EACH_REAL(i, s)  \
  EACH(i, Scores::reals) \
    if (i < s.accesses * Scores::access_reals)

// The run of `threads` GPU threads that this one is in. With a constant for a team's size, its
// reductions have no branches.
INLINE Team of_size(Team team, uint threads) {
  team.size = SIMD_WIDTH > 1 ? threads : 1;
  team.rank = team.tid % team.size;
  return team;
}

// This thread's SIMD group, on a piece of its row.
INLINE Team on_piece(Team team, uint piece, constant Vocabulary& vocabulary) {
  team = of_size(team, SIMD_WIDTH);
  team.piece = piece;
  team.column = piece * PIECE_TOKENS;
  team.width = min(uint(PIECE_TOKENS), vocabulary.size - piece * PIECE_TOKENS);
  return team;
}

// For a grid whose rows are the pieces of all rows of scores.
INLINE Team team_on_piece(Team given, constant Vocabulary& vocabulary) {
  Team team = on_piece(given, uint(given.row) % vocabulary.pieces, vocabulary);
  team.row = uint(given.row) / vocabulary.pieces;
  team.width = given.width > 0 ? team.width : 0;
  return team;
}

// The column, within the piece, of a slot's i-th `real`.
INLINE uint column_at(Slot<Scores> s, int i) {
  return column_of(s, i / Scores::access_reals, i % Scores::access_reals);
}

INLINE Scores ids_at(Team team, Slot<Scores> s) {
  Scores ids;
  EACH(i, Scores::reals) ids.v[i] = counting_from(float(uint(team.column) + column_at(s, i)));
  return ids;
}

// A running argmax, as torch's: the first NaN wins, or else the first of the largest.
struct Race {
  real value;
  real id;
  real first_nan;
};

struct Winner {
  float value;
  float id;
};

INLINE Race new_race() {
  return Race{splat(-INFINITY), splat(0.0f), splat(INFINITY)};
}

// Each thread must enter its ids in rising order.
INLINE void enter(thread Race& race, Scores values, Scores ids, Slot<Scores> s) {
  values = padded(values, s, -INFINITY);
  EACH_REAL(i, s) {
    const real x = values.v[i];
    race.id = x > race.value ? ids.v[i] : race.id;
    race.value = x > race.value ? x : race.value;
    race.first_nan = min(race.first_nan, x == x ? splat(INFINITY) : ids.v[i]);
  }
}

// For a team within one SIMD group.
INLINE Winner winner_of(Race race, Team team) {
  const float first_nan = -across_lanes<Larger>(max_of(-race.first_nan), team.size);
  const float value = across_lanes<Larger>(max_of(race.value), team.size);
  const float id =
      -across_lanes<Larger>(max_of(race.value == value ? -race.id : splat(-INFINITY)), team.size);
  return first_nan < INFINITY ? Winner{NAN, first_nan} : Winner{value, id};
}
