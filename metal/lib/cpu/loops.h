// The loops of team.h on CPUs: a main loop without bounds checks, which prefetches as its hint
// says, and then the row's end.
#pragma once
#include "passes.h"

#define EACH_SLOT(s, team, P) EACH_SLOT_IN_PASSES(s, team, P, 2, void())
#define EACH_SLOT_WITH(s, team, P, hint)    \
  if (const auto s##_prefetch = hint; true) \
  EACH_SLOT_IN_PASSES(s, team, P, 2, (s.whole ? s##_prefetch(s) : void()))

// The few rows of a dense product are in registers, and the many of a packed one in the cache.
#define EACH_SUM(r, count) _Pragma("GCC unroll 5") for (int r = 0; r < int(count); ++r)

// A row is read again from the cache: there are too few registers to keep it.
template <typename P>
INLINE bool takes_one_turn(Team) {
  return false;
}

template <int Elements, typename T>
INLINE void prefetch(const T* first) {
  constexpr int line = 64 / sizeof(T);
  EACH(i, (Elements + line - 1) / line) __builtin_prefetch(first + i * line);
}

// Leaves out of a hint a row that this variant of the kernel does not have.
struct NoRow {
  INLINE NoRow operator+(uint) const { return {}; }
};
template <int Elements>
INLINE void prefetch(NoRow) {}
template <bool Present, typename T>
INLINE auto only_if(T* row) {
  if constexpr (Present)
    return row;
  else
    return NoRow();
}

// The hints. Each is a function of a slot. Their pointers are never dereferenced.
#define HINT [=]<typename P>(Slot<P> s) __attribute__((always_inline))

// The loop is followed by one over these rows, of the same width.
template <typename... Row>
INLINE auto followed_by(Row... rows) {
  return HINT {
    (prefetch<P::reals * REAL_WIDTH>(rows + s.column), ...);
  };
}

// How far ahead a stream is fetched. An output's next page may not be mapped yet, and asking for
// such a page is slow, so outputs are fetched less far ahead.
template <typename T>
INLINE const T* ahead_of(const T* input) {
  return input + 1024;
}
template <typename T>
INLINE const T* ahead_of(T* output) {
  return output + 64;
}

// The loop goes once through these rows. The processor's own prefetcher would stop at each page.
template <typename... T>
INLINE auto streaming(T*... rows) {
  return followed_by(ahead_of(rows)...);
}

// The loop copies into `output`, and is followed by one that reads the row `next`.
template <typename T, typename Y>
INLINE auto gathering(const T* next, Y* output) {
  return followed_by(next, ahead_of(output));
}

// The loop reads four rows of a matrix side by side, and the next team reads the rows after them.
// The processor's own prefetcher loses track of several short rows, so each turn asks for as many
// weights as it uses, from further on. Two streams are faster than one, if they are pages apart.
template <typename T>
INLINE auto side_by_side(const T* const (&rows)[4], uint width) {
  constexpr uint distance = 2048, page = 4096 / sizeof(T);
  const bool one_stream = width < page && rows[2] == rows[0] + 2 * width;
  const T *first = rows[0], *second = rows[2];
  return HINT {
    constexpr uint each = 2 * P::reals * REAL_WIDTH;
    const uint ahead = 4 * width + distance + (one_stream ? 4 : 2) * s.column;
    prefetch<each>(first + ahead);
    prefetch<each>((one_stream ? first + each : second) + ahead);
  };
}
