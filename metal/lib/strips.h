// Products of STRIP_ROWS rows of weights with G groups of GROUP_TOKENS tokens, on matrix tiles.
// A strip is STRIP_COLUMNS columns of those rows. The SIMD groups of a threadgroup share out the
// strips, and load them straight into registers: a product may sum its columns in any order, so
// each lane takes a run of adjacent ones, wherever a tile's layout would have put them.
//
// Each target's strip.h supplies these:
//
//   Run<T, P>                      a pack P as an operand of a product, rounded to T or not
//   load_run(row, slot)            a run from memory
//   as_run<T>(pack), as_pack(run)  a run from numbers that were computed, and back
//   WeightPack, LANE_ROWS          a lane's run of one row of a strip, and the rows that it has
//   strip_row(lane, r)             which rows those are; they rise with r
//   weight_column(lane)            where in the strip their runs start
//   TokenPack, LANE_TOKENS, strip_token(lane, t), token_column(lane)   the same of a group's tokens
//   StripSums, add_strip(sums, weights, tokens)   sums += weights tokens^T
//   sum_at(sums, r, j)             of row strip_row(lane, r) and token tile_column(lane, j)
//   STRIP_THREADS                  the threads of a threadgroup
//   SKIPS_EMPTY_GROUPS             whether a branch around a group without tokens pays
//   strips_in_turn(G)              the strips whose loads wait for memory together
#pragma once
#include "matvec.h"
#include "tile.h"

// After those, which it builds on.
#include "strip.h"

#define STRIP_SIMD_GROUPS (STRIP_THREADS / SIMD_WIDTH)
// Each SIMD group's share of every product, which is at most the 32 KiB of an Apple GPU.
#define STRIP_SCRATCH(G) (STRIP_SIMD_GROUPS * G * GROUP_TOKENS * STRIP_ROWS)

// One thread's run of adjacent elements, from `column` on, in a row of `width`.
template <typename P>
INLINE Slot<P> run_at(uint column, uint width) {
  return {column, width, 1, 0, true, P::accesses, false};
}

// A lane's rows of those from `first` on. From `end` on the last repeats, and the caller drops it.
template <typename T>
INLINE WeightRows<T, LANE_ROWS> strip_rows(
    device const T* matrix, WeightLayout layout, uint first, uint end, uint tid) {
  WeightRows<T, LANE_ROWS> chosen;
  IN_TILE(r, LANE_ROWS) {
    chosen.at[r] = matrix + min(first + strip_row(tid % SIMD_WIDTH, r), end - 1) * layout.row;
  }
  return chosen;
}

// A lane's weights in the strips of one turn. A format of weights supplies this, `strip_rows` and
// the four functions below: dense ones here, and packed ones in packed.h.
template <typename Weights, typename T, int G>
struct TurnWeights {
  enum { strips = strips_in_turn(G) };
  Run<T, WeightPack> runs[strips][LANE_ROWS];
};

template <typename T, int G>
using DenseTurn = TurnWeights<WeightRows<T, LANE_ROWS>, T, G>;

// Which of a turn's columns a strip has at `column`.
template <typename T, int G>
INLINE uint place_in_turn(thread const DenseTurn<T, G>&, int strip, uint column) {
  return strip * STRIP_COLUMNS + column;
}

// Before the first turn.
template <typename T, int G>
INLINE void begin(thread DenseTurn<T, G>&, thread const WeightRows<T, LANE_ROWS>&) {}

template <typename T, int G>
INLINE void load_weights(thread DenseTurn<T, G>& turn,
                         thread const WeightRows<T, LANE_ROWS>& rows,
                         uint column,
                         Team team) {
  constexpr int S = strips_in_turn(G);
  IN_TILE(r, LANE_ROWS)
    EACH(s, S) {
      const uint own = place_in_turn(turn, s, weight_column(team.tid % SIMD_WIDTH));
      turn.runs[s][r] = load_run(rows.at[r], run_at<WeightPack>(column + own, team.width));
    }
}

// The lane's run of each of its rows. It is asked for the strips in order.
template <typename T, int G>
INLINE thread const Run<T, WeightPack>* strip_of(thread DenseTurn<T, G>& turn,
                                                 thread const WeightRows<T, LANE_ROWS>&,
                                                 int strip) {
  return turn.runs[strip];
}

// A lane's operands in one turn.
template <typename Weights, typename T, int G>
struct Turn {
  enum { strips = TurnWeights<Weights, T, G>::strips };
  TurnWeights<Weights, T, G> weights;
  Run<T, TokenPack> tokens[strips][G][LANE_TOKENS];
};

INLINE bool skips(int group, constant Vectors& p) {
  return SKIPS_EMPTY_GROUPS && uint(group * GROUP_TOKENS) >= p.count;
}

template <typename Weights, typename T, int G>
INLINE Slot<TokenPack> token_slot(thread const Turn<Weights, T, G>& turn,
                                  uint column,
                                  int strip,
                                  Team team) {
  const uint own = place_in_turn(turn.weights, strip, token_column(team.tid % SIMD_WIDTH));
  return run_at<TokenPack>(column + own, team.width);
}

