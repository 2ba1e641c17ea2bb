// The primitives that both GPU targets share: there, a `real` is one float.
#pragma once

INLINE real splat(float x) {
  return x;
}
INLINE float sum_of(real x) {
  return x;
}
template <int Count>
INLINE void sum_each(thread float* sums, thread const real* x) {
  UNROLL for (int i = 0; i < Count; ++i) sums[i] = x[i];
}
INLINE float max_of(real x) {
  return x;
}
INLINE float first_of(real x) {
  return x;
}
INLINE float element(real x, int) {
  return x;
}
INLINE void set_element(thread real& x, int, float value) {
  x = value;
}
INLINE real counting_from(float first) {
  return first;
}
INLINE uint team_size_log2(uint planned) {
  return planned;
}

// Wraps the condition of each access to a row. It is a template so that the simulator can overload
// it, to count the accesses that are masked.
template <typename Bool>
INLINE bool unmasked(Bool condition) {
  return condition;
}

INLINE real keep_before(real x, uint i, uint end, float fill) {
  return i < end ? x : fill;
}

INLINE real round_to(float, real x) {
  return x;
}
template <typename T>
INLINE real round_to(T, real x) {
  return from_bits(T(), to_bits(T(), x));
}

INLINE real read_real(device const float* row, uint i, uint end) {
  return unmasked(i < end) ? row[i] : 0.0f;
}
template <typename T>
INLINE real read_real(device const T* row, uint i, uint end) {
  return from_bits(T(),
                   unmasked(i < end) ? reinterpret_cast<device const ushort*>(row)[i] : ushort(0));
}

INLINE void write_real(device float* row, uint i, uint end, real x) {
  if (unmasked(i < end)) row[i] = x;
}
template <typename T>
INLINE void write_real(device T* row, uint i, uint end, real x) {
  if (unmasked(i < end)) reinterpret_cast<device ushort*>(row)[i] = to_bits(T(), x);
}
