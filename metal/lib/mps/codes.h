// Packed codes on Apple GPUs. See packed.h.
#pragma once

#define PACKED_ROWS MPS_PACKED_ROWS
#define RUN_CODES MPS_RUN_CODES

INLINE uint bits_of(float x) {
  return as_type<uint>(x);
}
INLINE float float_of(uint bits) {
  return as_type<float>(bits);
}

template <int Count>
INLINE void read_code_words(thread uint* words, device const uchar* p) {
  typedef metal::vec<uint, Count> Raw;
  const Raw raw = *reinterpret_cast<device const Raw*>(p);
  EACH(i, Count) words[i] = raw[i];
}

// The lower or upper half of a word.
INLINE float half_in(uint word, int upper) {
  return from_bits(half(), ushort(upper ? word >> 16 : word));
}

constant ushort IQ4_ENTRIES[16] = {IQ4_TABLE};

INLINE float iq4_at(uint word, int i) {
  return from_bits(half(), IQ4_ENTRIES[word >> 4 * i & 15]);
}

#include "gpu_codes.h"
