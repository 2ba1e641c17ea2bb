// Matrix-vector products: a team multiplies R rows of weights by M vectors. A format of weights
// supplies `rows_from`, `halves_of` and `add_products`: dense ones here, and packed ones in
// packed.h.
#pragma once
#include "activations.h"
#include "norm.h"

#include "params/linear.h"

// A team's rows of a dense matrix.
template <typename T, int N = TEAM_ROWS>
struct WeightRows {
  enum { count = N };
  device const T* at[N];
};

// Every `step`-th row from `first` on. From `end` on the last repeats, and the caller drops that.
template <typename T>
INLINE WeightRows<T> rows_from(device const T* matrices,
                               WeightLayout layout,
                               int64_t expert,
                               uint first,
                               uint end,
                               uint step = 1) {
  matrices += expert * layout.expert;
  WeightRows<T> chosen;
  EACH(r, TEAM_ROWS) chosen.at[r] = matrices + min(first + r * step, end - 1) * layout.row;
  return chosen;
}

// For a gated activation: the first half of gate's rows, and then the same rows of up.
template <typename T, int N>
INLINE WeightRows<T, N> halves_of(WeightRows<T, N> gate, WeightRows<T, N> up) {
  EACH(r, N / 2) gate.at[N / 2 + r] = up.at[r];
  return gate;
}

// The threadgroup memory that `finished` needs.
#define MATVEC_SCRATCH(M, R) (M * (R + 1) * SCRATCH_FLOATS)

// One thread's part of the sums of each vector: its product with each row, and then its squares.
template <int M, int R>
struct Partial {
  real at[M][R + 1];
};

template <int M, int R>
INLINE Partial<M, R> no_sums() {
  Partial<M, R> sums;
  EACH(m, M)
    EACH_SUM(i, R + 1) sums.at[m][i] = splat(0.0f);
  return sums;
}

// Adds this thread's part of the products. A norm's weight is applied here, and its scale to the
// finished sums, so that nothing has to wait for the sum of squares. Only `vectors` of the M need
// exist: the last then repeats, and the caller drops those results.
template <int M, typename T, typename W>
INLINE void add_products(thread Partial<M, TEAM_ROWS>& sums,
                         WeightRows<T> rows,
                         device const T* x,
                         uint vectors,
                         device const W* norm_weight,
                         constant Vectors& p,
                         Team team) {
  // With several vectors, a GPU's registers hold only one access of each row.
  typedef Unrolled<PackOf<T>, M == 1 ? 16 : 1, 2> P;
  // Weights are loaded this many accesses at a time: all of a turn's on a GPU, so that they wait
  // together, and one on a CPU, which has few registers.
  constexpr int BATCH = pack_accesses(P::accesses, 1);
  EACH_SLOT_WITH(s, summing(team), P, side_by_side(rows.at, team.width)) {
    PackOf<T> w[P::accesses][TEAM_ROWS];
    EACH_ACCESS(k, s, P) {
      EACH_ACCESS(j, s, P) {
        if (j / BATCH * BATCH != k) continue; // unless j is in the batch that starts at k
        EACH(r, TEAM_ROWS) w[j][r] = load(rows.at[r], part(s, j));
      }
      EACH(m, M) {
        PackOf<T> v = load(x + min(uint(m), vectors - 1) * p.stride, part(s, k));
        if (p.normalise) {
          sums.at[m][TEAM_ROWS] += dot_of(v, v);
          v = v * load_weight(norm_weight, part(s, k), p.norm);
        }
        EACH(r, TEAM_ROWS)
          EACH(i, P::access_reals) sums.at[m][r] = fma(w[k][r].v[i], v.v[i], sums.at[m][r]);
      }
    }
  }
}

// The whole team's sums. Those of vector m start at m * (R + 1).
template <int M, int R>
struct Products {
  float at[M * (R + 1) + REAL_WIDTH - 1]; // a `real` may start at any
};

