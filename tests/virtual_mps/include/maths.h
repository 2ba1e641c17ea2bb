// Metal's maths, about as inaccurate as its specification allows.
#pragma once

namespace sim {

inline bool finite(float x) {
  return __builtin_isfinite(x);
}

// 1 or -1, depending on all bits of x.
inline float side(float x) {
  return as_type<uint>(x) * 2654435761u >> 31 ? 1.0f : -1.0f;
}

// Moves a result by some ulps, unless it is a power of two: those are exact on real hardware.
inline float blurred(float y, int ulps) {
  const uint bits = as_type<uint>(y);
  if (!finite(y) || (bits & 0x7fffff) == 0 || __builtin_fabsf(y) > 3e38f) return y;
  return as_type<float>(bits + int(side(y)) * ulps);
}

// What a fast:: function gives where it is undefined.
constexpr float NONSENSE = 1234.5f;

} // namespace sim

namespace metal {

#define EXACT(name)                \
  inline float name(float x) {     \
    return __builtin_##name##f(x); \
  }
EXACT(ceil)
EXACT(fabs)
EXACT(floor)
EXACT(rint)
EXACT(round)
EXACT(trunc)

inline float copysign(float x, float sign) {
  return __builtin_copysignf(x, sign);
}
inline float fma(float a, float b, float c) {
  return __builtin_fmaf(a, b, c);
}
// Both drop a NaN.
template <typename T>
T min(T a, T b) {
  return a < b || b != b ? a : b;
}
template <typename T>
T max(T a, T b) {
  return a > b || b != b ? a : b;
}

namespace precise {
#define BLURRED(name)                            \
  inline float name(float x) {                   \
    return sim::blurred(__builtin_##name(x), 3); \
  }
BLURRED(acos)
BLURRED(asin)
BLURRED(atan)
BLURRED(cos)
BLURRED(exp)
BLURRED(exp2)
BLURRED(log)
BLURRED(log10)
BLURRED(log2)
BLURRED(sin)
BLURRED(tan)
EXACT(sqrt)
inline float rsqrt(float x) {
  return 1 / __builtin_sqrt(x);
}
} // namespace precise

namespace fast {
inline float exp2(float x) {
  if (!sim::finite(x)) return sim::NONSENSE;
  return sim::blurred(__builtin_exp2(x), 2);
}
inline float log2(float x) {
  if (!sim::finite(x) || x <= 0) return sim::NONSENSE;
  const float y = __builtin_log2(x);
  return x >= 0.5f && x <= 2 ? y + sim::side(x) * 0x1p-23f : sim::blurred(y, 1);
}
inline float sqrt(float x) {
  return sim::finite(x) && x > 0 ? sim::blurred(__builtin_sqrtf(x), 2) : sim::NONSENSE;
}
inline float divide(float x, float y) {
  const bool defined = sim::finite(x) && fabs(y) >= 0x1p-126f && fabs(y) <= 0x1p126f;
  return defined ? sim::blurred(x / y, 2) : sim::NONSENSE;
}
} // namespace fast

#undef EXACT
#undef BLURRED

} // namespace metal
