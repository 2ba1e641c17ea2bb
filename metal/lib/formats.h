// The formats of packed weights, and a team's rows of a packed matrix. A row is one little-endian
// stream of codes, with a scale and perhaps an offset for each group of them. Its width is a
// multiple of CHUNK_CODES.
#pragma once
#include "typed.h"

#include "params/weights.h"

// So many codes fill whole words at any width.
#define CHUNK_CODES 32

// What a code stands for before it is scaled: itself, an E2M1 number or an entry of IQ4_TABLE.
enum Meaning { INTEGER, FP4, IQ4 };

// GGUF's table, plus IQ4_ZERO so that each entry is an unsigned byte.
#define IQ4_TABLE 0, 23, 44, 62, 78, 92, 105, 117, 128, 140, 152, 165, 180, 196, 216, 240
#define IQ4_ZERO 127.0f

template <int Bits, int Means = INTEGER, int LeastGroup = 16>
struct Format {
  enum { bits = Bits, means = Means, least_group = LeastGroup };
};

typedef Format<1> Int1;
typedef Format<2> Int2;
typedef Format<3> Int3;
// The commonest has no registers to spare for the second scale that a run of 32 codes could have.
typedef Format<4, INTEGER, 32> Int4;
typedef Format<4> Int4By16;
typedef Format<5> Int5;
typedef Format<6> Int6;
typedef Format<8> Int8;
typedef Format<4, FP4> Fp4;
typedef Format<4, IQ4> Iq4;

template <typename F>
constexpr bool means(int meaning) {
  return int(F::means) == meaning;
}

template <typename F>
struct PackedMatrices {
  device const uint* codes;
  device const uchar* scales;
  device const uchar* offsets;
  device const float* factors;
  Packing packing;
};

// Some rows of one matrix, from a first one on. Strides count bytes, and the host keeps the offsets
// of a block's rows within 32 bits.
struct FirstRow {
  device const uchar* codes;
  device const uchar* scales;
  device const uchar* offsets;
  uint code_stride;
  uint scale_stride;
  float factor;
};

// N rows. Each half of them has a first row of its own, so that they can be of two matrices.
template <typename F, int N>
struct PackedRows {
  enum { count = N };
  FirstRow first[2];
  uint steps[N]; // from there
  Packing packing;
};

template <int N>
constexpr int half_of(int r) {
  return 2 * r >= N;
}

// All N are this row of expert e, until they are given steps.
template <int N, typename F>
INLINE PackedRows<F, N> rows_at(PackedMatrices<F> w, WeightLayout layout, int64_t e, int64_t row) {
  const int scale_bytes = means<F>(FP4) ? 1 : w.packing.scale_kind == SCALAR_FLOAT ? 4 : 2;
  const int64_t scales = (e * layout.scale_expert + row * layout.scale_row) * scale_bytes;
  const FirstRow first = {
      reinterpret_cast<device const uchar*>(w.codes + e * layout.expert + row * layout.row),
      w.scales + scales,
      w.offsets + scales,
      uint(layout.row) * 4,
      uint(layout.scale_row) * scale_bytes,
      layout.factor_expert == ABSENT ? 1.0f : w.factors[e * layout.factor_expert]};
  return {{first, first}, {}, w.packing};
}

// For a gated activation: the first half of gate's rows, and then the same rows of up.
template <typename F, int N>
INLINE PackedRows<F, N> halves_of(PackedRows<F, N> gate, PackedRows<F, N> up) {
  gate.first[1] = up.first[0];
  EACH(r, N / 2) gate.steps[N / 2 + r] = gate.steps[r];
  return gate;
}
