// The functions that Metal lacks, or has only in forms that overflow or cancel.
//
// Each is within 2e-6 of the true value, relatively. fast:: functions are undefined for infinity
// and NaN on Apple GPUs, so their results are used only for moderate arguments.
// tools/fit_polynomials.py prints the coefficients.
#pragma once
#include "pack.h"
#include "polynomial.h"

#define LN_2 0.693147181f
#define LOG2_E 1.44269504f
// Where a running maximum starts. It is finite, since -inf - -inf would be NaN.
#define LOWEST (-3.40282347e38f)

namespace maths {

INLINE real sign(real x) {
  return x > 0.0f ? splat(1.0f) : x < 0.0f ? splat(-1.0f) : splat(0.0f);
}

// 1 - x^2, without cancellation near 1.
INLINE real one_minus_square(real x) {
  return HAS_FMA ? fma(-x, x, 1.0f) : (1.0f - x) * (1.0f + x);
}

// y where abs(x) < 1, a pole at 1, and undefined beyond.
INLINE real inside_unit_interval(real x, real y) {
  return fabs(x) < 1.0f ? y : fabs(x) == 1.0f ? splat(INFINITY) : splat(NAN);
}

INLINE real expm1(real x) {
  const real small = x *
      polynomial(x, 1.0f, 0.500000042f, 0.166666629f, 0.0416653182f, 0.00833363464f, 0.00139973244f,
                 0.000198411901f);
  return fabs(x) < 0.5f ? small : precise::exp(x) - 1.0f;
}

// The logarithm of a number that is not near 1.
INLINE real coarse_log(real u) {
  const real y = u < INFINITY ? LN_2 * fast::log2(u) : u;
  return u > 0.0f ? y : u == 0.0f ? splat(-INFINITY) : splat(NAN);
}

INLINE real log1p(real x) {
  return fabs(x - 0.06f) < 0.35f ? log1p_near_zero(x) : coarse_log(1.0f + x);
}

INLINE real sigmoid(real x) {
  return reciprocal(1.0f + precise::exp(-x));
}

// From exp(-abs(x)), which cannot overflow.
INLINE real sigmoid_slope(real x) {
  const real e = precise::exp(-fabs(x));
  const real r = reciprocal(1.0f + e);
  return e * r * r;
}

INLINE real softplus(real x) {
  const real e = precise::exp(-fabs(x));
  const real ratio = polynomial(e, 1.0f, -0.499994931f, 0.333190968f, -0.248429818f, 0.191060051f,
                                -0.136632423f, 0.0782259105f, -0.0295052133f, 0.00523268791f);
  return fma(e, ratio, x > 0.0f ? x : splat(0.0f));
}

// 2^x for x <= 0, to a small absolute error. NaN is for the caller to pass on.
INLINE real decay(real x) {
  return fast::exp2(max(x, splat(-64.0f)));
}

INLINE real tanh(real x) {
  const real small =
      x * polynomial(x * x, 1.0f, -0.3333231f, 0.133101736f, -0.0521014795f, 0.0154754266f);
  const real e = decay(fabs(x) * (-2.0f * LOG2_E));
  return fabs(x) >= 0.6f ? copysign(fast::divide(1.0f - e, 1.0f + e), x) : small;
}

// (e^a + side * e^-a) / 2, for a >= 0. Near 89 the result is finite and e^a is not, so e^a / 2 is
// computed from its square root.
INLINE real half_exponentials(real a, float side) {
  const real root = precise::exp(0.5f * a);
  const real rising = (0.5f * root) * root;
  return fma(reciprocal(rising), 0.25f * side, rising);
}

INLINE real sinh(real x) {
  const real small = x * polynomial(x * x, 1.0f, 0.166667338f, 0.00832991192f, 0.000203939897f);
  const real large = copysign(half_exponentials(fabs(x), -1.0f), x);
  return fabs(x) < 1.0f ? small : large;
}

INLINE real cosh(real x) {
  return half_exponentials(fabs(x), 1.0f);
}

// From 4096 on, asinh(x) and acosh(x) both round to log(2x), and x^2 may overflow.
INLINE real asinh(real x) {
  const real a = fabs(x);
  const real small = x * polynomial(x * x, 1.0f, -0.166666667f, 0.075f, -0.0446428571f, 0.0303819f);
  const real y = coarse_log(a < 4096.0f ? a + fast::sqrt(fma(a, a, 1.0f)) : a);
  return a < 0.3f ? small : copysign(a < 4096.0f ? y : y + LN_2, x);
}

INLINE real acosh(real x) {
  const real t = x - 1.0f;
  const real y = log1p(x < 4096.0f ? t + precise::sqrt(t * (x + 1.0f)) : t);
  return x < 1.0f ? splat(NAN) : x < 4096.0f ? y : y + LN_2;
}

INLINE real atanh(real x) {
  const real a = fabs(x);
  const real small = x *
      polynomial(x * x, 1.0f, 0.333333333f, 0.2f, 0.142857143f, 0.111111111f, 0.0909090909f,
                 0.0769230769f);
  const real y = 0.5f * LN_2 * fast::log2(fast::divide(1.0f + a, 1.0f - a));
  return a < 0.35f ? small : copysign(inside_unit_interval(x, y), x);
}

INLINE real erf(real x) {
  const real small = x *
      polynomial(x * x, 1.12837912f, -0.376123262f, 0.112801801f, -0.0267113113f, 0.00491755137f,
                 -0.0005631422f);
  const real log2_erfc =
      polynomial(min(fabs(x), splat(4.0f)) - 1.0f, -2.66841825f, -3.80714938f, -1.21689662f,
                 -0.0585585628f, 0.0128511943f, -0.00193892178f, 0.00014041835f);
  const real large = copysign(1.0f - fast::exp2(log2_erfc), x);
  return fabs(x) >= 1.0f ? large : small;
}

// The normal distribution function. It keeps its relative accuracy in the negative tail,
// where 1 + erf(x / sqrt(2)) cancels.
INLINE real normal_cdf(real x) {
  const real a = min(fabs(x), splat(14.0f));
  const real t = reciprocal(fma(a, 0.3f, 1.0f));
  const real ratio =
      polynomial(t, 0.119643869f, 0.120473867f, 0.102157027f, 0.118777863f, -0.0282410918f,
                 0.165859536f, -0.1185741f, 0.0154197653f, 0.00448330846f);
  const real tail = fast::exp2(a * a * (-0.5f * LOG2_E)) * (t * ratio);
  return x >= 0.0f ? 1.0f - tail : tail;
}

// A variable in which erfinv(x) / x is close to a polynomial for every float in (-1, 1).
INLINE real erfinv_variable(real x) {
  return fast::sqrt(4.0f - fast::log2(one_minus_square(x))) - 3.5f;
}

INLINE real erfinv(real x) {
  const real ratio =
      polynomial(erfinv_variable(x), 2.22966141f, 0.987534958f, -0.0203163518f, -0.0191780556f,
                 0.0207557313f, -0.00903020013f, -0.000589988038f, 0.0028917172f, -0.000920698591f,
                 -0.000418854745f, 0.000239683006f, 2.58792393e-05f, -2.12365777e-05f);
  return x * inside_unit_interval(x, ratio);
}

// Has its own fit, since exp(erfinv(x)^2) would multiply the error of erfinv by up to 30.
INLINE real erfinv_slope(real x) {
  const real scaled =
      polynomial(erfinv_variable(x), 0.413049519f, -0.1584049f, 0.0625665791f, -0.0227027004f,
                 0.00610455213f, -0.000293672688f, -0.000788789558f, 0.000398917791f,
                 -3.35169865e-05f, -3.29859335e-05f, 7.85856471e-06f, 2.5390051e-07f);
  return inside_unit_interval(x, fast::divide(scaled, one_minus_square(x)));
}

} // namespace maths
