// The six trigonometric functions on one CPU register: sin and cos within 2 ulps, the others
// within 1. tools/fit_polynomials.py prints the coefficients.
#pragma once

// Pi / 2 is the sum of these.
constexpr float HALF_PI = 0x1.921fb6p0f, HALF_PI_2 = -0x1.777a5cp-25f, HALF_PI_3 = -0x1.ee59dap-50f;

// a * b + c from the exact product, even on SSE2, where `fma` rounds the product.
template <typename B>
INLINE real exact_fma(real a, B b, real c) {
#if REAL_WIDTH == 4 && !defined(__aarch64__)
  typedef double Doubles __attribute__((vector_size(8 * REAL_WIDTH)));
  const Doubles product =
      __builtin_convertvector(a, Doubles) * __builtin_convertvector(splat(b), Doubles);
  return __builtin_convertvector(product + __builtin_convertvector(c, Doubles), real);
#else
  return fma(a, b, c);
#endif
}

// y, negated where the top bit of `sign` is set.
INLINE real flipped(real y, Uints sign) {
  return real(Uints(y) ^ (sign & 0x80000000u));
}

// An angle as quadrant * pi / 2 + r + rest, where abs(r) is about pi / 4 at most, and `rest` is
// what rounding took from r. Only the two lowest bits of the quadrant count.
struct Angle {
  real r;
  real rest;
  Uints quadrant;
};

// For an angle this large, the three floats above give pi / 2 too coarsely.
constexpr float LARGE_ANGLE = 1e5f;

// Reduces the large, finite lanes of a again, by Payne and Hanek's method: an integer product with
// the 128 bits of 2 / pi that decide the quadrant and the remainder at that exponent.
[[maybe_unused]] __attribute__((noinline)) void reduce_large(real a, Angle& angle) {
  typedef unsigned __int128 Wide;
  // 2 / pi, times 2^240.
  constexpr Wide HIGH = Wide(0x0000a2f9836e4e44) << 64 | 0x1529fc2757d1f534;
  constexpr Wide LOW = Wide(0xddc0db6295993c43) << 64 | 0x9041fe5163abdebb;
  for (int i = 0; i < REAL_WIDTH; ++i) {
    if (!(a[i] >= LARGE_ANGLE && a[i] < INFINITY)) continue;
    const uint bits = Uints(a)[i], shift = 264 - (bits >> 23);
    const Wide window = HIGH << (128 - shift) | LOW >> shift;
    // Two bits of quadrant, and 62 of fraction.
    const uint64_t quadrants = window * ((bits & 0x7fffffu) | 0x800000u) >> 64;
    const double r = double(int64_t(quadrants << 2)) * (1.5707963267948966 * 0x1p-64);
    angle.r[i] = float(r);
    angle.rest[i] = float(r - float(r));
    angle.quadrant[i] = (quadrants + (uint64_t(1) << 61)) >> 62;
  }
}

// Reduces an angle a >= 0 to its quadrant and remainder.
INLINE Angle reduced(real a) {
  const real shifted = fma(a, 0.636619772f, ROUNDER), n = shifted - ROUNDER;
  const real first = exact_fma(n, -HALF_PI, a);
  const real r = fma(n, -HALF_PI_3, exact_fma(n, -HALF_PI_2, first));
  // The same difference again, keeping what each step rounds away.
  const real product = n * HALF_PI_2, rough = first - product;
  const real lost = ((first - rough) - product) - exact_fma(n, HALF_PI_2, -product);
  const Angle angle = {r, (rough - r) + fma(n, -HALF_PI_3, lost), Uints(shifted)};
  if (__builtin_expect(!any_of(a >= LARGE_ANGLE), 1)) return angle;
  Angle large = angle; // a copy, so that the usual case stays in registers
  reduce_large(a, large);
  return large;
}

// The sine of the angle plus this many right angles, negated by `sign`.
INLINE real turned_sine(Angle angle, uint turns, Uints sign) {
  const real r = angle.r, s = r * r;
  const real sine = fma(r * s, polynomial(s, -0.166666645f, 0.00833271417f, -0.000195808408f), r);
  const real cosine = polynomial(s, 1.0f, -0.5f, 0.0416666645f, -0.00138882695f, 2.45409944e-05f);
  const Uints quadrant = angle.quadrant + turns;
  return flipped(Ints(quadrant << 31) < 0 ? cosine : sine, sign ^ quadrant << 30);
}

