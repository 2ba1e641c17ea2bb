// Strips on Apple GPUs: four 8 x 8 products for each 8 rows of weights and 8 tokens. See strips.h.
#pragma once

#define STRIP_THREADS SMALL_TILE_GROUP
#define STRIP_COLUMNS 32
#define LANE_ROWS 4
#define LANE_TOKENS 2
#define SKIPS_EMPTY_GROUPS true

// A strip's weights take 32 registers as floats.
constexpr int strips_in_turn(int) {
  return 1;
}

typedef Pack<4, 2> WeightPack;
typedef Pack<4> TokenPack;

#include "float_run.h"

// Index i of product k's sum is the strip's column 4 i + k. A lane has two adjacent i of a row in
// the left fragment, and one i of two adjacent tokens in the right one.
INLINE uint strip_row(uint lane, int r) {
  return tile_row(lane, 0) + TILE_ROWS * r;
}
INLINE uint strip_token(uint lane, int t) {
  return tile_column(lane, t);
}
INLINE uint weight_column(uint lane) {
  return 4 * tile_column(lane, 0);
}
INLINE uint token_column(uint lane) {
  return 4 * tile_row(lane, 0);
}

struct StripSums {
  Tile<GROUP_TOKENS> tiles[LANE_ROWS];
};

INLINE float sum_at(thread const StripSums& sums, int r, int j) {
  return sums.tiles[r].v[0][j];
}

INLINE void add_strip(thread StripSums& sums,
                      thread const WeightPack* weights,
                      thread const TokenPack* x) {
  EACH(r, LANE_ROWS) {
    Fragment sum = fragment_of(sum_at(sums, r, 0), sum_at(sums, r, 1));
    EACH(k, 4) {
      const Fragment left = fragment_of(weights[r].v[k], weights[r].v[4 + k]);
      metal::simdgroup_multiply_accumulate(sum, left, fragment_of(x[0].v[k], x[1].v[k]), sum);
    }
    EACH(j, 2) sums.tiles[r].v[0][j] = sum.thread_elements()[j];
  }
}
