// Packed codes on CPUs. Each lane of a register takes a run of 8 adjacent codes, so each 16 bytes
// of it take a chunk, and all of it a step. Codes are loaded where they are used, and scales are
// widened into the cache, many at a time. See packed.h.
#pragma once

#define PACKED_ROWS CPU_PACKED_ROWS
#define RUN_CODES CPU_RUN_CODES
#define STEP_COLUMNS (RUN_CODES * REAL_WIDTH)
#define CHUNKS (REAL_WIDTH / 4) // in a register

typedef uint32_t Quad __attribute__((vector_size(16)));

#if defined(__aarch64__)
#define IN_REGISTER "w"
#else
#define IN_REGISTER "v"
#endif

// joined(quads)                 a register of them
// shuffled_bytes(bytes, order)  within each 16 bytes; an index of 0x80 gives 0
// zipped_bytes(a, b, second)    in each 16 bytes, the first or second half of both, in turn
// spread(values, order)         values[places[lane]], given `spread_order(places)`; those rise
//                               from 0, by at most 1 in every 2 lanes
#if REAL_WIDTH == 16
INLINE Uints joined(const Quad* q) {
  __m512i all = _mm512_inserti32x4(_mm512_castsi128_si512(__m128i(q[0])), __m128i(q[1]), 1);
  return Uints(_mm512_inserti32x4(_mm512_inserti32x4(all, __m128i(q[2]), 2), __m128i(q[3]), 3));
}
INLINE Uints shuffled_bytes(Uints bytes, Uints order) {
  return Uints(_mm512_shuffle_epi8(__m512i(bytes), __m512i(order)));
}
INLINE Uints zipped_bytes(Uints a, Uints b, bool second) {
  const __m512i x = __m512i(a), y = __m512i(b);
  return Uints(second ? _mm512_unpackhi_epi8(x, y) : _mm512_unpacklo_epi8(x, y));
}
INLINE real spread(const float* values, Ints order) {
  return _mm512_permutexvar_ps(__m512i(order), _mm512_loadu_ps(values));
}
#elif REAL_WIDTH == 8
INLINE Uints joined(const Quad* q) {
  return Uints(_mm256_inserti128_si256(_mm256_castsi128_si256(__m128i(q[0])), __m128i(q[1]), 1));
}
INLINE Uints shuffled_bytes(Uints bytes, Uints order) {
  return Uints(_mm256_shuffle_epi8(__m256i(bytes), __m256i(order)));
}
INLINE Uints zipped_bytes(Uints a, Uints b, bool second) {
  const __m256i x = __m256i(a), y = __m256i(b);
  return Uints(second ? _mm256_unpackhi_epi8(x, y) : _mm256_unpacklo_epi8(x, y));
}
INLINE real spread(const float* values, Ints order) {
  const Uints twice = Uints(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(values)));
  return real(shuffled_bytes(twice, Uints(order)));
}
#else
INLINE Uints joined(const Quad* q) {
  return q[0];
}
#if defined(__aarch64__)
INLINE Uints shuffled_bytes(Uints bytes, Uints order) {
  return Uints(vqtbl1q_u8(uint8x16_t(bytes), uint8x16_t(order)));
}
INLINE Uints zipped_bytes(Uints a, Uints b, bool second) {
  const uint8x16_t x = uint8x16_t(a), y = uint8x16_t(b);
  return Uints(second ? vzip2q_u8(x, y) : vzip1q_u8(x, y));
}
#else
INLINE Uints zipped_bytes(Uints a, Uints b, bool second) {
  const __m128i x = __m128i(a), y = __m128i(b);
  return Uints(second ? _mm_unpackhi_epi8(x, y) : _mm_unpacklo_epi8(x, y));
}
[[maybe_unused]] __attribute__((noinline)) Uints shuffled_bytes(Uints bytes, Uints order) {
  typedef uchar Bytes __attribute__((vector_size(16)));
  Bytes from = Bytes(bytes), chosen = Bytes(order);
  for (int i = 0; i < 16; ++i) chosen[i] = chosen[i] < 16 ? from[chosen[i]] : 0;
  return Uints(chosen);
}
#endif
INLINE real spread(const float* values, Ints order) {
  return real{values[0], values[0], values[order[2]], values[order[2]]};
}
#endif

// AVX2 spreads by bytes, since some processors are slow to permute floats.
INLINE Ints spread_order(Ints places) {
  return REAL_WIDTH == 8 ? places * 0x04040404 + 0x03020100 : places;
}