// right_angles * pi / 2 + main + small, rounded about once. Unless it is 0, the first term must be
// the largest. `right_angles` is 0 or a power of two.
INLINE real past_right_angles(real right_angles, real main, real small) {
  const real start = right_angles * HALF_PI, sum = start + main;
  return sum + (((start - sum) + main) + fma(right_angles, HALF_PI_2, small));
}

// asin(t) as t + tail. Up to 1/2, t is a. Beyond, t is sqrt((1 - a) / 2), whose arcsine is half of
// acos(a).
struct Arcsine {
  real t;
  real tail;
};

INLINE Arcsine folded_arcsine(real a) {
  const auto folded = a > 0.5f;
  const real s = folded ? fma(a, -0.5f, 0.5f) : a * a, root = square_root(s);
  const real t = folded ? root : a;
  const real root_error = exact_fma(-root, root, s) / fma(root, 2.0f, 1e-30f);
  const real series = polynomial(s, 0.166666663f, 0.0750009926f, 0.0445979434f, 0.0311168216f,
                                 0.0170756471f, 0.0338084517f);
  return {t, fma(t * s, series, folded ? root_error : real{})};
}

namespace precise {

INLINE real sin(real x) {
  return turned_sine(reduced(fabs(x)), 0, Uints(x));
}

INLINE real cos(real x) {
  return turned_sine(reduced(fabs(x)), 1, Uints{});
}

INLINE real tan(real x) {
  const Angle angle = reduced(fabs(x));
  const real r = angle.r, s = r * r, cube = r * s;
  const real series = polynomial(s, 0.133332101f, 0.0539989254f, 0.0215866394f, 0.0100811792f,
                                 0.00099797353f, 0.00395273303f);
  // `lost` is what rounding took from the cube and from r.
  const real cube_error = fma(r, exact_fma(r, r, -s), exact_fma(r, s, -cube));
  const real lost = fma(cube_error, 0.4f, angle.rest * fma(s, 1.5f, 1.0f));
  const real tail = exact_fma(cube, 0.333333341f, fma(cube * s, series, lost)), y = r + tail;
  // In the odd quadrants it is -1 / (r + tail), by one step of Newton's method from -1 / y.
  const real guess = -1.0f / y;
  const real residual = fma(guess, (r - y) + tail, exact_fma(guess, y, splat(1.0f)));
  return flipped(Ints(angle.quadrant << 31) < 0 ? fma(guess, residual, guess) : y, Uints(x));
}

INLINE real asin(real x) {
  const Arcsine part = folded_arcsine(fabs(x));
  const real far = past_right_angles(splat(1.0f), -2.0f * part.t, -2.0f * part.tail);
  return flipped(fabs(x) > 0.5f ? far : part.t + part.tail, Uints(x));
}

INLINE real acos(real x) {
  const Arcsine part = folded_arcsine(fabs(x));
  const auto folded = fabs(x) > 0.5f;
  const real factor = flipped(folded ? splat(2.0f) : splat(-1.0f), Uints(x));
  const real right_angles = folded ? 1.0f - 0.5f * factor : splat(1.0f);
  return past_right_angles(right_angles, factor * part.t, factor * part.tail);
}

// With t = a, (a - 1) / (a + 1) or -1 / a, whichever is small, atan(a) is atan(t) plus 0, 1/2 or 1
// right angles.
INLINE real atan(real x) {
  const real a = min(fabs(x), splat(1e12f));
  const real near = a > 2.0f ? real{} : splat(1.0f), far = a > 0.5f ? splat(1.0f) : real{};
  const real above = fma(near, a, -far), below = fma(far, a, near);
  const real inverse = 1.0f / below, t = above * inverse, s = t * t;
  const real below_error = fma(far, a, near - below);
  const real t_error = fma(-t, below_error, exact_fma(-t, below, above)) * inverse;
  const real series = polynomial(s, -0.333333329f, 0.199998768f, -0.142798595f, 0.110075657f,
                                 -0.0823870913f, 0.0423087748f);
  const real tail = fma(s, fma(t, series, -t_error), t_error);
  return flipped(past_right_angles(far * fma(near, -0.5f, 1.0f), t, tail), Uints(x));
}

} // namespace precise
