// A loop over a row in several passes, for targets on which checking for the row's end is a branch.
// All passes but the last take only packs that lie wholly inside the row, and check nothing. The
// first has all of a pack's accesses, and each later one half as many. The last pass takes what is
// left, one masked access at a time.
//
// The loop over the passes is unrolled, so the compiler makes a copy of the body for each.
#pragma once

template <typename P>
INLINE Slot<P> first_slot_of_pass(Team team, int pass, int passes) {
  static_assert((P::reals & (P::reals - 1)) == 0, "the masks below need a power of two");
  Slot<P> s = first_slot<P>(team);
  const uint span = span_of(s, P::accesses);
  s.whole = pass + 1 < passes;
  s.accesses = s.whole ? P::accesses >> pass : 1;
  if (pass > 0) s.column = team.width & ~((span >> (pass - 1)) - 1);
  if (s.whole) s.end = team.width & ~((span >> pass) - 1);
  return s;
}

// `before_turn` is evaluated before each turn.
#define EACH_SLOT_IN_PASSES(s, team, P, passes, before_turn)        \
  EACH(s##_pass, passes)                                            \
    for (Slot<P> s = first_slot_of_pass<P>(team, s##_pass, passes); \
         s.column < s.end && (before_turn, true); s.column += span_of(s, s.accesses))
