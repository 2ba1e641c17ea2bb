// Matrix tiles on CPUs: a register holds one column of several rows. See tile.h.
#pragma once

#define ROW_SETS 2
#define TILE_ROWS (ROW_SETS * REAL_WIDTH)
#define COLUMN_SHARE 1
#define TILE_BYTES 16384
#define STAGING_THREADS 1
#define LEAST_COLUMNS 16
#define BACKWARD_SIZE 1
// Tiles live in the cache here, and unrolling them would only cost build time.
#define IN_TILE(i, count) _Pragma("GCC unroll 1") for (int i = 0; i < int(count); ++i)

#include "tile_storage.h"

template <typename T>
using Staged = float;
template <typename T, int K>
using LeftOperand = Tile<K>;

INLINE uint tile_row(uint, int set) {
  return set * REAL_WIDTH;
}
INLINE uint tile_column(uint, int j) {
  return j;
}
template <typename Op>
INLINE real across_row(real x) {
  return x;
}

template <typename T, int K>
INLINE const Tile<K>& as_operand(const Tile<K>& tile) {
  return tile;
}

template <typename T>
INLINE void start_copy(float* target, const T* row, uint column, uint end) {
  write_real(target + column, 0, REAL_WIDTH, read_real(row, column, end));
}
INLINE void finish_copies() {}

// Outer products of a column of a and some numbers of b, with the sums held in registers.
template <bool Transposed, int Stride, int N, int K>
__attribute__((noinline)) void add_product(Tile<N>& c, const Tile<K>& a, const float* b, uint) {
  constexpr int HELD = REAL_WIDTH == 16 ? 8 : 4;
  IN_TILE(block, N / HELD) {
    real sums[ROW_SETS][HELD];
    EACH(set, ROW_SETS)
      EACH(j, HELD) sums[set][j] = c.v[set][block * HELD + j];
    IN_TILE(k, K)
      EACH(j, HELD) {
        const int n = block * HELD + j;
        const real right = splat(b[Transposed ? n * Stride + k : k * Stride + n]);
        EACH(set, ROW_SETS) sums[set][j] = fma(a.v[set][k], right, sums[set][j]);
      }
    EACH(set, ROW_SETS)
      EACH(j, HELD) c.v[set][block * HELD + j] = sums[set][j];
  }
}
