// The loops of team.h on NVIDIA GPUs. A masked access is a predicated instruction, which costs no
// branch, so one loop serves the whole row. Other warps hide the wait for memory, so a loop's
// hint goes unused.
#pragma once

// With `once`, the compiler sees that this is no loop.
#define EACH_SLOT(s, team, P)                                               \
  for (Slot<P> s = first_slot<P>(team); s.column < (team.once ? 1 : s.end); \
       s.column += team.once ? 1 : span_of(s, s.accesses))
#define EACH_SLOT_WITH(s, team, P, hint) EACH_SLOT(s, team, P)
#define EACH_SUM(r, count) EACH(r, count)

template <typename P>
INLINE bool takes_one_turn(Team team) {
  return team.width <= team.size * P::access_size * P::accesses;
}
