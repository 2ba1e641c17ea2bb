// See ../hint.h. The processor's own prefetcher does not follow rows that are pages apart.
#pragma once
#include "team.h"

INLINE void will_read(const void* p) {
  __builtin_prefetch(p);
}

INLINE void will_read_row(const void*, Team) {}