// Sums over the team, and applies the norm's scale. The whole threadgroup must call it.
template <int M, int R>
INLINE Products<M, R> finished(thread const Partial<M, R>& sums,
                               constant Vectors& p,
                               Team team,
                               threadgroup float* scratch) {
  Products<M, R> y = {};
  EACH(m, M) sum_each<R + 1>(y.at + m * (R + 1), sums.at[m]);
  each_across_team<Plus, M*(R + 1)>(y.at, team, scratch);
  if (!p.normalise) return y;
  EACH(m, M) {
    const float scale = inverse_rms(y.at[m * (R + 1) + R], team.width, p.norm);
    EACH_SUM(r, R) y.at[m * (R + 1) + r] *= scale;
  }
  return y;
}

// A team's threads store its results in turn, as `real`s: up to `Rows` adjacent ones of each
// vector. Where those would not fill a CPU's register, they go one at a time.
template <int Rows>
struct Pieces {
  enum { size = Rows >= REAL_WIDTH ? REAL_WIDTH : 1, count = (Rows + size - 1) / size };
};

struct Piece {
  uint vector;
  uint row;
  uint size;
};

// It is of no use unless it starts at one of the `rows` that are left.
template <int Rows>
INLINE Piece piece_at(uint i, uint rows) {
  constexpr uint SIZE = Pieces<Rows>::size, COUNT = Pieces<Rows>::count;
  const uint row = i % COUNT * SIZE;
  return {i / COUNT, row, SIZE == 1 ? 1 : min(SIZE, min(rows, uint(Rows)) - row)};
}

// Every thread has all the products, so they share out the pieces, whose loads then wait together.
#define EACH_PIECE(i, M, Rows, team) \
  for (uint i = team.rank; i < M * Pieces<Rows>::count && team.width > 0; i += team.size)

// Those of a piece, `further` rows on. A GPU cannot index its registers, and so selects.
template <int M, int R>
INLINE real products_at(thread const Products<M, R>& y, Piece piece, uint further = 0) {
  const uint at = piece.vector * (R + 1) + piece.row + further;
  real chosen = splat(y.at[SIMD_WIDTH == 1 ? at : 0]);
  if (SIMD_WIDTH > 1) {
    EACH(j, M * R) chosen = at == uint(j + j / R) ? splat(y.at[j + j / R]) : chosen;
  } else if (R >= REAL_WIDTH) {
    EACH(i, REAL_WIDTH) set_element(chosen, i, y.at[at + i]);
  }
  return chosen;
}

template <typename T>
INLINE real load_piece(device const T* p, Piece piece, bool present) {
  if (!MASKS_ABSENT_LOADS && !present) return splat(0.0f);
  return read_real(p, 0, present ? piece.size : 0);
}

template <typename T>
INLINE void store_piece(device T* p, Piece piece, real x) {
  write_real(p, 0, piece.size, x);
}

INLINE real gate_times_up(real gate, real up, Gating g) {
  if (g.activation == ACTIVATION_SILU) return Silu::value(gate) * up;
  if (g.activation == ACTIVATION_CLAMPED_SILU)
    return clamped_silu(gate, g.clamp) * clamped_up(up, g.clamp);
  return (g.activation == ACTIVATION_GELU ? Gelu::value(gate) : GeluTanh::value(gate)) * up;
}

// Stores activation(gate) * up for the first `vectors`, given their products with the rows from
// `halves_of`.
template <int M, int R, typename Y>
INLINE void store_gated(
    Y y, Products<M, R> products, uint vectors, uint first, uint rows, Gating gating, Team team) {
  EACH_PIECE(i, M, R / 2, team) {
    const Piece piece = piece_at<R / 2>(i, rows - first);
    if (piece.vector >= vectors || first + piece.row >= rows) continue;
    const real gate = products_at(products, piece), up = products_at(products, piece, R / 2);
    store_piece(y + (int64_t(piece.vector) * rows + first + piece.row), piece,
                gate_times_up(gate, up, gating));
  }
}
