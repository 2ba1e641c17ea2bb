// What both GPU targets' codes.h share: there, a lane holds its runs in registers. See packed.h.
#pragma once

// The codes that are sure to share a scale.
#define PART_CODES 16

// A run of Count codes. One more word of zeros lets a shift take the next word.
template <typename F, int Count>
struct Codes {
  enum { bytes = Count * F::bits / 8 };
  uint words[(bytes + 3) / 4 + 1];
};

// The loads are as wide as every run's start allows.
template <typename F, int Count>
INLINE Codes<F, Count> load_codes(device const uchar* p) {
  constexpr int BYTES = Codes<F, Count>::bytes, WIDEST = ALIGNED ? 16 : 4;
  constexpr int LOAD = (BYTES & -BYTES) < WIDEST ? (BYTES & -BYTES) : WIDEST;
  Codes<F, Count> codes = {};
  EACH(i, BYTES / LOAD) {
    const int at = i * LOAD;
    if (LOAD == 1) codes.words[at / 4] |= uint(p[at]) << at % 4 * 8;
    if (LOAD == 2)
      codes.words[at / 4] |= uint(reinterpret_cast<device const ushort*>(p)[i]) << at % 4 * 8;
    if (LOAD == 4) codes.words[i] = reinterpret_cast<device const uint*>(p)[i];
    if (LOAD > 4) read_code_words<(LOAD > 8 ? 4 : 2)>(codes.words + at / 4, p + at);
  }
  return codes;
}

// A field in the low 11 bits of a half is that integer times 2^-24, and GPUs widen a half far more
// cheaply than they convert an integer. This shift brings code i there, in its own half of a word.
template <typename F>
constexpr int shift_of(int i) {
  const int bit = i * F::bits % 16;
  return bit / 8 * 8 + (bit % 8 + F::bits > 11 ? 4 : 0);
}

template <typename F>
constexpr float unit_of(int i) {
  if (means<F>(FP4)) return 1.0f / (1 << 14);
  return float(means<F>(IQ4) ? 1 : 1 << (i * F::bits % 16 - shift_of<F>(i))) / (1 << 24);
}

template <typename F>
constexpr float table_zero() {
  return means<F>(IQ4) ? IQ4_ZERO : 0.0f;
}

// The bits of an E2M1 number, moved apart, are those of a half that is 2^-14 times as large.
INLINE float fp4_at(uint word, int i) {
  if (i % 2 == 0) word <<= 4;
  const uint bytes = (word & 0x80808080u) | (word >> 3 & 0x7f7f7f7fu);
  return half_in((i / 2 % 2 ? bytes : bytes << 8) & 0x8e008e00u, i / 4);
}

// Codes share each shift, and those that lie alike in both halves of a word share a mask too.
template <typename F, int Count>
INLINE float code_at(Codes<F, Count> codes, int i) {
  const int bit = i * F::bits, shift = shift_of<F>(i), upper = bit / 16 % 2;
  uint word = codes.words[bit / 32];
  if (means<F>(FP4)) return fp4_at(word, i % 8);
  if (means<F>(IQ4)) return iq4_at(word, i % 8);
  word >>= shift;
  if (16 % F::bits != 0 && shift > 0) word |= codes.words[bit / 32 + 1] << (32 - shift);
  return half_in(word & ((1u << F::bits) - 1) * 0x10001u << (bit % 16 - shift), upper);
}

// `scales` and `offsets` hold the bits that were loaded, until `widen_scales`.
template <typename F, int N, int Count>
struct Runs {
  enum { parts = Count > F::least_group ? Count / F::least_group : 1 };
  Codes<F, Count> codes[N];
  uint scales[N][parts];
  uint offsets[N][parts];
};

#define EACH_SCALE(r, part, N, runs) \
  EACH(r, N)                         \
    EACH(part, sizeof(runs.scales[0]) / sizeof(uint))

