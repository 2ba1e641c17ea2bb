// A pack: the floats that one thread loads, computes and stores together.
#pragma once
#include "target.h"

#define EACH(i, count) UNROLL for (int i = 0; i < int(count); ++i)

template <int N>
struct Pack {
  enum { reals = N, size = N * REAL_WIDTH };
  real v[N];
};

// The pack for a kernel on these types: the widest of them fills one vector access.
template <typename A, typename B = A, typename C = A, typename D = A>
using PackOf = Pack<PACK_REALS(((sizeof(A) | sizeof(B) | sizeof(C) | sizeof(D)) & 4) ? 4 : 2)>;

// How many packs keep `elements` in flight. A CPU overlaps its iterations by itself.
template <typename P>
constexpr int in_flight(int elements) {
  return SIMD_WIDTH > 1 && elements > P::size ? elements / P::size : 1;
}

template <typename P>
INLINE P filled(float x) {
  P p;
  EACH(i, P::reals) p.v[i] = splat(x);
  return p;
}

#define PACK_OPERATOR(op)                            \
  template <int N>                                   \
  INLINE Pack<N> operator op(Pack<N> a, Pack<N> b) { \
    EACH(i, N) a.v[i] = a.v[i] op b.v[i];            \
    return a;                                        \
  }                                                  \
  template <int N>                                   \
  INLINE Pack<N> operator op(Pack<N> a, float b) {   \
    EACH(i, N) a.v[i] = a.v[i] op b;                 \
    return a;                                        \
  }
PACK_OPERATOR(+)
PACK_OPERATOR(-)
PACK_OPERATOR(*)

// a * b + c. Kernels say where they want a fused product, so that all variants round alike.
template <int N>
INLINE Pack<N> mad(Pack<N> a, Pack<N> b, Pack<N> c) {
  EACH(i, N) c.v[i] = fma(a.v[i], b.v[i], c.v[i]);
  return c;
}
template <int N>
INLINE Pack<N> mad(Pack<N> a, float b, Pack<N> c) {
  return mad(a, filled<Pack<N>>(b), c);
}

// sum + <a, b>, leaving the sum within a register for later.
template <int N>
INLINE real add_dot(real sum, Pack<N> a, Pack<N> b) {
  real products = a.v[0] * b.v[0];
  EACH(i, N - 1) products = fma(a.v[i + 1], b.v[i + 1], products);
  return sum + products;
}

template <typename T, int N>
INLINE Pack<N> rounded(Pack<N> p) {
  EACH(i, N) p.v[i] = round_to(T(), p.v[i]);
  return p;
}

// F::value of each element.
template <typename F, int N>
INLINE Pack<N> apply(Pack<N> p) {
  EACH(i, N) p.v[i] = F::value(p.v[i]);
  return p;
}

// The gradient of F's input at x, given that of its output.
template <typename F, int N>
INLINE Pack<N> apply_gradient(Pack<N> x, Pack<N> g) {
  EACH(i, N) g.v[i] = F::gradient(x.v[i], g.v[i]);
  return g;
}

// Where a pack lies in a row: at first, first + step, ..., as far as these are before `end`.
//
// GPU kernels are compiled twice. With ALIGNED the host has found that every pack is whole,
// contiguous and aligned, so it moves in one access.
struct Slot {
  uint first;
  uint step;
  uint end;
};

// Elements past the end read as zero.
template <typename P, typename T>
INLINE P load(device const T* row, Slot s) {
  P p;
#if ALIGNED
  read_pack<P::reals>(p.v, row + s.first, s.first < s.end);
#else
  EACH(i, P::reals) p.v[i] = read_real(row, s.first + i * s.step, s.end);
#endif
  return p;
}

// Zeros unless `present`. A GPU masks the load, since a branch would keep the next ones waiting.
template <typename P, typename T>
INLINE P load_if(bool present, device const T* row, Slot s) {
  if (SIMD_WIDTH == 1 && !present) return filled<P>(0.0f);
  s.end = present ? s.end : 0;
  return load<P>(row, s);
}

template <typename T, int N>
INLINE void store(device T* row, Slot s, Pack<N> p) {
#if ALIGNED
  if (s.first < s.end) write_pack<N>(row + s.first, p.v);
#else
  EACH(i, N) write_real(row, s.first + i * s.step, s.end, p.v[i]);
#endif
}

// 1 at the row's element `column`, and 0 elsewhere.
template <typename P>
INLINE P one_at(int column, Slot s) {
  P p;
  EACH(i, P::reals) {
    const int distance = int(s.first + i * s.step) - column;
    p.v[i] = counting_from(float(distance)) == 0.0f ? splat(1.0f) : splat(0.0f);
  }
  return p;
}

// The pack with `fill` in place of the elements past the end.
template <int N>
INLINE Pack<N> padded(Pack<N> p, Slot s, float fill) {
  EACH(i, N) p.v[i] = keep_before(p.v[i], s.first + (ALIGNED ? 0 : i * s.step), s.end, fill);
  return p;
}

template <typename T>
INLINE float load_one(device const T* p, bool present = true) {
  if (SIMD_WIDTH == 1 && !present) return 0.0f;
  return first_of(read_real(p, 0, present ? 1 : 0));
}
template <typename T>
INLINE void store_one(device T* p, float x) {
  write_real(p, 0, 1, splat(x));
}
