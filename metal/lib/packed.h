// Packed weights as a policy of matvec.h and strips.h. In each turn a lane takes a run of adjacent
// codes from each of its rows. Each target's codes.h supplies these:
//
//   PACKED_ROWS, RUN_CODES    a team's rows in a matrix-vector product, and the codes of a run
//   Runs<F, N, Count>         a turn's runs of Count codes, in N rows of the format F
//   begin(runs, rows)         before the first turn
//   fetch(runs, rows, column, width), widen_scales(runs, packing)   start a turn, in this order
//   codes_of(runs, r), scale_of(runs, r, i), offset_of(runs, r, i)  for code i of row r's run
//   code_at(codes, i)         (what the code stands for + its zero) * unit_of<F>(i), exactly
//   table_zero<F>()           that zero, in a format with a table
//   by_column(pack)           from one `real` for each code of a run to a row's order
#pragma once
#include "formats.h"
#include "strips.h"

#include "params/runs.h"

// After those, which it builds on.
#include "codes.h"

// The numbers that go with Count codes of each lane.
template <int Count>
using Values = Pack<PACK_REALS(2), Count / PACK_REALS(2)>;

template <typename F>
INLINE float zero_of(Packing packing) {
  return means<F>(INTEGER) ? packing.zero : table_zero<F>();
}

// A GPU has zeros for absent offsets, which cost it less than a branch.
template <typename F>
INLINE bool adds_offsets(Packing packing) {
  return means<F>(INTEGER) && (SIMD_WIDTH > 1 || packing.has_offsets);
}

// A pack starts inside its row, where each chunk lies wholly inside or outside.
template <typename P>
INLINE bool has_access(int k, uint columns_left) {
  const uint chunk = k * P::access_size / CHUNK_CODES * CHUNK_CODES;
  return chunk == 0 || chunk < columns_left;
}

template <typename P>
INLINE Slot<Pack<P::access_reals>> access_slot(int k) {
  return {uint(k * P::access_size), 0, 1, 0, true, 1, true};
}

template <typename P>
INLINE P load_values(Floats row, uint column, uint width) {
  P p = filled<P>(0.0f);
  AS_TYPED(
      at, device const, row, EACH(k, P::accesses) {
        if (has_access<P>(k, width - column)) set_part(p, k, load(at + column, access_slot<P>(k)));
      })
  return p;
}

template <typename P>
INLINE void store_values(Results row, uint column, uint width, P p) {
  AS_TYPED(
      at, device, row, EACH(k, P::accesses) {
        if (has_access<P>(k, width - column)) store(at + column, access_slot<P>(k), part(p, k));
      })
}

// Every `step`-th row from `first` on. From `end` on the last repeats, and the caller drops that.
template <typename F>
INLINE PackedRows<F, PACKED_ROWS> rows_from(
    PackedMatrices<F> w, WeightLayout layout, int64_t expert, uint first, uint end, uint step = 1) {
  PackedRows<F, PACKED_ROWS> rows = rows_at<PACKED_ROWS>(w, layout, expert, first);
  IN_TILE(r, PACKED_ROWS) rows.steps[r] = min(uint(r) * step, end - 1 - first);
  return rows;
}

// The vectors of a product. Only `vectors` need exist, as in matvec.h.
struct Input {
  Floats x;
  uint vectors;
  Floats norm_weight;
};

// Each vector from `column` on. With a norm, it adds up the squares and applies the weight.
template <typename P, int M, int R>
INLINE void load_input(thread P* x,
                       thread Partial<M, R>& sums,
                       Input input,
                       uint column,
                       constant Vectors& p,
                       uint width) {
  IN_TILE(m, M)
    x[m] = load_values<P>(input.x + min(uint(m), input.vectors - 1) * p.stride, column, width);
  if (!p.normalise) return;
  const P weight = load_values<P>(input.norm_weight, column, width) + p.norm.weight_offset;
  IN_TILE(m, M) {
    EACH(i, P::reals) sums.at[m][R] = fma(x[m].v[i], x[m].v[i], sums.at[m][R]);
    x[m] = x[m] * weight;
  }
}

// `add_run_products`, whose sums are `term_unit<F>(0)` times too large. A group adds
// scale * <codes - zero, x> + offset * sum(x), so that a weight costs only its mask, its conversion
// and a multiply-add. The other codes' units are divided out of x.
#include "run_products.h"

