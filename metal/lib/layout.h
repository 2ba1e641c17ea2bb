// How work is laid out on a grid. The host and the kernels both compile this file.
#pragma once

// The largest threadgroup. Apple allows 1024 threads, and fewer under register pressure, but always
// this many.
#define MAX_THREADS 256

// On a GPU, a group that works on matrix tiles has this many threads, or MAX_THREADS.
#define SMALL_TILE_GROUP (MAX_THREADS / 2)

// Elements of each input that a GPU thread of an elementwise kernel loads before it uses any.
#define MAP_ELEMENTS 16

// A grid over `count` rows of `width` elements. Each row is cut into `pieces`, and one team of
// threads takes each piece. A threadgroup holds `teams` teams, on the same piece of adjacent rows.
struct Rows {
  uint64_t count;
  uint64_t width;
  uint32_t piece_width;
  uint32_t pieces;
  uint32_t teams;
  uint32_t team_size_log2;
};

// A buffer of rows, each of which is contiguous. Every stride counts elements.
struct Operand {
  int64_t stride; // from one row to the next, or ABSENT
};

// The stride of an optional buffer that was not given.
#define ABSENT (-1)

// The strides of a tensor [batch, heads, tokens, channels], whose channels are contiguous.
struct HeadStrides {
  int64_t batch;
  int64_t head;
  int64_t token;
};

enum ScalarKind { SCALAR_FLOAT, SCALAR_HALF, SCALAR_BFLOAT, SCALAR_ON_HOST };

// A buffer with one number for each row, or a number from the host. A thread reads it only once, so
// its dtype is given at run time: a template argument would triple the kernel's variants.
struct RowScalar {
  int64_t stride; // 0 when all rows share one number
  uint32_t kind;  // a ScalarKind
  float host_value;
};
