// Metal's keywords and scalar types, in terms of C++ for OpenCL. It precedes every shader.
#pragma once
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION __cl_clang_bitfields : enable
#pragma OPENCL EXTENSION __cl_clang_function_pointers : enable

#define __METAL_VERSION__ 310
#define __HAVE_BFLOAT__ 1

// The spaces do not take their OpenCL namesakes. A struct can be copied only out of a space that
// converts to __generic, which __constant does not, and only __global may be used at file scope.
// __generic itself is what an unqualified pointer gets, and is how rules.py finds one.
#define thread __private
#define device __local
#define constant const __global
#define threadgroup __attribute__((address_space(9)))
#define kernel __attribute__((annotate("kernel")))

#define __MSL_TEXT(...) #__VA_ARGS__
#define __MSL_EXPANDED(...) __MSL_TEXT(__VA_ARGS__)
#define __MSL_REFUSE(reason) _Pragma(__MSL_TEXT(GCC error reason))
#define __MSL_RESERVED(word) __MSL_REFUSE(__MSL_TEXT(word is a reserved name)) word

namespace __msl {

template <bool Condition, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> {
  typedef T type;
};
template <bool Condition>
using when = typename enable_if<Condition, int>::type;

template <typename T, typename... Choices>
constexpr bool one_of = (__is_same(T, Choices) || ...);
template <typename T>
constexpr bool is_number = __is_arithmetic(T) || (__is_enum(T) && __is_convertible(T, int));

template <long Index>
constexpr int buffer_index() {
  static_assert(0 <= Index && Index <= 30, "a buffer index is from 0 to 30");
  return Index;
}

// Clang finds no common type for structs in two spaces. dialect.py puts `branch(),` before the
// middle operand of each ?:, which moves a struct to __generic and leaves other types alone.
struct branch {};
template <typename T>
T copy_of(T);
template <typename T, when<__is_class(T)> = 0>
constexpr auto operator,(branch, const T& operand) -> const decltype(copy_of(operand))& {
  return operand;
}

} // namespace __msl

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t, intptr_t;

// A struct, because clang's own __bf16 converts implicitly to and from everything.
struct bfloat {
  bfloat() = default;
  // Shaders that are known to compile write `T sum = 0`.
  template <typename T, __msl::when<__is_integral(T)> = 0>
  constexpr bfloat(T) : __bits() {}
  template <typename T, __msl::when<__msl::is_number<T> && !__is_integral(T)> = 0>
  constexpr explicit bfloat(T) : __bits() {}
  template <typename T, __msl::when<__is_same(T, float)> = 0>
  constexpr operator T() const {
    return 0;
  }
  template <typename T, __msl::when<__is_arithmetic(T) && !__is_same(T, float)> = 0>
  constexpr explicit operator T() const {
    return 0;
  }
  friend constexpr bfloat operator+(bfloat x) { return x; }
  friend constexpr bfloat operator-(bfloat x) { return x; }

  ushort __bits;
};

namespace __msl {

template <typename T>
constexpr bool is_scalar = is_number<T> || __is_same(T, bfloat);

// Whether A and B are bfloat and something that it mixes with, in either order.
template <typename A, typename B>
constexpr bool mixes = (__is_same(A, bfloat) && is_scalar<B> && !__is_same(B, half)) ||
    (__is_same(B, bfloat) && is_scalar<A> && !__is_same(A, half));

template <typename A, typename B, bool = one_of<float, A, B>>
struct mixed : enable_if<mixes<A, B>, bfloat> {};
template <typename A, typename B>
struct mixed<A, B, true> : enable_if<mixes<A, B>, float> {};

} // namespace __msl

#define __MSL_BFLOAT_ARITHMETIC(op)                                                         \
  template <typename A, typename B>                                                         \
  constexpr typename __msl::mixed<A, B>::type operator op(A, B) {                           \
    return {};                                                                              \
  }                                                                                         \
  template <typename B, __msl::when<__is_same(B, bfloat) || __is_integral(B)> = 0>          \
  void operator op## = (bfloat&, B);                                                        \
  template <typename B, __msl::when<__is_same(B, half) || __is_same(B, float)> = 0>         \
  void operator op## = (bfloat&, B) __attribute__((unavailable("bfloat needs a cast")));    \
  void operator op## = (half&, bfloat) __attribute__((unavailable("bfloat needs a cast"))); \
  __MSL_BFLOAT_NOT_WITH_HALF(op)
#define __MSL_BFLOAT_COMPARISON(op)                                      \
  template <typename A, typename B, __msl::when<__msl::mixes<A, B>> = 0> \
  constexpr bool operator op(A, B) {                                     \
    return false;                                                        \
  }                                                                      \
  __MSL_BFLOAT_NOT_WITH_HALF(op)
#define __MSL_BFLOAT_NOT_WITH_HALF(op)                                                 \
  template <typename A, typename B,                                                    \
            __msl::when<__msl::one_of<bfloat, A, B> && __msl::one_of<half, A, B>> = 0> \
  float operator op(A, B) __attribute__((unavailable("bfloat does not mix with half")));

// clang-format off
__MSL_BFLOAT_ARITHMETIC(+) __MSL_BFLOAT_ARITHMETIC(-)
__MSL_BFLOAT_ARITHMETIC(*) __MSL_BFLOAT_ARITHMETIC(/)
__MSL_BFLOAT_COMPARISON(==) __MSL_BFLOAT_COMPARISON(<) __MSL_BFLOAT_COMPARISON(<=)
__MSL_BFLOAT_COMPARISON(!=) __MSL_BFLOAT_COMPARISON(>) __MSL_BFLOAT_COMPARISON(>=);
// clang-format on

template <typename To, typename From>
constexpr To as_type(From) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of equal size");
  return To();
}

#include "vectors.h"
