// Matrix-vector products: a team multiplies TEAM_ROWS rows of weights by M vectors.
#pragma once
#include "activations.h"
#include "norm.h"

#include "params/linear.h"

// A team's rows of a dense matrix. `add_products` reads weights only through `load_weights`, and
// gives `at` to its loop as a hint, so another format of weights needs just those two.
template <typename T, int N = TEAM_ROWS>
struct WeightRows {
  device const T* at[N];
};

template <typename P, typename T>
INLINE P load_weights(WeightRows<T> rows, int r, Slot<P> s) {
  return load(rows.at[r], s);
}

// Rows from `first` on. Past the matrix's end its last row repeats, and the caller drops that.
template <typename T>
INLINE WeightRows<T> rows_from(device const T* matrix, int64_t stride, uint first, uint rows) {
  WeightRows<T> chosen;
  EACH(r, TEAM_ROWS) chosen.at[r] = matrix + min(first + r, rows - 1) * stride;
  return chosen;
}

// For a gated activation: the first half of gate's rows, and then the same rows of up.
template <typename T, int N>
INLINE WeightRows<T, N> halves_of(WeightRows<T, N> gate, WeightRows<T, N> up) {
  EACH(r, N / 2) gate.at[N / 2 + r] = up.at[r];
  return gate;
}

// The numbers that a team sums for each vector: its product with each row, and its sum of squares.
#define SUMS (TEAM_ROWS + 1)
#define SQUARES TEAM_ROWS // the index of the last

// One thread's part of the sums.
template <int M>
struct Partial {
  real at[M][SUMS];
};

template <int M>
INLINE Partial<M> no_sums() {
  Partial<M> sums;
  EACH(m, M)
    EACH(i, SUMS) sums.at[m][i] = splat(0.0f);
  return sums;
}

// Adds this thread's part of the products. A norm's weight is applied here, and its scale to the
// finished sums, so that nothing has to wait for the sum of squares. Only `vectors` of the M need
// exist: the last then repeats, and the caller drops those results.
template <int M, typename Weights, typename T, typename W>
INLINE void add_products(thread Partial<M>& sums,
                         Weights rows,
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
        EACH(r, TEAM_ROWS) w[j][r] = load_weights(rows, r, part(s, j));
      }
      EACH(m, M) {
        PackOf<T> v = load(x + min(uint(m), vectors - 1) * p.stride, part(s, k));
        if (p.normalise) {
          sums.at[m][SQUARES] += dot_of(v, v);
          v = v * load_weight(norm_weight, part(s, k), p.norm);
        }
        EACH(r, TEAM_ROWS)
          EACH(i, P::access_reals) sums.at[m][r] = fma(w[k][r].v[i], v.v[i], sums.at[m][r]);
      }
    }
  }
}

// The whole team's sums. Those of vector m start at m * SUMS.
template <int M>
struct Products {
  float at[M * SUMS];
};

// Sums over the team, and applies the norm's scale. The whole threadgroup must call it.
template <int M>
INLINE Products<M> finished(Partial<M> sums,
                            constant Vectors& p,
                            Team team,
                            threadgroup float* scratch) {
  Products<M> y;
  EACH(i, M * SUMS) y.at[i] = sum_of(sums.at[i / SUMS][i % SUMS]);
  each_across_team<Plus, M * SUMS>(y.at, team, scratch);
  if (!p.normalise) return y;
  EACH(m, M) {
    const float scale = inverse_rms(y.at[m * SUMS + SQUARES], team.width, p.norm);
    EACH(r, TEAM_ROWS) y.at[m * SUMS + r] *= scale;
  }
  return y;
}

INLINE float activated(float gate, uint activation) {
  const real x = splat(gate);
  if (activation == ACTIVATION_SILU) return first_of(Silu::value(x));
  return first_of(activation == ACTIVATION_GELU ? Gelu::value(x) : GeluTanh::value(x));
}

// Stores activation(gate) * up, given one vector's products with the rows from `halves_of`.
template <typename T>
INLINE void store_gated(
    device T* y, thread const float* products, uint first, uint rows, uint activation) {
  EACH(r, TEAM_ROWS / 2) {
    const float value = activated(products[r], activation) * products[TEAM_ROWS / 2 + r];
    if (first + r < rows) store_one(y + first + r, value);
  }
}
