// Packed codes on NVIDIA GPUs. See packed.h.
#pragma once

#define PACKED_ROWS CUDA_PACKED_ROWS
#define RUN_CODES CUDA_RUN_CODES

INLINE uint bits_of(float x) {
  return __float_as_uint(x);
}
INLINE float float_of(uint bits) {
  return __uint_as_float(bits);
}

template <int Count>
INLINE void read_code_words(uint* words, const uchar* p) {
  const Words<Count> loaded = read_words<Count>(p, true);
  EACH(i, Count) words[i] = loaded.at[i];
}

// The lower or upper half of a word. Given a shift, the compiler would mask each half apart.
INLINE float half_in(uint word, int upper) {
  ushort low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return from_bits(half(), upper ? high : low);
}

// A byte permute looks up four codes at once in eight entries.
INLINE float iq4_at(uint word, int i) {
  constexpr uint entries[16] = {IQ4_TABLE};
  uint table[4] = {};
  EACH(j, 16) table[j / 4] |= entries[j] << j % 4 * 8;
  const int shift = i / 4 * 16;
  const uint within = (word & 0x77777777u) >> shift;
  const uint which = ((word >> 1 & 0x44444444u) | 0x32103210u) >> shift;
  const auto permuted = [](uint low, uint high, uint order) {
    uint bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(order));
    return bytes;
  };
  const uint bytes =
      permuted(permuted(table[0], table[1], within), permuted(table[2], table[3], within), which);
  return half_in(permuted(bytes, 0, i % 4 < 2 ? 0x4140 : 0x4342), i % 2);
}

#include "gpu_codes.h"
