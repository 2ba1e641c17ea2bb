// Scalars, vectors, and how a kernel's parameters are bound.
#pragma once

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef int int32_t;
typedef uint uint32_t;
typedef long int64_t;
typedef ulong uint64_t;
typedef _Float16 half;

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

template <typename To, typename From>
To as_type(From x) {
  return __builtin_bit_cast(To, x);
}

struct bfloat {
  bfloat() = default;
  // Through float arithmetic, which here flushes subnormals.
  explicit bfloat(float x) {
    const uint wide = as_type<uint>(x == 0.0f ? __builtin_copysignf(0.0f, x) : x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  }
  operator float() const { return as_type<float>(uint(bits) << 16); }
  ushort bits;
};

namespace metal {

template <typename T, int N>
struct alignas(sizeof(T) * N) vec {
  vec() = default;
  explicit vec(T x) {
    for (T& element : elements) element = x;
  }
  template <typename... Rest>
  vec(T first, T second, Rest... rest) : elements{first, second, T(rest)...} {}
  T& operator[](int i) { return elements[i]; }
  T operator[](int i) const { return elements[i]; }
  T elements[N];
};

} // namespace metal

typedef metal::vec<float, 2> float2;
typedef metal::vec<float, 4> float4;
typedef metal::vec<half, 4> half4;
typedef metal::vec<ushort, 2> ushort2;
typedef metal::vec<ushort, 4> ushort4;
typedef metal::vec<uint, 2> uint2;
typedef metal::vec<uint, 4> uint4;
typedef metal::vec<ulong, 2> ulong2;

namespace sim {

struct Pointer {
  unsigned slot;
  template <typename T>
  operator T*() const {
    return static_cast<T*>(argument(slot, 0));
  }
};

struct Reference {
  unsigned slot;
  template <typename T>
  operator T&() const {
    return *static_cast<T*>(argument(slot, sizeof(T)));
  }
};

typedef unsigned Position;

template <typename T>
T& shared(int variable) {
  return *static_cast<T*>(threadgroup_memory(variable, sizeof(T), alignof(T)));
}

} // namespace sim
