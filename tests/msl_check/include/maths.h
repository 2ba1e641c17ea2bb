// Constants and arithmetic functions. These are overloads, not templates, so that mixed arguments
// convert or are ambiguous by C++'s own rules.
#pragma once

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define HUGE_VALF INFINITY
#define HUGE_VALH half(INFINITY)
#define MAXFLOAT __FLT_MAX__
#define MAXHALF 65504.0h
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define HALF_MAX MAXHALF
#define HALF_MIN 6.103515625e-5h
#define HALF_EPSILON 9.765625e-4h
#define CHAR_BIT 8
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-SHRT_MAX - 1)
#define USHRT_MAX 65535
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX (~0u)
#define LONG_MAX __LONG_MAX__
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX (~0ul)

#define M_E_F 2.71828183f
#define M_LOG2E_F 1.44269504f
#define M_LOG10E_F 0.434294482f
#define M_LN2_F 0.693147181f
#define M_LN10_F 2.30258509f
#define M_PI_F 3.14159265f
#define M_PI_2_F 1.57079633f
#define M_PI_4_F 0.785398163f
#define M_1_PI_F 0.318309886f
#define M_2_PI_F 0.636619772f
#define M_2_SQRTPI_F 1.12837917f
#define M_SQRT2_F 1.41421356f
#define M_SQRT1_2_F 0.707106781f

// In these, T is a scalar or a vector, S its element, and Int and Bool are as wide as T.
// clang-format off
#define __MSL_ORDER(T) \
  T abs(T), min(T, T), max(T, T), min3(T, T, T), max3(T, T, T), median3(T, T, T), clamp(T, T, T);

#define __MSL_MATHS(T, S, Int, Bool)                                                              \
  __MSL_ORDER(T)                                                                                  \
  T acos(T), acosh(T), asin(T), asinh(T), atan(T), atanh(T), ceil(T), cos(T), cosh(T), cospi(T),  \
    exp(T), exp2(T), exp10(T), fabs(T), floor(T), fract(T), log(T), log2(T), log10(T), rint(T),   \
    round(T), rsqrt(T), saturate(T), sin(T), sinh(T), sinpi(T), sqrt(T), tan(T), tanh(T),         \
    tanpi(T), trunc(T);                                                                           \
  T atan2(T, T), copysign(T, T), divide(T, T), fdim(T, T), fmax(T, T), fmin(T, T), fmod(T, T),    \
    nextafter(T, T), pow(T, T), powr(T, T);                                                       \
  T fma(T, T, T), fmax3(T, T, T), fmin3(T, T, T), fmedian3(T, T, T);                              \
  T frexp(T, thread Int&), ldexp(T, Int), modf(T, thread T&), sincos(T, thread T&);               \
  Int ilogb(T);

#define __MSL_COMMON(T, S, Int, Bool)                                                             \
  T sign(T), step(T, T), mix(T, T, T), smoothstep(T, T, T), select(T, T, Bool);                   \
  Bool isfinite(T), isinf(T), isnan(T), isnormal(T), signbit(T), isordered(T, T), isunordered(T, T);

#define __MSL_GEOMETRY(T, S, Int, Bool)                                                           \
  S dot(T, T), length(T), length_squared(T), distance(T, T), distance_squared(T, T);              \
  T normalize(T);

#define __MSL_INTEGER(T, S, Int, Bool)                                                            \
  __MSL_ORDER(T)                                                                                  \
  T clz(T), ctz(T), popcount(T), reverse_bits(T), absdiff(T, T), addsat(T, T), subsat(T, T),      \
    hadd(T, T), rhadd(T, T), mulhi(T, T), rotate(T, T), madhi(T, T, T), madsat(T, T, T),          \
    extract_bits(T, uint, uint), insert_bits(T, T, uint, uint), select(T, T, Bool);

#define __MSL_FOR_VECTORS(F, S) \
  F(S##2, S, int2, bool2) F(S##3, S, int3, bool3) F(S##4, S, int4, bool4)
#define __MSL_FOR_WIDTHS(F, S) F(S, S, int, bool) __MSL_FOR_VECTORS(F, S)

namespace metal {

__MSL_FOR_WIDTHS(__MSL_MATHS, float) __MSL_FOR_WIDTHS(__MSL_MATHS, half)
__MSL_FOR_WIDTHS(__MSL_COMMON, float) __MSL_FOR_WIDTHS(__MSL_COMMON, half)
__MSL_FOR_VECTORS(__MSL_GEOMETRY, float) __MSL_FOR_VECTORS(__MSL_GEOMETRY, half)
__MSL_FOR_WIDTHS(__MSL_INTEGER, char) __MSL_FOR_WIDTHS(__MSL_INTEGER, uchar)
__MSL_FOR_WIDTHS(__MSL_INTEGER, short) __MSL_FOR_WIDTHS(__MSL_INTEGER, ushort)
__MSL_FOR_WIDTHS(__MSL_INTEGER, int) __MSL_FOR_WIDTHS(__MSL_INTEGER, uint)
__MSL_FOR_WIDTHS(__MSL_INTEGER, long) __MSL_FOR_WIDTHS(__MSL_INTEGER, ulong)

namespace fast { __MSL_FOR_WIDTHS(__MSL_MATHS, float) __MSL_FOR_VECTORS(__MSL_GEOMETRY, float) }
namespace precise { __MSL_FOR_WIDTHS(__MSL_MATHS, float) __MSL_FOR_VECTORS(__MSL_GEOMETRY, float) }
// clang-format on

float3 cross(float3, float3);
half3 cross(half3, half3);
bool any(bool), any(bool2), any(bool3), any(bool4);
bool all(bool), all(bool2), all(bool3), all(bool4);

// A bfloat argument widens for the functions above, but not for those that also take integers.
#define __MSL_NO_BFLOAT __attribute__((unavailable("it has no bfloat overload")))
bfloat abs(bfloat) __MSL_NO_BFLOAT;
bfloat min(bfloat, bfloat) __MSL_NO_BFLOAT;
bfloat max(bfloat, bfloat) __MSL_NO_BFLOAT;
bfloat clamp(bfloat, bfloat, bfloat) __MSL_NO_BFLOAT;

} // namespace metal
