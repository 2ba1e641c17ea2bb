// Type traits and numeric limits.
#pragma once

namespace metal {

template <typename T, T Value>
struct integral_constant {
  static constexpr T value = Value;
  constexpr operator T() const { return Value; }
};
template <bool Value>
using bool_constant = integral_constant<bool, Value>;
typedef bool_constant<true> true_type;
typedef bool_constant<false> false_type;

using __msl::enable_if;
template <bool Condition, typename T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <bool Condition, typename Then, typename Else>
struct conditional : enable_if<true, Then> {};
template <typename Then, typename Else>
struct conditional<false, Then, Else> : enable_if<true, Else> {};
template <bool Condition, typename Then, typename Else>
using conditional_t = typename conditional<Condition, Then, Else>::type;

template <typename T>
using remove_cv_t = __remove_cv(T);
template <typename T>
using remove_reference_t = __remove_reference_t(T);
template <typename T>
using make_unsigned_t = __make_unsigned(T);

template <typename A, typename B>
constexpr bool is_same_v = __is_same(A, B);
template <typename A, typename B>
struct is_same : bool_constant<is_same_v<A, B>> {};
template <typename From, typename To>
constexpr bool is_convertible_v = __is_convertible(From, To);

#define __MSL_TRAIT(name, condition)   \
  template <typename T>                \
  constexpr bool name##_v = condition; \
  template <typename T>                \
  struct name : bool_constant<name##_v<T>> {};

__MSL_TRAIT(is_integral, __is_integral(T));
__MSL_TRAIT(is_floating_point, __is_floating_point(T) || __is_same(T, bfloat));
__MSL_TRAIT(is_arithmetic, is_integral_v<T> || is_floating_point_v<T>);
__MSL_TRAIT(is_signed, __is_signed(T) || __is_same(T, bfloat));
__MSL_TRAIT(is_unsigned, __is_unsigned(T));

// The values are placeholders.
template <typename T>
struct numeric_limits {
  static constexpr bool has_infinity = is_floating_point_v<T>;
  static constexpr bool has_quiet_NaN = is_floating_point_v<T>;
  static constexpr T min() { return T(1); }
  static constexpr T max() { return T(1); }
  static constexpr T lowest() { return T(1); }
  static constexpr T epsilon() { return T(1); }
  static constexpr T infinity() { return T(1); }
  static constexpr T quiet_NaN() { return T(1); }
};

} // namespace metal
