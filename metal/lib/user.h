// What users' kernels are written in; docs/kernels.md describes it. Their code is in the namespace
// `user`, where each of Metal's functions takes floats, `real`s and packs alike.
#pragma once
#include "maths.h"
#include "team.h"

#include "params/user.h"

// Metal's float constants, for the targets that lack them.
#ifndef M_PI_F
#define M_E_F 2.71828182846f
#define M_LOG2E_F 1.44269504089f
#define M_LOG10E_F 0.434294481903f
#define M_LN2_F 0.69314718056f
#define M_LN10_F 2.30258509299f
#define M_PI_F 3.14159265359f
#define M_PI_2_F 1.57079632679f
#define M_PI_4_F 0.785398163397f
#define M_1_PI_F 0.318309886184f
#define M_2_PI_F 0.636619772368f
#define M_2_SQRTPI_F 1.1283791671f
#define M_SQRT2_F 1.41421356237f
#define M_SQRT1_2_F 0.707106781187f
#endif
#ifndef MAXFLOAT
#define MAXFLOAT 3.40282347e38f
#endif
#ifndef HUGE_VALF
#define HUGE_VALF INFINITY
#endif
#ifndef FLT_MAX
#define FLT_MAX 3.40282347e38f
#endif
#ifndef FLT_MIN
#define FLT_MIN 1.17549435e-38f
#endif
#ifndef FLT_EPSILON
#define FLT_EPSILON 1.19209290e-7f
#endif

#define PACK_FORMULA(op, formula)                             \
  template <int N, int K>                                     \
  INLINE Pack<N, K> operator op(Pack<N, K> a, Pack<N, K> b) { \
    EACH(i, N * K) a.v[i] = formula;                          \
    return a;                                                 \
  }                                                           \
  template <int N, int K>                                     \
  INLINE Pack<N, K> operator op(Pack<N, K> a, float b) {      \
    return a op filled<Pack<N, K>>(b);                        \
  }
#define NUMBER_FIRST(op)                                 \
  template <int N, int K>                                \
  INLINE Pack<N, K> operator op(float a, Pack<N, K> b) { \
    return filled<Pack<N, K>>(a) op b;                   \
  }
#define ARITHMETIC(op)                                       \
  NUMBER_FIRST(op)                                           \
  template <int N, int K, typename B>                        \
  INLINE void operator op## = (thread Pack<N, K> & a, B b) { \
    a = a op b;                                              \
  }
// It gives 1 where it holds, and 0 elsewhere.
#define COMPARISON(op)                                           \
  PACK_FORMULA(op, a.v[i] op b.v[i] ? splat(1.0f) : splat(0.0f)) \
  NUMBER_FIRST(op)

// clang-format off
PACK_FORMULA(/, a.v[i] / b.v[i])
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/)
COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=) COMPARISON(==) COMPARISON(!=)
    // clang-format on

    template <int N, int K>
    INLINE Pack<N, K> operator-(Pack<N, K> a) {
  EACH(i, N * K) a.v[i] = -a.v[i];
  return a;
}

// A number or a `real` is one part, and a pack has a part for each of its `real`s.
template <typename X>
INLINE int parts_in(X) {
  return 1;
}
template <int N, int K>
INLINE int parts_in(Pack<N, K>) {
  return N * K;
}
template <typename X>
INLINE real real_at(X x, int) {
  return splat(x * 1.0f);
}
template <int N, int K>
INLINE real real_at(Pack<N, K> x, int i) {
  return x.v[i];
}
template <typename X>
INLINE X with_real_at(X, int, real value) {
  return value;
}
INLINE float with_real_at(float, int, real value) {
  return first_of(value);
}
template <int N, int K>
INLINE Pack<N, K> with_real_at(Pack<N, K> x, int i, real value) {
  x.v[i] = value;
  return x;
}

// F::of each element. The result has the widest of the arguments' types.
template <typename F, typename X, typename Y, typename Z>
INLINE auto of_each(X x, Y y, Z z) {
  auto all = x * 1.0f + y * 1.0f + z * 1.0f;
  EACH(i, parts_in(all)) {
    all = with_real_at(all, i, F::of(real_at(x, i), real_at(y, i), real_at(z, i)));
  }
  return all;
}

// As in Metal, and unlike a CPU's own, these drop a NaN on either side.
INLINE real greater(real x, real y) {
  return y != y ? x : max(y, x);
}
INLINE real lesser(real x, real y) {
  return y != y ? x : min(y, x);
}

INLINE real raised(real x, real y) {
  const real size = fabs(x) == 1.0f ? splat(1.0f) : precise::exp2(y * precise::log2(fabs(x)));
  const real signed_size = trunc(0.5f * y) == 0.5f * y ? size : copysign(size, x);
  const real power = trunc(y) == y ? signed_size : x < 0.0f ? splat(NAN) : size;
  return y == 0.0f ? splat(1.0f)
      : y == 1.0f  ? x
      : y == 2.0f  ? x * x
      : y == 3.0f  ? x * x * x
                   : power;
}

// A formula lies outside `user`, so that the names in it are the library's own.
#define FORMULA(F, formula)                                           \
  struct F {                                                          \
    static INLINE real of(real x, real y, real z) { return formula; } \
  };
#define TAKING_1(name, F)             \
  template <typename X>               \
  INLINE auto name(X x) {             \
    return of_each<F>(x, 0.0f, 0.0f); \
  }
#define TAKING_2(name, F)           \
  template <typename X, typename Y> \
  INLINE auto name(X x, Y y) {      \
    return of_each<F>(x, y, 0.0f);  \
  }
