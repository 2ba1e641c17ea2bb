// The primitives on CPUs: a threadgroup is one thread, and a `real` is one vector register.
//
// The compiler is given REAL_WIDTH: 16 for AVX-512, 8 for AVX2, and 4 for SSE2 or NEON. Kernels
// compile at their first use, so this includes as little as it can, and nothing of torch's.
#pragma once
#include <stdint.h>
#if defined(__aarch64__)
#include <arm_neon.h>
#elif REAL_WIDTH == 4
#include <emmintrin.h>
#else
#include <immintrin.h>
#endif

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define SIMD_WIDTH 1
#define PACK_REALS(element_bytes) 1
#define ALIGNED 0
#define MASKS_ABSENT_LOADS false
#define HAS_FMA false // SSE2 has none, and rounds the product

// The kernels are in this namespace too, where our functions hide the C library's of the same name.
namespace {

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef float real __attribute__((vector_size(4 * REAL_WIDTH)));
typedef int32_t Ints __attribute__((vector_size(4 * REAL_WIDTH)));
typedef uint32_t Uints __attribute__((vector_size(4 * REAL_WIDTH)));
typedef ushort Ushorts __attribute__((vector_size(2 * REAL_WIDTH)));
struct half {
  ushort bits;
};
struct bfloat {
  ushort bits;
};

INLINE real splat(real x) {
  return x;
}
INLINE real splat(float x) {
  return x - real{}; // unlike a sum, this keeps the sign of zero
}

INLINE Ints positions() {
  Ints index = {};
  UNROLL for (int i = 0; i < REAL_WIDTH; ++i) index[i] = i;
  return index;
}
INLINE float element(real x, int i) {
  return x[i];
}
INLINE void set_element(real& x, int i, float value) {
  x[i] = value;
}
INLINE real counting_from(float first) {
  return __builtin_convertvector(positions(), real) + first;
}
// For `Unrolled` in pack.h.
constexpr int pack_accesses(int, int registers) {
  return registers;
}
// A constant, so that the compiler removes all cooperation between threads.
INLINE uint team_size_log2(uint) {
  return 0;
}
INLINE real keep_before(real x, uint i, uint end, float fill) {
  return positions() < int(end - i) ? x : splat(fill);
}

#include "cpu/functions.h"
#include "cpu/memory.h"
#include "cpu/shuffles.h"
#include "cpu/trigonometry.h"
#include "keywords.h"

INLINE void threadgroup_barrier(mem_flags) {}
template <typename T>
INLINE T simd_shuffle_xor(T x, ushort) {
  return x;
}

} // namespace
