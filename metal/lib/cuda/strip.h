// Strips on NVIDIA GPUs: two mma for each 16 rows of weights and 8 tokens. See strips.h.
#pragma once

#define STRIP_THREADS MAX_THREADS
#define STRIP_COLUMNS 32
#define LANE_ROWS 4
#define LANE_TOKENS 1
#define SKIPS_EMPTY_GROUPS false

// With four strips, a threadgroup has 64 KiB of weights on their way, which keeps the memory busy
// even where it has a multiprocessor to itself.
constexpr int strips_in_turn(int) {
  return 4;
}

typedef Pack<8> WeightPack;
typedef Pack<8> TokenPack;

// As it lies in memory, so dense weights are never converted.
template <typename T, typename P>
struct Run {
  Words<4> words;
};

template <typename T>
INLINE Run<T, Pack<8>> as_run(Pack<8> pack) {
  Run<T, Pack<8>> run;
  EACH(i, 4) run.words.at[i] = to_word(T(), pack.v[2 * i], pack.v[2 * i + 1]);
  return run;
}

template <typename T>
INLINE Pack<8> as_pack(Run<T, Pack<8>> run) {
  Pack<8> pack;
  read_pack<8>(pack.v, reinterpret_cast<const T*>(&run.words), true);
  return pack;
}

template <typename T>
INLINE Run<T, Pack<8>> load_run(const T* row, Slot<Pack<8>> s) {
#if ALIGNED
  return {read_words<4>(row + s.column, s.column < s.end)};
#else
  return as_run<T>(load(row, s));
#endif
}

// In both operands of an mma, lane 4 i + c has row i, at the same four columns for each c.
INLINE uint strip_row(uint lane, int r) {
  return tile_row(lane, r);
}
INLINE uint strip_token(uint lane, int) {
  return lane / 4;
}
INLINE uint weight_column(uint lane) {
  return lane % 4 * 8;
}
INLINE uint token_column(uint lane) {
  return weight_column(lane);
}

struct StripSums {
  Tile<GROUP_TOKENS> tiles[LANE_ROWS / ROW_SETS];
};

INLINE float sum_at(const StripSums& sums, int r, int j) {
  return sums.tiles[r / ROW_SETS].v[r % ROW_SETS][j];
}

template <typename T>
INLINE void add_strip(StripSums& sums, const Run<T, Pack<8>>* weights, const Run<T, Pack<8>>* x) {
#if __CUDA_ARCH__ >= 800
  EACH(k, 2)
    EACH(i, LANE_ROWS / ROW_SETS) {
      const uint* upper = weights[2 * i].words.at + 2 * k;
      const uint* lower = weights[2 * i + 1].words.at + 2 * k;
      const uint left[4] = {upper[0], lower[0], upper[1], lower[1]};
      mma(T(), sums.tiles[i], 0, left, x->words.at + 2 * k);
    }
#else
  __trap(); // Older GPUs lack this mma, and their `Traits` ask for no strips.
#endif
}
