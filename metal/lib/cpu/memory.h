// Loads, stores and conversions of one CPU register.
#pragma once

#if REAL_WIDTH == 16
INLINE Uints widen(Ushorts x) {
  return Uints(_mm512_cvtepu16_epi32(__m256i(x)));
}
INLINE Ushorts narrow(Uints x) {
  return Ushorts(_mm512_cvtepi32_epi16(__m512i(x)));
}
INLINE real from_bits(half, Ushorts bits) {
  return _mm512_cvtph_ps(__m256i(bits));
}
INLINE Ushorts to_bits(half, real x) {
  return Ushorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#elif REAL_WIDTH == 8
INLINE Ushorts narrow(Uints x) {
  const __m256i words = __m256i(x);
  return Ushorts(
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
INLINE real from_bits(half, Ushorts bits) {
  return _mm256_cvtph_ps(__m128i(bits));
}
INLINE Ushorts to_bits(half, real x) {
  __m128i bits = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  asm("" : "+x"(bits)); // converting straight into memory is slow on AMD's Zen 3
  return Ushorts(bits);
}
#else
INLINE Uints widen(Ushorts x) {
  return __builtin_convertvector(x, Uints);
}
INLINE Ushorts narrow(Uints x) {
  return __builtin_convertvector(x, Ushorts);
}
#if defined(__aarch64__)
INLINE real from_bits(half, Ushorts bits) {
  return real(vcvt_f32_f16(float16x4_t(bits)));
}
INLINE Ushorts to_bits(half, real x) {
  return Ushorts(vcvt_f16_f32(float32x4_t(x)));
}
#else
// SSE2 has no instruction for these, and inlining them would cost much compile time.
// A float's exponent has a bias larger by 112, and its mantissa has 13 more bits.
[[maybe_unused]] __attribute__((noinline)) real from_bits(half, Ushorts bits) {
  const Ints size = Ints(widen(bits) & 0x7fffu);
  const real subnormal = __builtin_convertvector(size, real) * 0x1p-24f;
  const Ints normal = size >= 0x7c00 ? size << 13 | 0x7f800000 : (size << 13) + (112 << 23);
  return copysign(size < 0x400 ? subnormal : real(normal), real(widen(bits) << 16));
}
[[maybe_unused]] __attribute__((noinline)) Ushorts to_bits(half, real x) {
  const real a = fabs(x);
  // Next to 1/2, floats lie as far apart as the subnormal halves do.
  const Uints subnormal = Uints(a + 0.5f) - Uints(splat(0.5f));
  const Uints normal = (Uints(a) - (112u << 23) + 0xfffu + (Uints(a) >> 13 & 1u)) >> 13;
  const Uints beyond = a == a ? Uints{} + 0x7c00u : Uints{} + 0x7e00u;
  const Uints size = a < 0x1p-14f ? subnormal : a < 65536.0f ? normal : beyond;
  return narrow(size | (Uints(x) >> 16 & 0x8000u));
}
#endif
#endif

// Leaves the bfloat in the high half of each word. The bfloat16 instructions would flush
// subnormals.
INLINE Uints rounded_to_bfloat(real x) {
  const Uints bits = Uints(x);
  return x == x ? bits + 0x7fffu + ((bits >> 16) & 1u) : Uints(splat(NAN));
}
INLINE real from_bits(bfloat, Ushorts bits) {
#if REAL_WIDTH == 8 // one shuffle widens and shifts; the broadcast is part of the load
  const __m256i order = __m256i(Uints(positions()) * 0x02020000u + 0x01008080u);
  return real(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(bits)), order));
#else
  return real(widen(bits) << 16);
#endif
}
INLINE Ushorts to_bits(bfloat, real x) {
  return narrow(rounded_to_bfloat(x) >> 16);
}

INLINE real round_to(float, real x) {
  return x;
}
INLINE real round_to(half, real x) {
  return from_bits(half(), to_bits(half(), x));
}
INLINE real round_to(bfloat, real x) {
  return real(rounded_to_bfloat(x) & 0xffff0000u);
}

// Partial accesses, for the end of a row. They stay inline, since a call would spill the registers
// of the loop.
#if REAL_WIDTH == 16
INLINE __mmask16 first_lanes(int count) {
  return count > 0 ? (1u << count) - 1 : 0;
}
INLINE void read_some(real& v, const float* p, int count) {
  v = _mm512_maskz_loadu_ps(first_lanes(count), p);
}
INLINE void read_some(Ushorts& v, const ushort* p, int count) {
  v = Ushorts(_mm256_maskz_loadu_epi16(first_lanes(count), p));
}
INLINE void write_some(float* p, real v, int count) {
  _mm512_mask_storeu_ps(p, first_lanes(count), v);
}
INLINE void write_some(ushort* p, Ushorts v, int count) {
  _mm256_mask_storeu_epi16(p, first_lanes(count), __m256i(v));
}
#else
template <typename V, typename E>
INLINE void read_some(V& v, const volatile E* p, int count) {
  if (__builtin_constant_p(count) && count == 1) return void(v = V{*p}); // for `load_one`
  E some[REAL_WIDTH] = {};
  _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i) some[i] = p[i];
  __builtin_memcpy(&v, some, sizeof v);
}
template <typename V, typename E>
INLINE void write_some(E* p, V v, int count) {
  if (__builtin_constant_p(count) && count == 1) return void(*p = v[0]);
  E some[REAL_WIDTH];
  __builtin_memcpy(some, &v, sizeof v);
  _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i) static_cast<volatile E*>(p)[i] = some[i];
}
#endif

template <typename V, typename E>
INLINE V read_vector(const E* row, uint i, uint end) {
  V v;
  if (__builtin_expect(i + REAL_WIDTH <= end, 1)) {
    __builtin_memcpy(&v, row + i, sizeof v);
  } else {
    read_some(v, row + i, int(end - i));
  }
  return v;
}

template <typename V, typename E>
INLINE void write_vector(E* row, uint i, uint end, V v) {
  if (__builtin_expect(i + REAL_WIDTH <= end, 1)) {
    __builtin_memcpy(row + i, &v, sizeof v);
  } else {
    write_some(row + i, v, int(end - i));
  }
}

INLINE real read_real(const float* row, uint i, uint end) {
  return read_vector<real>(row, i, end);
}
template <typename T>
INLINE real read_real(const T* row, uint i, uint end) {
  return from_bits(T(), read_vector<Ushorts>(reinterpret_cast<const ushort*>(row), i, end));
}

INLINE void write_real(float* row, uint i, uint end, real x) {
  write_vector(row, i, end, x);
}
template <typename T>
INLINE void write_real(T* row, uint i, uint end, real x) {
  write_vector(reinterpret_cast<ushort*>(row), i, end, to_bits(T(), x));
}