// Past the last token it repeats, and the caller drops those results.
template <typename Weights, typename T, int G>
INLINE void load_turn(thread Turn<Weights, T, G>& turn,
                      uint column,
                      thread const Weights& rows,
                      device const T* x,
                      constant Vectors& p,
                      Team team) {
  constexpr int S = Turn<Weights, T, G>::strips;
  const uint lane = team.tid % SIMD_WIDTH;
  load_weights(turn.weights, rows, column, team);
  IN_TILE(g, G) {
    if (skips(g, p)) continue;
    IN_TILE(t, LANE_TOKENS) {
      const uint token = min(g * GROUP_TOKENS + strip_token(lane, t), p.count - 1);
      EACH(s, S)
        turn.tokens[s][g][t] = load_run(x + token * p.stride, token_slot(turn, column, s, team));
    }
  }
}

// Gives each of a lane's tokens its inverse RMS. The whole threadgroup must call it.
template <typename T>
INLINE void find_scales(thread float* scales,
                        device const T* x,
                        constant Vectors& p,
                        Team team,
                        threadgroup float* scratch) {
  typedef Unrolled<PackOf<T>, 128, 2> P;
  const uint lane = team.tid % SIMD_WIDTH;
  team.size = SIMD_WIDTH;
  team.rank = lane;
  for (uint token = team.tid / SIMD_WIDTH; token < p.count; token += STRIP_SIMD_GROUPS) {
    real squares = splat(0.0f);
    EACH_SLOT(s, summing(team), P) {
      const P v = load(x + token * p.stride, s);
      add_dot(squares, v, v, s);
    }
    const float sum = across_lanes<Plus>(sum_of(squares), SIMD_WIDTH);
    if (lane == 0) scratch[token] = inverse_rms(sum, team.width, p.norm);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  IN_TILE(t, LANE_TOKENS) scales[t] = scratch[min(strip_token(lane, t), p.count - 1)];
  // All threads must have read their scales before the scratch is written again.
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Where a SIMD group leaves its share of a product. The rows are shuffled for each pair of tokens,
// so that the lanes, which hold 8 rows of 4 pairs, write to different memory banks.
template <int G>
INLINE uint share_at(uint simd_group, uint token, uint row) {
  return (simd_group * G * GROUP_TOKENS + token) * STRIP_ROWS + (row ^ (token / 2 % 4 * 8));
}

// Multiplies the rows by the tokens, for `product_at`. The whole threadgroup must call it.
//
// Only one group of tokens can take a norm. Its scale is applied before the product, since x times
// the norm's weight alone could overflow when it is rounded to T.
template <int G, typename Weights, typename T, typename W>
INLINE void multiply_strips(threadgroup float* scratch,
                            thread const Weights& rows,
                            device const T* x,
                            device const W* norm_weight,
                            constant Vectors& p,
                            Team team) {
  constexpr int S = Turn<Weights, T, G>::strips;
  constexpr uint step = STRIP_SIMD_GROUPS * S * STRIP_COLUMNS;
  const uint lane = team.tid % SIMD_WIDTH, simd_group = team.tid / SIMD_WIDTH;
  const bool normalise = G == 1 && p.normalise;

  float scales[LANE_TOKENS] = {};
  if (normalise) find_scales(scales, x, p, team, scratch);

  // A turn is loaded at the end of the one before. At its own start, NVIDIA's compiler would put
  // off some of the loads until others had been used.
  uint column = simd_group * S * STRIP_COLUMNS;
  Turn<Weights, T, G> turn;
  begin(turn.weights, rows);
  load_turn(turn, column, rows, x, p, team);
  StripSums sums[G] = {};
  while (column < team.width) {
    if (normalise) {
      TokenPack factors[S];
      EACH(s, S) factors[s] = load_weight(norm_weight, token_slot(turn, column, s, team), p.norm);
      EACH(s, S)
        IN_TILE(t, LANE_TOKENS) {
          turn.tokens[s][0][t] = as_run<T>(as_pack(turn.tokens[s][0][t]) * scales[t] * factors[s]);
        }
    }
    EACH(s, S) {
      thread const Run<T, WeightPack>* weights = strip_of(turn.weights, rows, s);
      IN_TILE(g, G) {
        if (!skips(g, p)) add_strip(sums[g], weights, turn.tokens[s][g]);
      }
    }
    column += step;
    if (column < team.width) load_turn(turn, column, rows, x, p, team);
  }

  IN_TILE(g, G) {
    if (skips(g, p)) continue;
    IN_TILE(r, LANE_ROWS)
      IN_TILE(j, GROUP_TOKENS / COLUMN_SHARE) {
        const uint token = g * GROUP_TOKENS + tile_column(lane, j);
        scratch[share_at<G>(simd_group, token, strip_row(lane, r))] = sum_at(sums[g], r, j);
      }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <int G>
INLINE float product_at(threadgroup const float* scratch, uint token, uint row) {
  float sum = 0.0f;
  EACH(i, STRIP_SIMD_GROUPS) sum += scratch[share_at<G>(i, token, row)];
  return sum;
}
