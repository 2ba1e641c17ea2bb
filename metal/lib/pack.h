// A pack: the floats that one thread loads, computes and stores in one turn of a loop.
#pragma once
#include "target.h"

// An unrolled loop, whose index is a constant in each copy of its body.
#define EACH(i, count) UNROLL for (int i = 0; i < int(count); ++i)

// What K vector accesses of N `real`s each move. On an Apple GPU, Pack<4, K> is float4[K].
template <int N, int K = 1>
struct Pack {
  enum { accesses = K, access_reals = N, access_size = N * REAL_WIDTH, reals = N * K };
  real v[N * K];
};

// The pack of one access for a kernel on these types. The widest of them fills the access.
template <typename A, typename B = A>
using PackOf = Pack<PACK_REALS(((sizeof(A) | sizeof(B)) & 4) ? 4 : 2)>;

// P with several accesses, so that they wait for memory together: up to `Elements` elements for a
// GPU's thread, and `Registers` vector registers on a CPU.
template <typename P, int Elements, int Registers = Elements / 8>
using Unrolled = Pack<P::access_reals, pack_accesses(Elements / P::access_size, Registers)>;

template <typename P>
INLINE P filled(float x) {
  P p;
  EACH(i, P::reals) p.v[i] = splat(x);
  return p;
}

#define PACK_OPERATOR(op)                                     \
  template <int N, int K>                                     \
  INLINE Pack<N, K> operator op(Pack<N, K> a, Pack<N, K> b) { \
    EACH(i, N * K) a.v[i] = a.v[i] op b.v[i];                 \
    return a;                                                 \
  }                                                           \
  template <int N, int K>                                     \
  INLINE Pack<N, K> operator op(Pack<N, K> a, float b) {      \
    EACH(i, N * K) a.v[i] = a.v[i] op b;                      \
    return a;                                                 \
  }
PACK_OPERATOR(+)
PACK_OPERATOR(-)
PACK_OPERATOR(*)

// a * b + c, rounded once. Kernels write this wherever they want a fused product, because a
// compiler that chose for itself could round one variant of a kernel differently from another.
template <typename P>
INLINE P mad(P a, P b, P c) {
  EACH(i, P::reals) c.v[i] = fma(a.v[i], b.v[i], c.v[i]);
  return c;
}
template <typename P>
INLINE P mad(P a, float b, P c) {
  return mad(a, filled<P>(b), c);
}

// Each element as it would be after being stored as a T.
template <typename T, typename P>
INLINE P rounded(P p) {
  EACH(i, P::reals) p.v[i] = round_to(T(), p.v[i]);
  return p;
}

// F::value of each element.
template <typename F, typename P>
INLINE P apply(P p) {
  EACH(i, P::reals) p.v[i] = F::value(p.v[i]);
  return p;
}

// The gradient of F's input at x, given g, that of its output.
template <typename F, typename P>
INLINE P apply_gradient(P x, P g) {
  EACH(i, P::reals) g.v[i] = F::gradient(x.v[i], g.v[i]);
  return g;
}