template <int Bytes>
INLINE Quad quad_at(const uchar* p) {
  typedef uint64_t Pair __attribute__((vector_size(16)));
  if constexpr (Bytes == 16) {
    Quad whole;
    __builtin_memcpy(&whole, p, 16);
    return whole;
  } else {
    uint64_t low = 0, high = 0;
    __builtin_memcpy(&low, p, Bytes < 8 ? Bytes : 8);
    if constexpr (Bytes > 8) __builtin_memcpy(&high, p + 8, Bytes - 8);
    return Quad(Pair{low, high});
  }
}

INLINE Uints in_each_quad(Quad quad) {
  const Quad same[4] = {quad, quad, quad, quad};
  return joined(same);
}

// For `shuffled_bytes`: four bytes from each of these on. Those past the 16th are never used.
INLINE Uints words_from(uint a, uint b, uint c, uint d) {
  const Quad words = (Quad{a, b, c, d} * 0x01010101u + 0x03020100u) & 0x0f0f0f0fu;
#define WORD(lane) words[(lane) % 4]
  return Uints{LANES(WORD)};
}

// The first or the second of the registers that `Unzip` was given.
template <int Round, int Second>
struct Zip {
  static constexpr int from(int lane) {
    for (int i = 0; i < REAL_WIDTH; ++i) {
      if (Unzip<Round, 0>::from(i) == Second * REAL_WIDTH + lane) return i;
      if (Unzip<Round, 1>::from(i) == Second * REAL_WIDTH + lane) return REAL_WIDTH + i;
    }
    return 0;
  }
};

template <int Round = 0>
INLINE Pack<1, 8> by_lane(Pack<1, 8> p) {
  Pack<1, 8> next;
  EACH(i, 4) {
    next.v[i] = shuffled<Unzip<Round, 0>>(p.v[2 * i], p.v[2 * i + 1]);
    next.v[4 + i] = shuffled<Unzip<Round, 1>>(p.v[2 * i], p.v[2 * i + 1]);
  }
  if constexpr (Round < 2) return by_lane<Round + 1>(next);
  return next;
}

template <int Round = 2>
INLINE Pack<1, 8> by_column(Pack<1, 8> p) {
  Pack<1, 8> next;
  EACH(i, 4) {
    next.v[2 * i] = shuffled<Zip<Round, 0>>(p.v[i], p.v[4 + i]);
    next.v[2 * i + 1] = shuffled<Zip<Round, 1>>(p.v[i], p.v[4 + i]);
  }
  if constexpr (Round > 0) return by_column<Round - 1>(next);
  return next;
}

// Each lane's run: in one word, or in two of four codes each. A table's entries come as bytes, with
// those of the even codes in the first word.
template <typename F, int Count>
struct Codes {
  Uints words[2];
};

template <typename F>
constexpr int word_of(int i) {
  return means<F>(INTEGER) ? F::bits > 4 && i >= 4 : i % 2;
}
template <typename F>
constexpr int bit_of(int i) {
  return means<F>(INTEGER) ? i * F::bits - word_of<F>(i) * (F::bits / 2 * 8) : i / 2 * 8;
}
template <typename F>
constexpr int field_bits() {
  return means<F>(INTEGER) ? F::bits : 8;
}
// A code is masked where it lies, unless it has the sign bit.
template <typename F>
constexpr bool is_topmost(int i) {
  return bit_of<F>(i) + field_bits<F>() == 32;
}

template <typename F>
constexpr float unit_of(int i) {
  return float(is_topmost<F>(i) ? 1 : 1 << bit_of<F>(i)) * (means<F>(FP4) ? 2 : 1);
}

// The E2M1 numbers, plus 6, times 2.
#define FP4_TABLE 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0

template <typename F>
constexpr float table_zero() {
  return means<F>(IQ4) ? IQ4_ZERO : 6.0f;
}

// Some processors convert integers at half the rate at which they add. So a code that lies within a
// float's mantissa becomes part of 2^23, which is then taken away.
template <typename F, int Count>
INLINE real code_at(const Codes<F, Count>& codes, int i) {
  constexpr uint BIG = 0x4b000000;
  const Uints word = codes.words[word_of<F>(i)];
  const uint mask = ((1u << field_bits<F>()) - 1) << bit_of<F>(i);
  if (mask < 1u << 23) {
    Uints marked = word | BIG;
    asm("" : "+" IN_REGISTER(marked)); // or the compiler would mask first, and mark each code
    return real(marked & (mask | BIG)) - real(Uints{} + BIG);
  }
  return __builtin_convertvector(Ints(is_topmost<F>(i) ? word >> bit_of<F>(i) : word & mask), real);
}

