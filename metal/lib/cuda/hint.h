// See ../hint.h.
#pragma once
#include "team.h"

INLINE void will_read(const void*) {}

// Each thread asks for one line, which then waits in the L2 cache and not in registers.
template <typename T>
INLINE void will_read_row(const T* row, Team team) {
  const uint column = team.rank * (128 / sizeof(T));
  if (column < team.width) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column));
}
