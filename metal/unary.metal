// The unary ops: each one's value at x, and the gradient of x given g, that of the value.
// csrc/ops/unary.cpp defines an op for each function here.
#include "activations.h"

INLINE real squared(real x) {
  return x * x;
}

// clang-format off
FUNCTION(Abs, fabs(x), g * maths::sign(x))
FUNCTION(Acos, precise::acos(x), -g * precise::rsqrt(maths::one_minus_square(x)))
FUNCTION(Acosh, maths::acosh(x), g * precise::rsqrt(0.0f - maths::one_minus_square(x)))
FUNCTION(Asin, precise::asin(x), g * precise::rsqrt(maths::one_minus_square(x)))
FUNCTION(Asinh, maths::asinh(x), g * precise::rsqrt(fma(x, x, 1.0f)))
FUNCTION(Atan, precise::atan(x), g / fma(x, x, 1.0f))
FUNCTION(Atanh, maths::atanh(x), g / maths::one_minus_square(x))
FUNCTION(Ceil, ceil(x), splat(0.0f))
FUNCTION(Cos, precise::cos(x), -g * precise::sin(x))
FUNCTION(Cosh, maths::cosh(x), g * maths::sinh(x))
FUNCTION(Erf, maths::erf(x), g * 1.12837917f * precise::exp(-x * x))
FUNCTION(Erfinv, maths::erfinv(x), g * maths::erfinv_slope(x))
FUNCTION(Exp, precise::exp(x), g * precise::exp(x))
FUNCTION(Exp2, precise::exp2(x), g * (2.0f * LN_2) * precise::exp2(x - 1.0f))
FUNCTION(Expm1, maths::expm1(x), g * precise::exp(x))
FUNCTION(Floor, floor(x), splat(0.0f))
FUNCTION(Log, precise::log(x), g / x)
FUNCTION(Log10, precise::log10(x), g * 0.434294482f / x)
FUNCTION(Log1p, maths::log1p(x), g / (1.0f + x))
FUNCTION(Log2, precise::log2(x), g * LOG2_E / x)
FUNCTION(Neg, -x, -g)
FUNCTION(Recip, 1.0f / x, -g * squared(1.0f / x))
FUNCTION(Relu, x <= 0.0f ? splat(0.0f) : x, x <= 0.0f ? splat(0.0f) : g)
FUNCTION(Round, rint(x), splat(0.0f))
FUNCTION(Rsqrt, precise::rsqrt(x), g * -0.5f * precise::rsqrt(x) * squared(precise::rsqrt(x)))
FUNCTION(Sign, maths::sign(x), splat(0.0f))
FUNCTION(Sin, precise::sin(x), g * precise::cos(x))
FUNCTION(Sinh, maths::sinh(x), g * maths::cosh(x))
FUNCTION(Softplus, maths::softplus(x), g * maths::sigmoid(x))
FUNCTION(Sqrt, precise::sqrt(x), g * 0.5f * precise::rsqrt(x))
FUNCTION(Square, x * x, g * 2.0f * x)
FUNCTION(Tan, precise::tan(x), g * (1.0f + squared(precise::tan(x))))
FUNCTION(Tanh, maths::tanh(x), g * 4.0f * maths::sigmoid_slope(2.0f * x))
FUNCTION(Trunc, trunc(x), splat(0.0f))

// variants: map<F, T, T> for F in functions Sigmoid Silu Gelu GeluTanh; T in floats
// variants: map_backward<F, T, T> for F in functions Sigmoid Silu Gelu GeluTanh; T in floats
