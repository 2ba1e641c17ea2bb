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

// Rows from `first` on. From `end` on the last repeats, and the caller drops that.
template <typename T>
INLINE WeightRows<T> rows_from(
    device const T* matrices, WeightLayout layout, int64_t expert, uint first, uint end) {
  matrices += expert * layout.expert;
  WeightRows<T> chosen;
  EACH(r, TEAM_ROWS) chosen.at[r] = matrices + min(first + r, end - 1) * layout.row;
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
  float at[M * (R + 1)];
};

// Sums over the team, and applies the norm's scale. The whole threadgroup must call it.
template <int M, int R>
INLINE Products<M, R> finished(thread const Partial<M, R>& sums,
                               constant Vectors& p,
                               Team team,
                               threadgroup float* scratch) {
  Products<M, R> y;
  EACH(m, M)
    EACH_SUM(i, R + 1) y.at[m * (R + 1) + i] = sum_of(sums.at[m][i]);
  each_across_team<Plus, M*(R + 1)>(y.at, team, scratch);
  if (!p.normalise) return y;
  EACH(m, M) {
    const float scale = inverse_rms(y.at[m * (R + 1) + R], team.width, p.norm);
    EACH_SUM(r, R) y.at[m * (R + 1) + r] *= scale;
  }
  return y;
}

// That of vector i / R and row i % R. A GPU cannot index its registers, and so selects.
template <int M, int R>
INLINE float product_at(thread const Products<M, R>& y, uint i) {
  if (SIMD_WIDTH == 1) return y.at[i + i / R];
  float chosen = y.at[0];
  EACH(j, M * R) chosen = i == uint(j) ? y.at[j + j / R] : chosen;
  return chosen;
}

INLINE float activated(float gate, uint activation) {
  const real x = splat(gate);
  if (activation == ACTIVATION_SILU) return first_of(Silu::value(x));
  return first_of(activation == ACTIVATION_GELU ? Gelu::value(x) : GeluTanh::value(x));
}

// Stores activation(gate) * up for the first `vectors`, given their products with the rows from
// `halves_of`. Every thread has all of those, so each stores one result.
template <int M, int R, typename Y>
INLINE void store_gated(
    Y y, Products<M, R> products, uint vectors, uint first, uint rows, uint activation, Team team) {
  constexpr uint HALF = R / 2;
  for (uint i = team.rank; i < M * HALF && team.width > 0; i += team.size) {
    const uint m = i / HALF, r = i % HALF;
    if (m >= vectors || first + r >= rows) continue;
    const float gate = product_at(products, m * R + r), up = product_at(products, m * R + HALF + r);
    store_one(y + (int64_t(m) * rows + first + r), activated(gate, activation) * up);
  }
}