// Gives `sums`, which must be zeros, this thread's part of the products, as in matvec.h.
template <int M, typename F, int R>
INLINE void add_products(thread Partial<M, R>& sums,
                         thread const PackedRows<F, R>& rows,
                         Floats x,
                         uint vectors,
                         Floats norm_weight,
                         constant Vectors& p,
                         Team team) {
  add_run_products(sums, rows, Input{x, vectors, norm_weight}, p, team);
  IN_TILE(m, M)
    EACH(h, 2) {
      const float factor = rows.first[h].factor * (1.0f / term_unit<F>(0));
      IN_TILE(r, R / 2) sums.at[m][h * R / 2 + r] *= factor;
    }
}

// A lane's rows of a strip, as in strips.h.
template <typename F>
INLINE PackedRows<F, LANE_ROWS> strip_rows(
    PackedMatrices<F> w, WeightLayout layout, uint first, uint end, uint tid) {
  PackedRows<F, LANE_ROWS> rows = rows_at<LANE_ROWS>(w, layout, 0, first);
  IN_TILE(r, LANE_ROWS) rows.steps[r] = min(strip_row(tid % SIMD_WIDTH, r), end - 1 - first);
  return rows;
}

// A lane's run gives 8 codes to each strip of a turn. A CPU's one strip takes two runs.
template <typename F, typename T, int G>
struct TurnWeights<PackedRows<F, LANE_ROWS>, T, G> {
  enum { strips = RUN_CODES / 8, steps = WeightPack::reals / 8 };
  Runs<F, LANE_ROWS, RUN_CODES> runs[steps];
  Run<T, WeightPack> strip[LANE_ROWS];
};

template <typename F, typename T, int G>
using PackedTurn = TurnWeights<PackedRows<F, LANE_ROWS>, T, G>;

template <typename F, typename T, int G>
INLINE uint place_in_turn(thread const PackedTurn<F, T, G>&, int strip, uint column) {
  return column / 8 * RUN_CODES + strip * 8 + column % 8;
}

template <typename F, typename T, int G>
INLINE void begin(thread PackedTurn<F, T, G>& turn, thread const PackedRows<F, LANE_ROWS>& rows) {
  IN_TILE(step, WeightPack::reals / 8) begin(turn.runs[step], rows);
}

// Past the row's end its last weights repeat, and meet tokens of zeros.
template <typename F, typename T, int G>
INLINE void load_weights(thread PackedTurn<F, T, G>& turn,
                         thread const PackedRows<F, LANE_ROWS>& rows,
                         uint column,
                         Team team) {
  constexpr uint COLUMNS = RUN_CODES * REAL_WIDTH;
  const uint last = team.width - min(COLUMNS, uint(CHUNK_CODES));
  column += place_in_turn(turn, 0, weight_column(team.tid % SIMD_WIDTH));
  IN_TILE(step, WeightPack::reals / 8)
    fetch(turn.runs[step], rows, min(column + step * COLUMNS, last), team.width);
}

template <typename F, typename T, int G>
INLINE thread const Run<T, WeightPack>* strip_of(thread PackedTurn<F, T, G>& turn,
                                                 thread const PackedRows<F, LANE_ROWS>& rows,
                                                 int strip) {
  constexpr int STEPS = WeightPack::reals / 8;
  if (strip == 0)
    EACH(step, STEPS) widen_scales(turn.runs[step], rows.packing);
  IN_TILE(r, LANE_ROWS) {
    const float factor = rows.first[half_of<LANE_ROWS>(r)].factor;
    WeightPack weights;
    EACH(step, STEPS) {
      const Codes<F, RUN_CODES> codes = codes_of(turn.runs[step], r);
      const real scale = scale_of(turn.runs[step], r, 8 * strip) * factor;
      real offset = scale * -zero_of<F>(rows.packing);
      if (adds_offsets<F>(rows.packing))
        offset = fma(offset_of(turn.runs[step], r, 8 * strip), factor, offset);
      Values<8> some;
      EACH(i, 8) {
        const int at = 8 * strip + i;
        some.v[i] = fma(code_at(codes, at), scale * (1.0f / unit_of<F>(at)), offset);
      }
      some = by_column(some);
      EACH(i, 8) weights.v[8 * step + i] = some.v[i];
    }
    turn.strip[r] = as_run<T>(weights);
  }
  return turn.strip;
}
