// Metal's keywords and the primitives on NVIDIA GPUs. Compiled by NVRTC, with no headers.
#pragma once

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define SIMD_WIDTH 32
#define REAL_WIDTH 1
#define HAS_FMA true
#define PACK_REALS(element_bytes) (16 / (element_bytes))
// A branch around the load of an optional buffer would keep the loads after it waiting.
#define MASKS_ABSENT_LOADS true
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

#include "keywords.h"

typedef float real;
struct half {
  ushort bits;
};
struct bfloat {
  ushort bits;
};

// For `Unrolled` in pack.h.
constexpr int pack_accesses(int wanted, int) {
  return wanted < 1 ? 1 : wanted;
}

// In a replay, a kernel starts while the one before it runs, which hides the time of its launch. It
// calls this before it touches memory, and then lets the next one start.
INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE void threadgroup_barrier(mem_flags) {
  __syncthreads();
}
template <typename T>
INLINE T simd_shuffle_xor(T x, ushort mask) {
  return __shfl_xor_sync(0xffffffffu, x, mask);
}

namespace precise {
using ::acos;
using ::asin;
using ::atan;
using ::cos;
using ::exp;
using ::exp2;
using ::log;
using ::log10;
using ::log2;
using ::rsqrt;
using ::sin;
using ::sqrt;
using ::tan;
} // namespace precise

namespace fast {
#define APPROXIMATE(name, instruction)                             \
  INLINE float name(float x) {                                     \
    float y;                                                       \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                                      \
  }
APPROXIMATE(exp2, "ex2")
APPROXIMATE(log2, "lg2")
APPROXIMATE(sqrt, "sqrt")
APPROXIMATE(reciprocal, "rcp")
INLINE float divide(float x, float y) {
  return x * reciprocal(y);
}
} // namespace fast
using fast::reciprocal;
INLINE float power_of_two(float x) {
  return fast::exp2(x);
}

INLINE float from_bits(bfloat, ushort bits) {
  return __uint_as_float(uint(bits) << 16);
}
INLINE float from_bits(half, ushort bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
INLINE float from_high_bits(bfloat, uint word) {
  return __uint_as_float(word & 0xffff0000u);
}
INLINE float from_high_bits(half, uint word) {
  return from_bits(half(), ushort(word >> 16));
}

#if __CUDA_ARCH__ >= 800
INLINE uint to_word(bfloat, float low, float high) {
  uint word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
INLINE uint to_word(half, float low, float high) {
  uint word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
template <typename T>
INLINE ushort to_bits(T, float x) {
  return ushort(to_word(T(), x, 0.0f));
}
// In the upper half of a word it needs no shift.
INLINE real round_to(bfloat, real x) {
  return __uint_as_float(to_word(bfloat(), 0.0f, x));
}
#else
INLINE ushort to_bits(bfloat, float x) {
  const uint bits = __float_as_uint(x);
  return ushort(x != x ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}
INLINE ushort to_bits(half, float x) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
template <typename T>
INLINE uint to_word(T, float low, float high) {
  return to_bits(T(), low) | uint(to_bits(T(), high)) << 16;
}
#endif

#include "scalar_real.h"

// What one vector instruction moves.
template <int Count>
struct alignas(4 * Count) Words {
  uint at[Count];
};

// The load alone is conditional, so that it is predicated and several can be in flight.
template <int Count>
INLINE Words<Count> read_words(const void* p, bool present) {
  Words<Count> words = {};
  if (present) words = *static_cast<const Words<Count>*>(p);
  return words;
}

template <int N>
INLINE void read_pack(float* v, const float* p, bool present) {
  constexpr int Count = N < 4 ? N : 4;
  UNROLL for (int i = 0; i < N; i += Count) {
    const Words<Count> words = read_words<Count>(p + i, present);
    UNROLL for (int j = 0; j < Count; ++j) v[i + j] = __uint_as_float(words.at[j]);
  }
}

template <int N, typename T>
INLINE void read_pack(float* v, const T* p, bool present) {
  const Words<N / 2> words = read_words<N / 2>(p, present);
  UNROLL for (int i = 0; i < N / 2; ++i) {
    v[2 * i] = from_bits(T(), ushort(words.at[i]));
    v[2 * i + 1] = from_high_bits(T(), words.at[i]);
  }
}

template <int N>
INLINE void write_pack(float* p, const float* v) {
  constexpr int Count = N < 4 ? N : 4;
  UNROLL for (int i = 0; i < N; i += Count) {
    Words<Count> words;
    UNROLL for (int j = 0; j < Count; ++j) words.at[j] = __float_as_uint(v[i + j]);
    *reinterpret_cast<Words<Count>*>(p + i) = words;
  }
}

template <int N, typename T>
INLINE void write_pack(T* p, const float* v) {
  Words<N / 2> words;
  UNROLL for (int i = 0; i < N / 2; ++i) words.at[i] = to_word(T(), v[2 * i], v[2 * i + 1]);
  *reinterpret_cast<Words<N / 2>*>(p) = words;
}
