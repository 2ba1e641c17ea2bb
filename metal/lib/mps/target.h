// The primitives on Apple GPUs. docs/architecture.md lists what every target must supply.
#pragma once
#include <metal_stdlib>

// Names are imported one by one, so that a newer library cannot collide with ours.
namespace fast = metal::fast;
namespace precise = metal::precise;
using metal::ceil;
using metal::copysign;
using metal::fabs;
using metal::floor;
using metal::fma;
using metal::max;
using metal::mem_flags;
using metal::min;
using metal::rint;
using metal::simd_shuffle_xor;
using metal::threadgroup_barrier;
using metal::trunc;

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define SIMD_WIDTH 32
#define REAL_WIDTH 1
#define HAS_FMA true
#define PACK_REALS(element_bytes) 4
#define MASKS_ABSENT_LOADS false

typedef float real;

// For `Unrolled` in pack.h. Four accesses of 256 threads hold a row of 4096.
constexpr int pack_accesses(int wanted, int) {
  return wanted < 1 ? 1 : wanted > 4 ? 4 : wanted;
}

// The quickest forms that are right for infinity and NaN too, which fast:: need not be.
INLINE float reciprocal(float x) {
  return 1.0f / x;
}
INLINE float power_of_two(float x) {
  return precise::exp2(x);
}

// bfloat converts by its bits, since float arithmetic here would flush its subnormals.
INLINE float from_bits(bfloat, ushort bits) {
  return as_type<float>(uint(bits) << 16);
}
INLINE float from_bits(half, ushort bits) {
  return float(as_type<half>(bits));
}
INLINE ushort to_bits(bfloat, float x) {
  const uint bits = as_type<uint>(x);
  const bool is_nan = (bits & 0x7fffffffu) > 0x7f800000u;
  return ushort(is_nan ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}
INLINE ushort to_bits(half, float x) {
  return as_type<ushort>(half(x));
}

#include "scalar_real.h"

template <int N>
INLINE void read_pack(thread float* v, device const float* p, bool present) {
  typedef metal::vec<float, N> Raw;
  const Raw raw = unmasked(present) ? *reinterpret_cast<device const Raw*>(p) : Raw(0.0f);
  UNROLL for (int i = 0; i < N; ++i) v[i] = raw[i];
}

template <int N, typename T>
INLINE void read_pack(thread float* v, device const T* p, bool present) {
  typedef metal::vec<ushort, N> Raw;
  const Raw raw = unmasked(present) ? *reinterpret_cast<device const Raw*>(p) : Raw(0);
  UNROLL for (int i = 0; i < N; ++i) v[i] = from_bits(T(), raw[i]);
}

template <int N>
INLINE void write_pack(device float* p, thread const float* v) {
  metal::vec<float, N> raw;
  UNROLL for (int i = 0; i < N; ++i) raw[i] = v[i];
  *reinterpret_cast<device metal::vec<float, N>*>(p) = raw;
}

template <int N, typename T>
INLINE void write_pack(device T* p, thread const float* v) {
  metal::vec<ushort, N> raw;
  UNROLL for (int i = 0; i < N; ++i) raw[i] = to_bits(T(), v[i]);
  *reinterpret_cast<device metal::vec<ushort, N>*>(p) = raw;
}
