// The activations, which several families apply.
#pragma once
#include "map.h"
#include "maths.h"

#include "params/gate.h"

// The tanh form of GELU equals x * sigmoid(gelu_logit(x)), which neither overflows nor cancels.
INLINE real gelu_logit(real x) {
  return x * fma(x * x, 0.0713548163f, 1.59576912f);
}

INLINE real gelu_tanh_slope(real x) {
  const real c = min(max(x, splat(-20.0f)), splat(20.0f)); // keeps c^3 finite
  const real logit_slope = fma(c * c, 3.0f * 0.0713548163f, 1.59576912f);
  return fma(c * logit_slope, maths::sigmoid_slope(gelu_logit(x)), maths::sigmoid(gelu_logit(x)));
}

INLINE real gelu_slope(real x) {
  return fma(0.39894228f * x, precise::exp(-0.5f * x * x), maths::normal_cdf(x));
}

// normal_cdf is constant below -14, so there a huge x would make the product large again.
INLINE real gelu_value(real x) {
  return (x < -14.0f ? splat(-0.0f) : x) * maths::normal_cdf(x);
}

// gpt-oss's gate is the product of these two. Unlike `min`, a comparison passes a NaN on.
INLINE real clamped_silu(real gate, Clamp c) {
  const real g = gate > c.limit ? splat(c.limit) : gate;
  return g * maths::sigmoid(g * c.alpha);
}
INLINE real clamped_up(real up, Clamp c) {
  return (fabs(up) > c.limit ? copysign(splat(c.limit), up) : up) + 1.0f;
}

// clang-format off
FUNCTION(Identity, x, g)
FUNCTION(Sigmoid, maths::sigmoid(x), g * maths::sigmoid_slope(x))
FUNCTION(Silu, x * maths::sigmoid(x), g * fma(x, maths::sigmoid_slope(x), maths::sigmoid(x)))
FUNCTION(Gelu, gelu_value(x), g * gelu_slope(x))
FUNCTION(GeluTanh, x * maths::sigmoid(gelu_logit(x)), g * gelu_tanh_slope(x))
// clang-format on
