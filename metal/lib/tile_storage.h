#pragma once

// This thread's part of a matrix of TILE_ROWS rows and C columns. v[set][j] is at column
// tile_column(lane, j), in the REAL_WIDTH rows from tile_row(lane, set) on.
template <int C>
struct Tile {
  enum { own = C / COLUMN_SHARE };
  real v[ROW_SETS][own];
};