// `Bytes` bytes of each chunk of a step, from `first` on.
template <typename F, int Bytes>
INLINE Uints of_each_chunk(const uchar* first) {
  Uints whole;
  if constexpr (F::bits == 4) return __builtin_memcpy(&whole, first, sizeof whole), whole;
  Quad quads[CHUNKS];
  EACH(c, CHUNKS) quads[c] = quad_at<Bytes>(first + c * 4 * F::bits);
  return joined(quads);
}

template <typename F>
INLINE Codes<F, RUN_CODES> codes_at(const uchar* step) {
  constexpr int B = F::bits; // and the bytes of a run
  const Uints front = of_each_chunk<F, (B < 4 ? 4 * B : 16)>(step);
  if constexpr (!means<F>(INTEGER)) {
    typedef uchar Bytes __attribute__((vector_size(16)));
    const Uints table = in_each_quad(Quad(means<F>(FP4) ? Bytes{FP4_TABLE} : Bytes{IQ4_TABLE}));
    return {{shuffled_bytes(table, front & 0x0f0f0f0fu),
             shuffled_bytes(table, front >> 4 & 0x0f0f0f0fu)}};
  } else if constexpr (B <= 4) {
    return {{B == 4 ? front : shuffled_bytes(front, words_from(0, B, 2 * B, 3 * B))}};
  } else {
    // A chunk's first 16 bytes hold two of its runs, and its last 16 the other two.
    constexpr int BACK = 4 * B - 16, C = 2 * B - BACK;
    const Uints back = of_each_chunk<F, 16>(step + BACK);
    const Uints in_front = words_from(0, B / 2, B, B + B / 2);
    const Uints in_back = words_from(C, C + B / 2, C + B, C + B + B / 2);
    const real a = real(B == 8 ? front : shuffled_bytes(front, in_front));
    const real b = real(B == 8 ? back : shuffled_bytes(back, in_back));
    return {{Uints(shuffled<UnzipQuads<0>>(a, b)), Uints(shuffled<UnzipQuads<1>>(a, b))}};
  }
}

// A whole step for the end of a row: its chunks, and then the last of them again.
template <typename F>
struct LastStep {
  uchar bytes[CHUNKS][4 * F::bits];

  INLINE const uchar* of(const uchar* step, uint columns) {
    EACH(c, CHUNKS) {
      const uint chunk = min(uint(c), columns / CHUNK_CODES - 1);
      __builtin_memcpy(bytes[c], step + chunk * sizeof bytes[c], sizeof bytes[c]);
    }
    return bytes[0];
  }
};

struct E8M0 {
  uchar bits;
};
struct E4M3 {
  uchar bits;
};

INLINE Uints read_bytes(const void* row, uint i, uint end) {
  const uchar* first = static_cast<const uchar*>(row) + i;
  uchar some[REAL_WIDTH] = {};
  if (__builtin_expect(i + REAL_WIDTH > end, 0)) {
    IN_TILE(j, end - i) some[j] = static_cast<const volatile uchar*>(first)[j];
    first = some;
  }
  return shuffled_bytes(in_each_quad(quad_at<REAL_WIDTH>(first)), Uints(positions()) | 0x80808000u);
}
INLINE real read_real(const E8M0* row, uint i, uint end) {
  const Uints bits = read_bytes(row, i, end);
  return real(bits == 0 ? bits + (1u << 22) : bits << 23);
}
INLINE real read_real(const E4M3* row, uint i, uint end) {
  const Uints bits = read_bytes(row, i, end), size = bits & 0x7fu;
  const real value = from_bits(half(), narrow((bits & 0x80u) << 8 | size << 7)) * 256.0f;
  return size == 0x7fu ? splat(NAN) : value;
}

// The groups of a row whose scales are held at once, with room for a register on each side.
#define HELD_GROUPS 32
typedef float HeldScales[REAL_WIDTH + HELD_GROUPS + REAL_WIDTH];

// Some rows' scales or offsets, from `first` to before `end`, of `count` in a row.
struct Groups {
  const uchar* FirstRow::* which;
  const FirstRow* halves;
  const uint* steps;
  int rows;
  uint first, end, count;

  // A row's last register ends with it, and so may start before `group`.
  INLINE uint register_at(uint group) const {
    return min(group, max(count, uint(REAL_WIDTH)) - REAL_WIDTH);
  }

  // Calls f(row, register) for that register of each row, and asks for the next team's.
  template <typename T, typename Function>
  INLINE void each_row(uint at, Function f) const {
    const uint64_t next_team = halves[0].codes == halves[1].codes ? rows : rows / 2;
    const uint groups = count;
    for (int h = 0; h < 2 && h < rows; ++h) {
      const uchar* start = halves[h].*which;
      const uint64_t stride = halves[h].scale_stride;
      for (int r = h * rows / 2, last = r + (rows + 1) / 2; r < last; ++r) {
        const uchar* row = start + steps[r] * stride;
        __builtin_prefetch(row + next_team * stride + at * sizeof(T));
        f(r, read_real(reinterpret_cast<const T*>(row), at, groups));
      }
    }
  }
};

