// Matrix tiles on NVIDIA GPUs: tensor-core mma for 16-bit types. See tile.h.
#pragma once

#define TILE_ROWS 16
#define ROW_SETS 2
#define COLUMN_SHARE 4
#define TILE_BYTES 8192
#define STAGING_THREADS SMALL_TILE_GROUP
#define LEAST_COLUMNS 16
#define BACKWARD_SIZE 2
#define IN_TILE(i, count) EACH(i, count)

#include "tile_storage.h"

template <typename T>
using Staged = T;

// The layout of mma's accumulators.
INLINE uint tile_row(uint lane, int set) {
  return lane / 4 + 8 * set;
}
INLINE uint tile_column(uint lane, int j) {
  return j / 2 * 8 + lane % 4 * 2 + j % 2;
}

template <typename Op>
INLINE real across_row(real x) {
  x = Op::combine(x, simd_shuffle_xor(x, 1));
  return Op::combine(x, simd_shuffle_xor(x, 2));
}

template <typename T>
INLINE void start_copy(T* target, const T* row, uint column, uint end) {
#if ALIGNED && __CUDA_ARCH__ >= 800
  const uint address = __cvta_generic_to_shared(target + column);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(row + column),
               "r"(column < end ? 16 : 0)
               : "memory");
#else
  EACH(i, 16 / sizeof(T)) target[column + i] = column + i < end ? row[column + i] : T();
#endif
}
INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Tensor cores would round float32, and older ones lack our shape, so those take plain products.
template <typename T, int K, bool OnTensorCores = sizeof(T) == 2 && __CUDA_ARCH__ >= 800>
struct LeftOperand {
  Tile<K> tile;
  INLINE explicit LeftOperand(const Tile<K>& given) : tile(given) {}
};

template <bool Transposed, int Stride, typename T, int N, int K>
INLINE void add_product(Tile<N>& c, const LeftOperand<T, K, false>& a, const T* b, uint lane) {
  _Pragma("unroll 1") for (uint owner = 0; owner < 4; ++owner) {
    EACH(i, K / 4) {
      const uint k = tile_column(owner, i);
      float left[2];
      EACH(set, 2) left[set] = __shfl_sync(0xffffffffu, a.tile.v[set][i], owner, 4);
      EACH(j, N / 4) {
        const uint n = tile_column(lane, j);
        const float right = load_one(b + (Transposed ? n * Stride + k : k * Stride + n));
        EACH(set, 2) c.v[set][j] = fma(left[set], right, c.v[set][j]);
      }
    }
  }
}

template <typename T, int K>
struct LeftOperand<T, K, true> {
  uint words[K / 16][4];
  INLINE explicit LeftOperand(const Tile<K>& tile) {
    EACH(k, K / 16)
      EACH(i, 4) {
        const float* pair = &tile.v[i % 2][4 * k + i / 2 * 2];
        words[k][i] = to_word(T(), pair[0], pair[1]);
      }
  }
};

#define MMA(T, type)                                                                 \
  template <int N>                                                                   \
  INLINE void mma(T, Tile<N>& c, int j, const uint* a, const uint* b) {              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                       \
        ".f32 "                                                                      \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
        : "+f"(c.v[0][j]), "+f"(c.v[0][j + 1]), "+f"(c.v[1][j]), "+f"(c.v[1][j + 1]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));         \
  }
MMA(half, "f16")
MMA(bfloat, "bf16")

#define LOAD_MATRICES(layout, words, address)                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])             \
               : "r"(address)                                                               \
               : "memory")

// Each ldmatrix brings a 16 x 16 block of b, as the right operands of two mma.
template <bool Transposed, int Stride, typename T, int N, int K>
INLINE void add_product(Tile<N>& c, const LeftOperand<T, K, true>& a, const T* b, uint lane) {
  const uint k_part = lane & 8, n_part = lane / 16 * 8;
  const uint own =
      Transposed ? (n_part + lane % 8) * Stride + k_part : (k_part + lane % 8) * Stride + n_part;
  const uint address = __cvta_generic_to_shared(b + own);
  EACH(k, K / 16)
    EACH(n, N / 16) {
      uint right[4];
      if constexpr (Transposed) {
        LOAD_MATRICES("", right, address + 32 * (n * Stride + k));
      } else {
        LOAD_MATRICES(".trans", right, address + 32 * (k * Stride + n));
      }
      EACH(i, 2) mma(T(), c, 4 * n + 2 * i, a.words[k], right + 2 * i);
    }
}

template <typename T, int K>
INLINE LeftOperand<T, K> as_operand(const Tile<K>& tile) {
  return LeftOperand<T, K>(tile);
}
