// The part of Metal's standard library that the kernels use, on one CPU register.
#pragma once

template <typename T>
INLINE T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
INLINE T max(T a, T b) {
  return b > a ? b : a;
}
#if REAL_WIDTH == 16 // the same, which the compiler does not see for itself
INLINE real min(real a, real b) {
  return _mm512_min_ps(b, a);
}
INLINE real max(real a, real b) {
  return _mm512_max_ps(b, a);
}
#elif REAL_WIDTH == 8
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

#if REAL_WIDTH == 16
#define ROUNDED(x, mode, on_arm) _mm512_roundscale_ps(x, _MM_FROUND_TO_##mode | _MM_FROUND_NO_EXC)
#elif REAL_WIDTH == 8
#define ROUNDED(x, mode, on_arm) _mm256_round_ps(x, _MM_FROUND_TO_##mode | _MM_FROUND_NO_EXC)
#elif defined(__aarch64__)
#define ROUNDED(x, mode, on_arm) real(on_arm(float32x4_t(x)))
#endif
#ifdef ROUNDED
INLINE real rint(real x) {
  return ROUNDED(x, NEAREST_INT, vrndnq_f32);
}
INLINE real floor(real x) {
  return ROUNDED(x, NEG_INF, vrndmq_f32);
}
INLINE real ceil(real x) {
  return ROUNDED(x, POS_INF, vrndpq_f32);
}
INLINE real trunc(real x) {
  return ROUNDED(x, ZERO, vrndq_f32);
}
#else // SSE2 has no instruction for these. From 2^23 on, every float is an integer.
INLINE real rint(real x) {
  return fabs(x) < 0x1p23f ? copysign((fabs(x) + 0x1p23f) - 0x1p23f, x) : x;
}
INLINE real floor(real x) {
  return rint(x) > x ? rint(x) - 1.0f : rint(x);
}
INLINE real ceil(real x) {
  return -floor(-x);
}
INLINE real trunc(real x) {
  return copysign(floor(fabs(x)), x);
}
#endif

INLINE real square_root(real x) {
#if REAL_WIDTH == 16
  return _mm512_sqrt_ps(x);
#elif REAL_WIDTH == 8
  return _mm256_sqrt_ps(x);
#elif defined(__aarch64__)
  return real(vsqrtq_f32(float32x4_t(x)));
#else
  return _mm_sqrt_ps(x);
#endif
}

// Whether a comparison holds in any lane.
INLINE bool any_of(Ints holds) {
#if REAL_WIDTH == 16
  return _mm512_movepi32_mask(__m512i(holds));
#elif REAL_WIDTH == 8
  return _mm256_movemask_ps(real(holds));
#elif defined(__aarch64__)
  return vmaxvq_u32(uint32x4_t(holds));
#else
  return _mm_movemask_ps(real(holds));
#endif
}

template <typename A, typename B, typename C>
INLINE real fma(A a, B b, C c) {
#if REAL_WIDTH == 16
  return _mm512_fmadd_ps(splat(a), splat(b), splat(c));
#elif REAL_WIDTH == 8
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
#if REAL_WIDTH == 16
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

namespace precise {
INLINE real sqrt(real x) {
  return square_root(x);
}
INLINE real rsqrt(real x) {
  return 1.0f / sqrt(x);
}
INLINE float rsqrt(float x) {
  return 1.0f / __builtin_sqrtf(x);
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
