// Moving elements between CPU registers.
#pragma once

// A list of f(lane) for each lane.
#define FOUR_LANES(f, first) f(first), f(first + 1), f(first + 2), f(first + 3)
#if REAL_WIDTH == 16
#define LANES(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4), FOUR_LANES(f, 8), FOUR_LANES(f, 12)
#elif REAL_WIDTH == 8
#define LANES(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4)
#else
#define LANES(f) FOUR_LANES(f, 0)
#endif

template <int Value>
struct Constant {
  enum { value = Value };
};

// The lanes of a and then b, in the order that a type's constant function `from` gives.
template <typename Order>
INLINE real shuffled(real a, real b) {
#define PLACE(lane) Constant<Order::from(lane)>::value
#ifdef __clang__
  return __builtin_shufflevector(a, b, LANES(PLACE));
#else
  return __builtin_shuffle(a, b, Ints{LANES(PLACE)});
#endif
}

// In each 16 bytes, the even or the odd elements of a's and then of b's.
template <int Odd>
struct UnzipQuads {
  static constexpr int from(int lane) {
    return lane / 2 % 2 * REAL_WIDTH + lane / 4 * 4 + lane % 2 * 2 + Odd;
  }
};

// Of two registers, the even or the odd elements. Three rounds of this transpose 8 registers. AVX2
// is slow across its halves, so it takes two rounds within them, and then exchanges them.
template <int Round, int Odd>
struct Unzip {
  static constexpr int from(int lane) {
    if (REAL_WIDTH != 8) return 2 * lane + Odd;
    return Round < 2 ? UnzipQuads<Odd>::from(lane) : lane / 4 * 8 + Odd * 4 + lane % 4;
  }
};

// A register of the sums of REAL_WIDTH registers, which share their shuffles.
template <int Count = REAL_WIDTH>
INLINE real sums_of(const real* x) {
  if constexpr (Count == 1) {
    return *x;
  } else {
    constexpr int ROUND = __builtin_ctz(Count) - 1;
    const real a = sums_of<Count / 2>(x), b = sums_of<Count / 2>(x + Count / 2);
    return shuffled<Unzip<ROUND, 0>>(a, b) + shuffled<Unzip<ROUND, 1>>(a, b);
  }
}

template <int Count>
INLINE void sum_each(float* sums, const real* x) {
  constexpr int WHOLE = Count / REAL_WIDTH * REAL_WIDTH;
  _Pragma("GCC unroll 1") for (int i = 0; i < WHOLE; i += REAL_WIDTH)
      write_real(sums + i, 0, REAL_WIDTH, sums_of(x + i));
  UNROLL for (int i = WHOLE; i < Count; ++i) sums[i] = sum_of(x[i]);
}
