// A slot: where in a row a thread's pack lies. Loads and stores go through one, and so need no
// bounds checks of their own. The loops of team.h hand them out.
//
// GPU kernels are compiled in two forms. With ALIGNED, the host has found that every access is
// aligned and lies wholly inside or outside its row, so it is one vector instruction. Otherwise it
// moves an element at a time.
#pragma once
#include "pack.h"

template <typename P>
struct Slot {
  uint column;     // where the whole team's packs start
  uint end;        // the loop stops here, and elements from here on are masked
  uint threads;    // in the team
  uint rank;       // of this thread
  bool contiguous; // whether an access has adjacent elements, or else every `threads`-th
  int accesses;    // those of the pack that are in use; the others load as zeros
  bool whole;      // nothing is masked, so nothing need be checked
};

// `accesses` and `whole` are constants once the loop is unrolled, so this costs no branch.
#define EACH_ACCESS(k, s, P) \
  EACH(k, P::accesses)       \
    if (k < s.accesses)

// The columns that the whole team covers with this many accesses each.
template <typename P>
INLINE uint span_of(Slot<P> s, int accesses) {
  return accesses * s.threads * P::access_size;
}

// The column of the i-th `real` of access k.
template <typename P>
INLINE uint column_of(Slot<P> s, int k, int i = 0) {
  const uint base = s.column + span_of(s, k);
  const uint first = s.contiguous ? base + s.rank * P::access_size : base + s.rank;
  return first + i * (s.contiguous ? 1 : s.threads);
}

// Access k alone, of a slot or of a pack. Working through a long pack in these takes fewer
// registers.
template <typename P>
INLINE Slot<Pack<P::access_reals>> part(Slot<P> s, int k) {
  return {s.column + span_of(s, k), s.end, s.threads, s.rank, s.contiguous, 1, s.whole};
}
template <int N, int K>
INLINE Pack<N> part(Pack<N, K> p, int k) {
  Pack<N> one;
  EACH(i, N) one.v[i] = p.v[k * N + i];
  return one;
}
template <int N, int K>
INLINE void set_part(thread Pack<N, K>& p, int k, Pack<N> one) {
  EACH(i, N) p.v[k * N + i] = one.v[i];
}

// Elements past the row's end read as zero.
template <typename P, typename T>
INLINE P load(device const T* row, Slot<P> s) {
  constexpr int N = P::access_reals;
  P p = filled<P>(0.0f);
  EACH_ACCESS(k, s, P) {
#if ALIGNED
    read_pack<N>(p.v + k * N, row + column_of(s, k), s.whole || column_of(s, k) < s.end);
#else
    EACH(i, N) {
      const uint at = column_of(s, k, i);
      p.v[k * N + i] = s.whole ? read_real(row + at, 0, REAL_WIDTH) : read_real(row, at, s.end);
    }
#endif
  }
  return p;
}

// For an optional buffer: zeros unless it is `present`.
template <typename P, typename T>
INLINE P load_if(bool present, device const T* row, Slot<P> s) {
  if (!MASKS_ABSENT_LOADS) return present ? load(row, s) : filled<P>(0.0f);
  s.end = present ? s.end : 0;
  return load(row, s);
}

// Rounds to T, to nearest even. Elements past the row's end are dropped.
template <typename P, typename T>
INLINE void store(device T* row, Slot<P> s, P p) {
  constexpr int N = P::access_reals;
  EACH_ACCESS(k, s, P) {
#if ALIGNED
    const uint at = column_of(s, k);
    if (unmasked(s.whole || at < s.end)) write_pack<N>(row + at, p.v + k * N);
#else
    EACH(i, N) {
      const uint at = column_of(s, k, i);
      if (s.whole) write_real(row + at, 0, REAL_WIDTH, p.v[k * N + i]);
      if (!s.whole) write_real(row, at, s.end, p.v[k * N + i]);
    }
#endif
  }
}

// 1 at the row's element `column`, and 0 elsewhere.
template <typename P>
INLINE P one_at(int column, Slot<P> s) {
  P p;
  EACH(i, P::reals) {
    const int distance = int(column_of(s, i / P::access_reals, i % P::access_reals)) - column;
    p.v[i] = counting_from(float(distance)) == 0.0f ? splat(1.0f) : splat(0.0f);
  }
  return p;
}

// The pack with `fill` in place of the elements past the row's end.
template <typename P>
INLINE P padded(P p, Slot<P> s, float fill) {
  EACH(i, P::reals) {
    const uint at = column_of(s, i / P::access_reals, ALIGNED ? 0 : i % P::access_reals);
    p.v[i] = keep_before(p.v[i], at, s.end, fill);
  }
  return p;
}

// <a, b>. On a CPU the result is a register of partial sums, for `sum_of`.
template <int N>
INLINE real dot_of(Pack<N> a, Pack<N> b) {
  real sum = a.v[0] * b.v[0];
  EACH(i, N - 1) sum = fma(a.v[i + 1], b.v[i + 1], sum);
  return sum;
}

// sum += <a, b>. It goes an access at a time, so the bits do not depend on how a loop is unrolled.
template <typename P>
INLINE void add_dot(thread real& sum, P a, P b, Slot<P> s) {
  EACH_ACCESS(k, s, P) sum += dot_of(part(a, k), part(b, k));
}

template <typename T>
INLINE float load_one(device const T* p, bool present = true) {
  if (!MASKS_ABSENT_LOADS && !present) return 0.0f;
  return first_of(read_real(p, 0, present ? 1 : 0));
}
template <typename T>
INLINE void store_one(device T* p, float x) {
  write_real(p, 0, 1, splat(x));
}