template <typename F, int N>
INLINE Groups groups_of(const PackedRows<F, N>& rows, uint column, uint end, uint width) {
  const uint log2 = rows.packing.group_log2;
  return {&FirstRow::scales,       rows.first,   rows.steps, N, column >> log2,
          ((end - 1) >> log2) + 1, width >> log2};
}

template <typename T>
__attribute__((noinline)) void hold_as(HeldScales* held, Groups groups) {
  for (uint group = groups.first; group < groups.end; group += REAL_WIDTH) {
    const uint at = groups.register_at(group), place = REAL_WIDTH + at - groups.first;
    groups.each_row<T>(at, [=](int r, real x) { write_real(held[r] + place, 0, REAL_WIDTH, x); });
  }
}

// Widens them into `held`, from REAL_WIDTH on.
template <typename F>
INLINE void hold(HeldScales* held, Groups groups, uint kind) {
  if constexpr (means<F>(FP4)) {
    kind == SCALE_E8M0 ? hold_as<E8M0>(held, groups) : hold_as<E4M3>(held, groups);
  } else {
    kind == SCALAR_BFLOAT     ? hold_as<bfloat>(held, groups)
        : kind == SCALAR_HALF ? hold_as<half>(held, groups)
                              : hold_as<float>(held, groups);
  }
}

// For `spread`: each lane's group in the step at `column`, counted from the first lane's. Past the
// row's end its last group repeats.
INLINE Ints lane_groups(uint column, uint width, uint log2) {
  const Ints columns = min(positions() * RUN_CODES + int(column), Ints{} + int(width - 1));
  return spread_order((columns >> log2) - int(column >> log2));
}

template <typename F, int N>
INLINE const uchar* codes_of_row(const PackedRows<F, N>& rows, int r) {
  const FirstRow& first = rows.first[half_of<N>(r)];
  return first.codes + rows.steps[r] * first.code_stride;
}

template <typename F, int N, int Count>
struct Runs {
  const uchar* codes[N];
  alignas(real) HeldScales scales[N], offsets[N];
  uint first_group, end_group; // of those held
  // Of this turn:
  uint column, columns_left;
  uint scale_at; // in `HeldScales`
  Ints groups;
};

template <typename F, int N, int Count>
INLINE void begin(Runs<F, N, Count>& runs, const PackedRows<F, N>& rows) {
  IN_TILE(r, N) runs.codes[r] = codes_of_row(rows, r);
  runs.first_group = runs.end_group = 0;
}

template <typename F, int N, int Count>
INLINE void fetch(Runs<F, N, Count>& runs, const PackedRows<F, N>& rows, uint column, uint width) {
  const uint log2 = rows.packing.group_log2, group = column >> log2;
  if ((min(column + STEP_COLUMNS, width) - 1) >> log2 >= runs.end_group) {
    Groups groups = groups_of(rows, column, min((group + HELD_GROUPS) << log2, width), width);
    hold<F>(runs.scales, groups, rows.packing.scale_kind);
    groups.which = &FirstRow::offsets;
    if (means<F>(INTEGER) && rows.packing.has_offsets)
      hold<F>(runs.offsets, groups, rows.packing.scale_kind);
    runs.first_group = groups.first;
    runs.end_group = groups.end;
  }
  runs.column = column;
  runs.columns_left = width - column;
  runs.scale_at = REAL_WIDTH + group - runs.first_group;
  runs.groups = lane_groups(column, width, log2);
}

template <typename F, int N, int Count>
INLINE void widen_scales(Runs<F, N, Count>&, Packing) {}

template <typename F, int N, int Count>
INLINE Codes<F, Count> codes_of(const Runs<F, N, Count>& runs, int r) {
  const uchar* step = runs.codes[r] + runs.column / 8 * F::bits;
  // The processor's own prefetcher loses track of many rows.
  if (N > 1) __builtin_prefetch(step + 128);
  LastStep<F> last;
  return codes_at<F>(runs.columns_left < STEP_COLUMNS ? last.of(step, runs.columns_left) : step);
}

template <typename F, int N, int Count>
INLINE real scale_of(const Runs<F, N, Count>& runs, int r, int) {
  return spread(runs.scales[r] + runs.scale_at, runs.groups);
}
template <typename F, int N, int Count>
INLINE real offset_of(const Runs<F, N, Count>& runs, int r, int) {
  return spread(runs.offsets[r] + runs.scale_at, runs.groups);
}