template <typename F, int N, int Count>
INLINE void begin(thread Runs<F, N, Count>&, thread const PackedRows<F, N>&) {}

template <typename Raw>
INLINE uint raw_at(device const uchar* p, uint i) {
  return reinterpret_cast<device const Raw*>(p)[i];
}

template <typename Raw, typename F, int N, int Count>
INLINE void fetch_scales(thread Runs<F, N, Count>& runs,
                         thread const PackedRows<F, N>& rows,
                         uint column) {
  const bool has_offsets = means<F>(INTEGER) && rows.packing.has_offsets;
  EACH_SCALE(r, part, N, runs) {
    const uint group = (column + part * PART_CODES) >> rows.packing.group_log2;
    const FirstRow first = rows.first[half_of<N>(r)];
    const uint at = rows.steps[r] * (first.scale_stride / uint(sizeof(Raw))) + group;
    runs.scales[r][part] = raw_at<Raw>(first.scales, at);
    runs.offsets[r][part] = has_offsets ? raw_at<Raw>(first.offsets, at) : 0u;
  }
}

// Nothing here uses what it loads, so no load waits for another.
template <typename F, int N, int Count>
INLINE void fetch(thread Runs<F, N, Count>& runs,
                  thread const PackedRows<F, N>& rows,
                  uint column,
                  uint) {
  EACH(r, N) {
    const FirstRow first = rows.first[half_of<N>(r)];
    runs.codes[r] = load_codes<F, Count>(
        first.codes + (rows.steps[r] * first.code_stride + column / 8 * F::bits));
  }
  if (means<F>(FP4)) {
    fetch_scales<uchar>(runs, rows, column);
  } else if (rows.packing.scale_kind == SCALAR_FLOAT) {
    fetch_scales<uint>(runs, rows, column);
  } else {
    fetch_scales<ushort>(runs, rows, column);
  }
}

INLINE uint widened(uint kind, uint raw) {
  if (kind == SCALAR_BFLOAT) return raw << 16;
  if (kind == SCALAR_HALF) return bits_of(half_in(raw, 0));
  if (kind == SCALE_E8M0) return max(raw << 23, 1u << 22);
  const float e4m3 = half_in((raw & 0x80u) << 8 | (raw & 0x7fu) << 7, 0) * 256.0f;
  return bits_of((raw & 0x7fu) == 0x7fu ? NAN : e4m3);
}

template <typename F, int N, int Count>
INLINE void widen_as(uint kind, thread Runs<F, N, Count>& runs) {
  EACH_SCALE(r, part, N, runs) {
    runs.scales[r][part] = widened(kind, runs.scales[r][part]);
    runs.offsets[r][part] = widened(kind, runs.offsets[r][part]);
  }
}

template <typename F, int N, int Count>
INLINE void widen_scales(thread Runs<F, N, Count>& runs, Packing packing) {
  constexpr uint ONE = means<F>(FP4) ? uint(SCALE_E8M0) : uint(SCALAR_BFLOAT);
  constexpr uint OTHER = means<F>(FP4) ? uint(SCALE_E4M3) : uint(SCALAR_HALF);
  if (packing.scale_kind == ONE) {
    widen_as(ONE, runs);
  } else if (means<F>(FP4) || packing.scale_kind == OTHER) {
    widen_as(OTHER, runs);
  }
}

template <typename F, int N, int Count>
INLINE Codes<F, Count> codes_of(thread const Runs<F, N, Count>& runs, int r) {
  return runs.codes[r];
}
template <typename F, int N, int Count>
INLINE float scale_of(thread const Runs<F, N, Count>& runs, int r, int i) {
  return float_of(runs.scales[r][i / F::least_group]);
}
template <typename F, int N, int Count>
INLINE float offset_of(thread const Runs<F, N, Count>& runs, int r, int i) {
  return float_of(runs.offsets[r][i / F::least_group]);
}

template <typename P>
INLINE P by_column(P p) {
  return p;
}
