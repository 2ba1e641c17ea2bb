// Matrix tiles on Apple GPUs: 8 x 8 simdgroup_matrix fragments of float. See tile.h.
#pragma once
#include <metal_simdgroup_matrix>

#define TILE_ROWS 8
#define ROW_SETS 1
#define COLUMN_SHARE 4
#define TILE_BYTES 4096
#define STAGING_THREADS SMALL_TILE_GROUP
#define LEAST_COLUMNS 8
#define BACKWARD_SIZE 1
#define IN_TILE(i, count) EACH(i, count)

#include "tile_storage.h"

template <typename T>
using Staged = T;
template <typename T, int K>
using LeftOperand = Tile<K>;
typedef metal::simdgroup_matrix<float, 8, 8> Fragment;

// With lane bits b0 to b4, a lane owns row 4 b4 + 2 b2 + b1 of a fragment, at column 4 b3 + 2 b0
// and the next. The specification does not promise this; MLX relies on it too.
INLINE uint tile_row(uint lane, int) {
  return (lane >> 2 & 4) | (lane >> 1 & 3);
}
INLINE uint tile_column(uint lane, int j) {
  return j / 2 * 8 + ((lane >> 1 & 4) | (lane << 1 & 2)) + j % 2;
}

template <typename Op>
INLINE real across_row(real x) {
  x = Op::combine(x, simd_shuffle_xor(x, ushort(1)));
  return Op::combine(x, simd_shuffle_xor(x, ushort(8)));
}

template <typename T, int K>
INLINE Tile<K> as_operand(thread const Tile<K>& tile) {
  return tile;
}

template <typename T>
INLINE void start_copy(threadgroup T* target, device const T* row, uint column, uint end) {
#if ALIGNED
  typedef metal::vec<T, 4> Four;
  const Four four =
      column < end ? *reinterpret_cast<device const Four*>(row + column) : Four(T(0.0f));
  EACH(i, 4) target[column + i] = four[i];
#else
  EACH(i, 4) target[column + i] = column + i < end ? row[column + i] : T(0.0f);
#endif
}
INLINE void finish_copies() {}

INLINE Fragment fragment_of(float first, float second) {
  Fragment made = Fragment(0.0f);
  made.thread_elements()[0] = first;
  made.thread_elements()[1] = second;
  return made;
}

template <bool Transposed, int Stride, typename T, int N, int K>
INLINE void add_product(thread Tile<N>& c,
                        thread const Tile<K>& a,
                        threadgroup const T* b,
                        uint lane) {
  constexpr int down = Transposed ? 1 : Stride;
  constexpr int along = Transposed ? Stride : 1;
  b += tile_row(lane, 0) * down + tile_column(lane, 0) * along;
  EACH(n, N / 8) {
    Fragment sum = fragment_of(c.v[0][2 * n], c.v[0][2 * n + 1]);
    EACH(k, K / 8) {
      threadgroup const T* own = b + 8 * k * down + 8 * n * along;
      const Fragment left = fragment_of(a.v[0][2 * k], a.v[0][2 * k + 1]);
      const Fragment right = fragment_of(float(own[0]), float(own[along]));
      metal::simdgroup_multiply_accumulate(sum, left, right, sum);
    }
    c.v[0][2 * n] = sum.thread_elements()[0];
    c.v[0][2 * n + 1] = sum.thread_elements()[1];
  }
}
