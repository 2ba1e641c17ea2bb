// The loops of team.h on Apple GPUs: an unguarded main loop, as in MLX's kernels, and then the
// row's end. Other SIMD groups hide the wait for memory, so hints go unused.
#pragma once
#include "passes.h"

// Packs of four accesses have a pass of two as well, so that such a row too stays in registers.
#define EACH_SLOT(s, team, P) EACH_SLOT_IN_PASSES(s, team, P, (P::accesses > 2 ? 3 : 2), void())
#define EACH_SLOT_WITH(s, team, P, hint) EACH_SLOT(s, team, P)
#define EACH_SUM(r, count) EACH(r, count)

template <typename P>
INLINE bool takes_one_turn(Team team) {
  const uint one_each = team.size * P::access_size;
  return team.width <= one_each || team.width == P::accesses * one_each ||
      (P::accesses > 2 && team.width == P::accesses / 2 * one_each);
}
