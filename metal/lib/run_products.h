// The sums of packed.h's matrix-vector product on GPUs. In each turn a thread has a run of every
// row, and the input for it, in registers.
#pragma once

template <typename F>
constexpr float term_unit(int i) {
  return unit_of<F>(i);
}

template <int M, typename F, int R>
INLINE void add_run_products(thread Partial<M, R>& sums,
                             thread const PackedRows<F, R>& rows,
                             Input input,
                             constant Vectors& p,
                             Team team) {
  // With several vectors, the registers hold only a part of each one's run.
  constexpr int HELD = M == 1 ? RUN_CODES : PART_CODES;
  constexpr int SHARED = HELD < F::least_group ? HELD : F::least_group; // codes with one scale
  constexpr float UNIT = unit_of<F>(0);
  constexpr bool HAS_ZERO = means<F>(INTEGER) || table_zero<F>() != 0.0f;
  Runs<F, R, RUN_CODES> runs;
  for (uint column = team.rank * RUN_CODES; column < team.width; column += team.size * RUN_CODES) {
    fetch(runs, rows, column, team.width);
    EACH(piece, RUN_CODES / HELD) {
      Values<HELD> x[M];
      load_input(x, sums, input, column + piece * HELD, p, team.width);
      if (piece == 0) widen_scales(runs, rows.packing);
      EACH(g, HELD / SHARED) {
        const int first = piece * HELD + g * SHARED;
        float totals[M], scaled[M][SHARED];
        EACH(m, M) {
          totals[m] = x[m].v[g * SHARED];
          EACH(i, SHARED - 1) totals[m] += x[m].v[g * SHARED + i + 1];
          totals[m] *= UNIT;
          EACH(i, SHARED) scaled[m][i] = x[m].v[g * SHARED + i] * (UNIT / unit_of<F>(first + i));
        }
        EACH(r, R)
          EACH(m, M) {
            float dot = HAS_ZERO ? totals[m] * -zero_of<F>(rows.packing) : 0.0f;
            EACH(i, SHARED) dot = fma(code_at(codes_of(runs, r), first + i), scaled[m][i], dot);
            sums.at[m][r] = fma(dot, scale_of(runs, r, first), sums.at[m][r]);
            if (adds_offsets<F>(rows.packing))
              sums.at[m][r] = fma(totals[m], offset_of(runs, r, first), sums.at[m][r]);
          }
      }
    }
  }
}
