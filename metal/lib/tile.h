// Matrix tiles. A SIMD group holds one in its registers, and multiplies it by a stage: a matrix
// that the whole threadgroup has copied into threadgroup memory. Each target's matrix.h supplies
// the layout and these:
//
//   as_operand<T>(tile)                     the tile as a left operand, rounded to T or not
//   add_product<Transposed, Stride>(c, a, b, lane)   c += a b, or a b^T
//   across_row<Op>(x)                       combines x over the lanes that share a row
//   start_copy, finish_copies               stage a pack, perhaps in the background
//
// and these constants:
//
//   TILE_ROWS, ROW_SETS         a tile's rows, and the `real`s that a thread has in each column
//   COLUMN_SHARE                the threads that share a row's columns
//   TILE_BYTES, LEAST_COLUMNS   the size of a stage of size 1, and the fewest rows that it may have
//   BACKWARD_SIZE               the size of the backward pass's stages
//   STAGING_THREADS             the threads that copy a stage
//   IN_TILE                     a loop, which is unrolled where tiles are in registers
#pragma once
#include "team.h"

// After team.h, which it builds on.
#include "matrix.h"

#define EACH_ELEMENT(set, j, tile_type) \
  EACH(set, ROW_SETS)                   \
    IN_TILE(j, tile_type::own)

// The shape of a stage of D columns. Size 2 has twice the rows of size 1.
template <typename T, int D, int Size, int MostRows = 128>
struct Stage {
  enum {
    fitting = Size * TILE_BYTES / (D * sizeof(Staged<T>)),
    rows = fitting < LEAST_COLUMNS ? LEAST_COLUMNS
        : fitting > MostRows       ? MostRows
                                   : fitting,
    stride = D + 16 / sizeof(Staged<T>), // so that a column lies in different memory banks
    size = rows * stride,
  };
};

// Some rows of a matrix in device memory.
template <typename T>
struct Source {
  device const T* data;
  int64_t stride;
  uint rows;
  uint width;
};

// Starts to stage the rows from `first` on, with zeros past the source's edges. They may be read
// after `await_stage`.
template <typename S, int D, typename T>
INLINE void start_stage(threadgroup Staged<T>* stage, Source<T> source, uint first, uint tid) {
  constexpr uint pack = PackOf<T>::access_size;
  // A larger threadgroup has no more staging threads, so the loop's length is a constant.
  constexpr uint across = D / pack < STAGING_THREADS ? D / pack : STAGING_THREADS; // for one row
  constexpr uint step = STAGING_THREADS / across;                                  // rows at a time
  if (tid >= step * across) return;
  uint row = tid / across;
  device const T* from = source.data + (first + row) * source.stride;
  IN_TILE(turn, S::rows / step) {
    const uint end = first + row < source.rows ? source.width : 0;
    IN_TILE(i, D / (across * pack)) {
      const uint column = (i * across + tid % across) * pack;
      start_copy(stage + row * S::stride, from, column, end);
    }
    row += step;
    from += step * source.stride;
  }
}

// Waits for the stages that were started. It is a barrier, so any stage that was read before it
// may be overwritten after it.
INLINE void await_stage() {
  finish_copies();
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <int C>
INLINE void clear(thread Tile<C>& tile) {
  EACH_ELEMENT(set, j, Tile<C>) tile.v[set][j] = splat(0.0f);
}

// One element from each row that a `real` spans; zero past the last row.
template <typename T>
INLINE real load_rows(device const T* column, int64_t stride, uint row, uint rows) {
  real x = splat(0.0f);
  IN_TILE(i, REAL_WIDTH) set_element(x, i, load_one(column + (row + i) * stride, row + i < rows));
  return x;
}

template <typename T>
INLINE void store_rows(device T* column, int64_t stride, uint row, uint rows, real x) {
  IN_TILE(i, REAL_WIDTH) {
    if (row + i < rows) store_one(column + (row + i) * stride, element(x, i));
  }
}

// Loads the source's rows from `first` on. On a GPU a thread's columns come in adjacent pairs.
template <int C, typename T>
INLINE void load_tile(thread Tile<C>& tile, Source<T> source, uint first, uint lane) {
  EACH_ELEMENT(set, j, Tile<C>) {
    const uint row = first + tile_row(lane, set), column = tile_column(lane, j);
    const uint rows = column < source.width ? source.rows : 0;
#if ALIGNED
    if (j % 2 == 0)
      read_pack<2>(tile.v[set] + j, source.data + row * source.stride + column, row < rows);
#else
    tile.v[set][j] = load_rows(source.data + column, source.stride, row, rows);
#endif
  }
}

// Stores into a matrix with this row stride, which has as many rows and columns as `like`.
template <int C, typename T>
INLINE void store_tile(device T* matrix,
                       int64_t stride,
                       Source<T> like,
                       thread const Tile<C>& tile,
                       uint first,
                       uint lane) {
  EACH_ELEMENT(set, j, Tile<C>) {
    const uint row = first + tile_row(lane, set), column = tile_column(lane, j);
    const uint rows = column < like.width ? like.rows : 0;
#if ALIGNED
    if (j % 2 == 0 && row < rows) write_pack<2>(matrix + row * stride + column, tile.v[set] + j);
#else
    store_rows(matrix + column, stride, row, rows, tile.v[set][j]);
#endif
  }
}
