// Hints that some memory will soon be read. Metal has none to give.
#pragma once
#include "team.h"

// For a CPU: the cache line of one element, which need not exist.
template <typename T>
INLINE void will_read(device const T*) {}

// For a GPU: a row that exists, and that this team could take in one turn.
template <typename T>
INLINE void will_read_row(device const T*, Team) {}
