// Strips on CPUs: widened once into the cache, and then dot products, a few rows by a few tokens at
// a time. See strips.h.
#pragma once

#define STRIP_THREADS 1
#define STRIP_COLUMNS (16 * REAL_WIDTH)
#define LANE_ROWS STRIP_ROWS
#define LANE_TOKENS GROUP_TOKENS
#define SKIPS_EMPTY_GROUPS true

constexpr int strips_in_turn(int) {
  return 1;
}

typedef Pack<1, STRIP_COLUMNS / REAL_WIDTH> WeightPack;
typedef WeightPack TokenPack;

#include "float_run.h"

// The row's end. Inlining it would cost much compile time.
template <typename T>
__attribute__((noinline)) WeightPack load_last_run(const T* row, uint column, uint end) {
  WeightPack run;
  IN_TILE(k, WeightPack::reals) run.v[k] = read_real(row, column + k * REAL_WIDTH, end);
  return run;
}

// Asks for the next strip too: the processor's own prefetcher loses track of so many rows.
template <typename T>
INLINE WeightPack load_run(const T* row, Slot<WeightPack> s) {
  if (s.column + STRIP_COLUMNS > s.end) return load_last_run(row, s.column, s.end);
  prefetch<STRIP_COLUMNS>(row + s.column + STRIP_COLUMNS);
  s.whole = true;
  return load(row, s);
}

INLINE uint strip_row(uint, int r) {
  return r;
}
INLINE uint strip_token(uint, int t) {
  return t;
}
INLINE uint weight_column(uint) {
  return 0;
}
INLINE uint token_column(uint) {
  return 0;
}

struct StripSums {
  real at[LANE_ROWS][LANE_TOKENS];
};

INLINE float sum_at(const StripSums& sums, int r, int j) {
  return sum_of(sums.at[r][j]);
}

[[maybe_unused]] __attribute__((noinline)) void add_strip(StripSums& sums,
                                                          const WeightPack* weights,
                                                          const TokenPack* x) {
  constexpr int ROWS = 2, TOKENS = 4;
  for (int row = 0; row < LANE_ROWS; row += ROWS) {
    for (int token = 0; token < LANE_TOKENS; token += TOKENS) {
      real held[ROWS][TOKENS];
      EACH(r, ROWS)
        EACH(t, TOKENS) held[r][t] = sums.at[row + r][token + t];
      _Pragma("GCC unroll 2") for (int k = 0; k < WeightPack::reals; ++k) {
        EACH(r, ROWS)
          EACH(t, TOKENS) held[r][t] = fma(weights[row + r].v[k], x[token + t].v[k], held[r][t]);
      }
      EACH(r, ROWS)
        EACH(t, TOKENS) sums.at[row + r][token + t] = held[r][t];
    }
  }
}
