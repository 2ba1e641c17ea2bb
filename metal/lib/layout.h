// How work is laid out on a grid. The host and the kernels both compile this file.
#pragma once

// Register pressure can lower Apple's limit of 1024 threads in a group, but not this far.
#define MAX_THREADS 256

// On a GPU, a group that works on matrix tiles has this many threads, or MAX_THREADS.
#define SMALL_TILE_GROUP (MAX_THREADS / 2)

// Elements of each input that a GPU thread of an elementwise kernel has in flight.
#define MAP_ELEMENTS 16

// A grid over `count` rows of `width` elements. Each row is cut into `pieces`, and one team of
// threads takes each piece. A group holds `teams` teams, on the same piece of neighbouring rows.
struct Rows {
  uint64_t count;
  uint64_t width;
  uint32_t piece_width;
  uint32_t pieces;
  uint32_t teams;
  uint32_t team_size_log2;
};

enum ScalarKind { SCALAR_FLOAT, SCALAR_HALF, SCALAR_BFLOAT, SCALAR_ON_HOST };

// One number for each row. Its type is known only at run time, which saves many variants.
struct RowScalar {
  int64_t stride; // 0 when all rows share it
  uint32_t kind;
  float host_value;
};

// Of the dimensions of a tensor before its last, which is contiguous.
struct Strides {
  int64_t at[3];
};

// The stride of an optional buffer that was not given.
#define ABSENT (-1)

// A grid, with the row stride of each buffer.
struct MapParams {
  Rows rows;
  int64_t stride[9];
};
