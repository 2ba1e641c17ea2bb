// Vectors, as structs: clang's own lack Metal's constructors and cannot hold our bfloat.
#pragma once

namespace __msl {

template <typename T, int N, bool Packed = false>
struct vec;

// How many elements a constructor's argument supplies.
template <typename T>
constexpr int width = is_scalar<T> ? 1 : -99;
template <typename T, int N, bool Packed>
constexpr int width<vec<T, N, Packed>> = N;

// Whether the argument may be one of several that make up a vector of T.
template <typename Part, typename T>
constexpr bool is_part = is_scalar<Part>;
template <typename U, int N, bool Packed, typename T>
constexpr bool is_part<vec<U, N, Packed>, T> = __is_same(U, T);

#define __MSL_BINARY(op, Result)              \
  friend constexpr Result operator op(V, V) { \
    return Result();                          \
  }                                           \
  friend constexpr Result operator op(V, T) { \
    return Result();                          \
  }                                           \
  friend constexpr Result operator op(T, V) { \
    return Result();                          \
  }
#define __MSL_ARITHMETIC(op)             \
  __MSL_BINARY(op, V)                    \
  friend void operator op## = (V&, V) {} \
  friend void operator op## = (V&, T) {} \
  friend void operator op## = (vec<T, N, true>&, V) {}

// clang-format off
template <typename T, int N, bool = __is_integral(T)>
struct operators {
  typedef vec<T, N> V;
  typedef vec<bool, N> Mask;
  __MSL_ARITHMETIC(+) __MSL_ARITHMETIC(-) __MSL_ARITHMETIC(*) __MSL_ARITHMETIC(/)
  __MSL_BINARY(==, Mask) __MSL_BINARY(<, Mask) __MSL_BINARY(<=, Mask)
  __MSL_BINARY(!=, Mask) __MSL_BINARY(>, Mask) __MSL_BINARY(>=, Mask)
  friend constexpr V operator+(V x) { return x; }
  friend constexpr V operator-(V x) { return x; }
};

template <typename T, int N>
struct operators<T, N, true> : operators<T, N, false> {
  typedef vec<T, N> V;
  typedef vec<bool, N> Mask;
  __MSL_ARITHMETIC(%) __MSL_ARITHMETIC(&) __MSL_ARITHMETIC(|) __MSL_ARITHMETIC(^)
  __MSL_ARITHMETIC(<<) __MSL_ARITHMETIC(>>)
  __MSL_BINARY(&&, Mask) __MSL_BINARY(||, Mask)
  friend constexpr V operator~(V x) { return x; }
  friend constexpr Mask operator!(V) { return Mask(); }
};

// dialect.py defines __MSL_SWIZZLES_n as those of the shader's swizzles that need n elements.
// They are static because a struct cannot contain itself.
#define __MSL_SWIZZLE(name) static vec<T, sizeof(#name) - 1> name;

template <typename T, int N>
struct elements : elements<T, 4> {
  static_assert(N == 4, "a vector is 2 to 4 wide");
};
template <typename T>
struct elements<T, 2> {
  union { T x, r; };
  union { T y, g; };
  __MSL_SWIZZLES_2
};
template <typename T>
struct elements<T, 3> : elements<T, 2> {
  union { T z, b; };
  __MSL_SWIZZLES_3
};
template <typename T>
struct elements<T, 4> : elements<T, 3> {
  union { T w, a; };
  __MSL_SWIZZLES_4
};
// clang-format on

template <typename T, int N, bool Packed>
struct alignas(sizeof(T) *
               (Packed       ? 1
                    : N == 2 ? 2
                             : 4)) vec : elements<T, N>,
                                         operators<T, N> {
  static_assert(is_scalar<T>, "a vector holds scalars");

  vec() = default;
  constexpr vec(vec<T, N, !Packed> const&) : elements<T, N>() {}
  template <typename S, when<__is_same(S, T) || (is_number<S> && is_number<T>)> = 0>
  constexpr vec(S) : elements<T, N>() {}
  template <typename S, when<is_scalar<S> && is_number<S> != is_number<T>> = 0>
  constexpr explicit vec(S) : elements<T, N>() {}
  template <typename U, bool P, when<!__is_same(U, T)> = 0>
  constexpr explicit vec(vec<U, N, P>) : elements<T, N>() {}
  template <typename... Parts,
            when<(sizeof...(Parts) > 1) && (width<Parts> + ... + 0) == N &&
                 (is_part<Parts, T> && ...)> = 0>
  constexpr vec(Parts...) : elements<T, N>() {}

  T& operator[](int);
  thread T& operator[](int) thread;
  constexpr T operator[](int) const { return T(); }
};

} // namespace __msl

#define __MSL_VECTORS(T)                        \
  typedef __msl::vec<T, 2> T##2;                \
  typedef __msl::vec<T, 3> T##3;                \
  typedef __msl::vec<T, 4> T##4;                \
  typedef __msl::vec<T, 2, true> packed_##T##2; \
  typedef __msl::vec<T, 3, true> packed_##T##3; \
  typedef __msl::vec<T, 4, true> packed_##T##4;

// clang-format off
__MSL_VECTORS(bool) __MSL_VECTORS(half) __MSL_VECTORS(bfloat) __MSL_VECTORS(float)
__MSL_VECTORS(char) __MSL_VECTORS(short) __MSL_VECTORS(int) __MSL_VECTORS(long)
__MSL_VECTORS(uchar) __MSL_VECTORS(ushort) __MSL_VECTORS(uint) __MSL_VECTORS(ulong);
// clang-format on

namespace metal {
template <typename T, int N>
using vec = __msl::vec<T, N>;
template <typename T, int N>
using packed_vec = __msl::vec<T, N, true>;
} // namespace metal
