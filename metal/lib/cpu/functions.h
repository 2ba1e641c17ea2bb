// The part of Metal's standard library that the kernels use, on one CPU register.
#pragma once

typedef at::vec::Vectorized<float> TorchVector;

// Applies one of at::vec's functions. Its portable class is wider than our register.
template <typename F>
INLINE real through_torch(real x, F f) {
  f(TorchVector::loadu(&x, REAL_WIDTH)).store(&x, REAL_WIDTH);
  return x;
}
#define FROM_TORCH(name, method)                                       \
  INLINE real name(real x) {                                           \
    return through_torch(x, [](TorchVector v) { return v.method(); }); \
  }

FROM_TORCH(ceil, ceil)
FROM_TORCH(floor, floor)
FROM_TORCH(rint, round)
FROM_TORCH(trunc, trunc)

template <typename T>
INLINE T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
INLINE T max(T a, T b) {
  return b > a ? b : a;
}
#if defined(CPU_CAPABILITY_AVX512) // the same, which the compiler does not see for itself
INLINE real min(real a, real b) {
  return _mm512_min_ps(b, a);
}
INLINE real max(real a, real b) {
  return _mm512_max_ps(b, a);
}
#elif defined(CPU_CAPABILITY_AVX2)
INLINE real min(real a, real b) {
  return _mm256_min_ps(b, a);
}
INLINE real max(real a, real b) {
  return _mm256_max_ps(b, a);
}
#endif
INLINE real fabs(real x) {
  return real(Uints(x) & 0x7fffffffu);
}
INLINE real copysign(real x, real sign) {
  return real(Uints(fabs(x)) | (Uints(sign) & 0x80000000u));
}

template <typename A, typename B, typename C>
INLINE real fma(A a, B b, C c) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_fmadd_ps(splat(a), splat(b), splat(c));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_fmadd_ps(splat(a), splat(b), splat(c));
#elif defined(__aarch64__)
  return real(vfmaq_f32(float32x4_t(splat(c)), float32x4_t(splat(a)), float32x4_t(splat(b))));
#else
  return splat(a) * splat(b) + splat(c);
#endif
}

template <typename F>
INLINE float fold(real x, F f) {
  UNROLL for (int distance = REAL_WIDTH / 2; distance > 0; distance /= 2) {
    real other = x;
    UNROLL for (int i = 0; i < REAL_WIDTH; ++i) other[i] = x[i ^ distance];
    x = f(x, other);
  }
  return x[0];
}
INLINE float sum_of(real x) {
  return fold(x, [](real a, real b) { return a + b; });
}
INLINE float max_of(real x) {
  return fold(x, [](real a, real b) { return max(a, b); });
}
INLINE float first_of(real x) {
  return x[0];
}

#include "polynomial.h"

// Adding this rounds a float to an integer, which it leaves in the low bits.
constexpr float ROUNDER = 12582912.0f;

// 2^n * e^r, for abs(r) <= ln(2) / 2 and an integer n in [-125, 129] given as n + ROUNDER.
INLINE real scaled_exp(real shifted, real r) {
  const real y =
      polynomial(r, 1.0f, 0.999999947f, 0.499993769f, 0.16666935f, 0.0418751112f, 0.00833332088f);
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_scalef_ps(y, shifted - ROUNDER);
#else
  // Two factors, since 2^n alone may be out of range.
  const Ints n = Ints(shifted) - Ints(splat(ROUNDER));
  return y * real(Uints((n >> 1) + 127) << 23) * real(Uints(n - (n >> 1) + 127) << 23);
#endif
}

// e * per_octave + log(m) * per_log, where x = 2^e * m and m is near 1.
INLINE real scaled_log(real x, float per_octave, float per_log) {
  const auto subnormal = x < 0x1p-126f;
  const Ints bits = Ints(subnormal ? x * 0x1p23f : x);
  const Ints e = Ints(Uints(bits) - 0x3f3504f3u) >> 23;
  const real m = real(Uints(bits) - (Uints(e) << 23)) - 1.0f;
  const real log_m = log1p_near_zero(m);
  const real octaves = __builtin_convertvector(subnormal ? e - 23 : e, real);
  const real y = x < INFINITY ? fma(octaves, per_octave, log_m * per_log) : x;
  return x > 0.0f ? y : x == 0.0f ? splat(-INFINITY) : splat(NAN);
}

// Exponentials and logarithms are in the hot loop of several kernels, so they are inline.
namespace precise {
FROM_TORCH(acos, acos)
FROM_TORCH(asin, asin)
FROM_TORCH(atan, atan)
FROM_TORCH(cos, cos)
FROM_TORCH(sin, sin)
FROM_TORCH(sqrt, sqrt)
FROM_TORCH(tan, tan)

INLINE real rsqrt(real x) {
  return 1.0f / sqrt(x);
}
INLINE float rsqrt(float x) {
  return 1.0f / std::sqrt(x);
}
// Results below the normal range are zero: a subnormal would stall some processors.
INLINE real exp2(real x) {
  const real t = min(max(x, splat(-125.0f)), splat(129.0f));
  const real shifted = t + ROUNDER;
  return x < -125.0f ? real{} : scaled_exp(shifted, (t - (shifted - ROUNDER)) * 0.693147181f);
}
INLINE real exp(real x) {
  const real t = min(max(x, splat(-86.5f)), splat(89.0f));
  const real shifted = fma(t, 1.44269504f, ROUNDER);
  const real n = shifted - ROUNDER;
  const real rest = fma(n, 2.12194440e-4f, fma(n, -0.693359375f, t)); // t - n ln 2, in two parts
  return x < -86.5f ? real{} : scaled_exp(shifted, rest);
}
INLINE real log(real x) {
  return scaled_log(x, 0.693147181f, 1.0f);
}
INLINE real log2(real x) {
  return scaled_log(x, 1.0f, 1.44269504f);
}
INLINE real log10(real x) {
  return scaled_log(x, 0.301029996f, 0.434294482f);
}
} // namespace precise

INLINE real reciprocal(real x) {
  return 1.0f / x;
}

INLINE real power_of_two(real x) {
  return precise::exp2(x);
}

namespace fast {
using precise::exp2;
using precise::log2;
using precise::sqrt;
template <typename A>
INLINE real divide(A x, real y) {
  return x / y;
}
} // namespace fast
