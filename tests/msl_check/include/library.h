// The stand-in for every <metal_...> header. It is an allow-list, written from the specification:
// what it does not declare is refused. Nothing here ever runs.
#pragma once

#define METAL_FUNC inline __attribute__((always_inline))
#define assert(condition) ((void)0)

#include "maths.h"
#include "threads.h"
#include "traits.h"

namespace metal {

template <typename T, size_t N>
struct array {
  T& operator[](size_t);
  thread T& operator[](size_t) thread;
  constexpr const T& operator[](size_t i) const { return __elements[i]; }
  constexpr size_t size() const { return N; }

  T __elements[N];
};

template <typename T, int Columns, int Rows = Columns>
struct matrix {
  matrix() = default;
  template <typename... Parts>
  matrix(Parts...);
  vec<T, Rows>& operator[](int);
  vec<T, Rows> operator[](int) const;
  friend matrix operator+(matrix a, matrix) { return a; }
  friend matrix operator-(matrix a, matrix) { return a; }

  vec<T, Rows> __columns[Columns];
};

template <typename T, int Columns, int Rows>
vec<T, Rows> operator*(matrix<T, Columns, Rows>, vec<T, Columns>);
template <typename T, int Columns, int Rows>
vec<T, Columns> operator*(vec<T, Rows>, matrix<T, Columns, Rows>);
template <typename T, int Columns, int Inner, int Rows>
matrix<T, Columns, Rows> operator*(matrix<T, Inner, Rows>, matrix<T, Columns, Inner>);
template <typename T, int Columns, int Rows>
matrix<T, Rows, Columns> transpose(matrix<T, Columns, Rows>);

#define __MSL_MATRICES(T, columns)              \
  typedef matrix<T, columns, 2> T##columns##x2; \
  typedef matrix<T, columns, 3> T##columns##x3; \
  typedef matrix<T, columns, 4> T##columns##x4;

// clang-format off
__MSL_MATRICES(half, 2) __MSL_MATRICES(half, 3) __MSL_MATRICES(half, 4)
__MSL_MATRICES(float, 2) __MSL_MATRICES(float, 3) __MSL_MATRICES(float, 4);
// clang-format on

} // namespace metal