#define TAKING_3(name, F)                       \
  template <typename X, typename Y, typename Z> \
  INLINE auto name(X x, Y y, Z z) {             \
    return of_each<F>(x, y, z);                 \
  }
// clang-format off
#define PRECISE(count, name, formula) \
  FORMULA(precise_##name, formula) namespace user { TAKING_##count(name, precise_##name) }
#define FAST(count, name, formula) \
  FORMULA(fast_##name, formula) namespace user { namespace fast { TAKING_##count(name, fast_##name) } }

PRECISE(1, abs, fabs(x))
PRECISE(1, acos, precise::acos(x))
PRECISE(1, acosh, maths::acosh(x))
PRECISE(1, asin, precise::asin(x))
PRECISE(1, asinh, maths::asinh(x))
PRECISE(1, atan, precise::atan(x))
PRECISE(1, atanh, maths::atanh(x))
PRECISE(1, ceil, ceil(x))
PRECISE(1, cos, precise::cos(x))
PRECISE(1, cosh, maths::cosh(x))
PRECISE(1, erf, maths::erf(x))
PRECISE(1, exp, precise::exp(x))
PRECISE(1, exp2, precise::exp2(x))
PRECISE(1, expm1, maths::expm1(x))
PRECISE(1, fabs, fabs(x))
PRECISE(1, floor, floor(x))
PRECISE(1, log, precise::log(x))
PRECISE(1, log10, precise::log10(x))
PRECISE(1, log1p, maths::log1p(x))
PRECISE(1, log2, precise::log2(x))
PRECISE(1, rint, rint(x))
PRECISE(1, round, trunc(x + copysign(splat(0.49999997f), x)))
PRECISE(1, rsqrt, precise::rsqrt(x))
PRECISE(1, sigmoid, maths::sigmoid(x))
PRECISE(1, sign, maths::sign(x))
PRECISE(1, sin, precise::sin(x))
PRECISE(1, sinh, maths::sinh(x))
PRECISE(1, softplus, maths::softplus(x))
PRECISE(1, sqrt, precise::sqrt(x))
PRECISE(1, tan, precise::tan(x))
PRECISE(1, tanh, maths::tanh(x))
PRECISE(1, trunc, trunc(x))
PRECISE(2, copysign, copysign(x, y))
PRECISE(2, fmax, greater(x, y))
PRECISE(2, fmin, lesser(x, y))
PRECISE(2, max, greater(x, y))
PRECISE(2, min, lesser(x, y))
PRECISE(2, pow, raised(x, y))
PRECISE(2, step, y < x ? splat(0.0f) : splat(1.0f))
PRECISE(3, clamp, lesser(greater(x, y), z))
PRECISE(3, fma, fma(x, y, z))
PRECISE(3, mix, fma(y - x, z, x))
FAST(1, exp, fast::exp2(x * LOG2_E))
FAST(1, exp2, fast::exp2(x))
FAST(1, log, fast::log2(x) * LN_2)
FAST(1, log2, fast::log2(x))
FAST(1, sqrt, fast::sqrt(x))
FAST(2, divide, fast::divide(x, y))
// clang-format on
FORMULA(Selected, z != 0.0f ? y : x)

// Lets the threadgroup use `scratch` again at once, as in a loop.
template <typename Op>
INLINE float across_row(float x, Team team, threadgroup float* scratch) {
  x = across_team<Op>(x, team, scratch);
  if (team.size > SIMD_WIDTH) threadgroup_barrier(mem_flags::mem_threadgroup);
  return x;
}

typedef LongSum Sum;
struct Max {
  real so_far;
};

INLINE Max empty_max() {
  return Max{splat(-INFINITY)};
}

template <typename P>
INLINE void add(thread Sum& sum, P x, Slot<P> s) {
  add_dot(sum, s.whole ? x : padded(x, s, 0.0f), filled<P>(1.0f), s);
}

template <typename P>
INLINE void add(thread Max& largest, P x, Slot<P> s) {
  if (!s.whole) x = padded(x, s, -INFINITY);
  EACH(i, P::reals) {
    if (i / P::access_reals < s.accesses) largest.so_far = max(largest.so_far, x.v[i]);
  }
}

template <typename P>
INLINE P columns(Slot<P> s) {
  P p;
  EACH(i, P::reals) {
    p.v[i] = counting_from(float(column_of(s, i / P::access_reals, i % P::access_reals)));
  }
  return p;
}

// These use the parameters that every user's body is given.
#define row_sum(sum) across_row<Plus>(sum_of((sum).earlier + (sum).recent), team, _scratch)
#define row_max(largest) across_row<Larger>(max_of((largest).so_far), team, _scratch)
#define team_over(width) with_width(team, _has_row ? (width) : 0)

namespace user {

namespace precise = user;
namespace metal = user;
namespace fast {
using namespace user;
}

// Metal's float(x). On a CPU a comparison gives a register of masks, which converts to nothing.
template <typename X>
INLINE real _float(X x) {
  return real_at(x, 0);
}
INLINE real _float(decltype(real() < real()) holds) {
  return holds ? splat(1.0f) : splat(0.0f);
}

template <typename X, typename Y, typename Holds>
INLINE auto select(X x, Y y, Holds holds) {
  return holds ? real_at(y, 0) : real_at(x, 0);
}
template <typename X, typename Y>
INLINE auto select(X x, Y y, bool holds) {
  return of_each<Selected>(x, y, holds);
}
template <typename X, typename Y, int N, int K>
INLINE auto select(X x, Y y, Pack<N, K> holds) {
  return of_each<Selected>(x, y, holds);
}

} // namespace user
