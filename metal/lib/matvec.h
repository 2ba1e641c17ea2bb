// Matrix-vector products: a team multiplies TEAM_ROWS rows of weights by M vectors.
#pragma once
#include "activations.h"
#include "norm.h"

#include "params/linear.h"

template <typename T>
struct WeightRows {
  device const T* at[TEAM_ROWS];
};

// Rows from `first` on. Past the matrix's end its last row repeats, and the caller drops that.
template <typename T>
INLINE WeightRows<T> rows_from(device const T* matrix, int64_t stride, uint first, uint rows) {
  WeightRows<T> chosen;
  EACH(r, TEAM_ROWS) chosen.at[r] = matrix + min(first + r, rows - 1) * stride;
  return chosen;
}

// Half of the rows from each of two matrices, for a gated activation.
template <typename T>
INLINE WeightRows<T> halves_of(WeightRows<T> gate, WeightRows<T> up) {
  EACH(r, TEAM_ROWS / 2) gate.at[TEAM_ROWS / 2 + r] = up.at[r];
  return gate;
}

// A CPU's own prefetcher loses track of several short rows. So a team asks, in the order of
// memory, for the weights that lie this many elements past its next block of rows.
#define PREFETCH_DISTANCE 2048

// For each vector: its product with each row, and then its sum of squares.
#define SUMS (TEAM_ROWS + 1)

template <int M>
struct Partial {
  real at[M * SUMS];
};

template <int M>
INLINE Partial<M> no_sums() {
  Partial<M> sums;
  EACH(i, M * SUMS) sums.at[i] = splat(0.0f);
  return sums;
}

// Adds this thread's share. A norm's weight is applied here, and its scale to the finished sums,
// so that nothing has to wait for the sum of squares. `vectors` is how many of the M exist.
template <int M, typename T, typename W>
INLINE void add_products(thread Partial<M>& sums,
                         WeightRows<T> rows,
                         device const T* x,
                         uint vectors,
                         device const W* norm_weight,
                         constant Vectors& p,
                         Team team) {
  typedef PackOf<T> P;
  constexpr int K = M > 1 ? 1 : in_flight<P>(16);
  const bool adjacent = rows.at[2] == rows.at[0] + 2 * team.width;
  const uint pace = adjacent ? TEAM_ROWS : TEAM_ROWS / 2;
  EACH_BLOCK(block, team, P, K) {
    P w[K][TEAM_ROWS];
    EACH(k, K)
      EACH(r, TEAM_ROWS) w[k][r] = load<P>(rows.at[r], ordered_slot<P>(team, block, k));
    EACH(i, sizeof(T) / 2) {
      const uint ahead = TEAM_ROWS * team.width + PREFETCH_DISTANCE + pace * block + i * P::size;
      prefetch(rows.at[0] + ahead);
      prefetch((adjacent ? rows.at[0] + 2 * P::size : rows.at[2]) + ahead);
    }
    EACH(k, K) {
      const Slot s = ordered_slot<P>(team, block, k);
      EACH(m, M) {
        P v = load<P>(x + min(uint(m), vectors - 1) * p.stride, s);
        if (p.normalise) {
          sums.at[m * SUMS + TEAM_ROWS] = add_dot(sums.at[m * SUMS + TEAM_ROWS], v, v);
          v = v * load_weight<P>(norm_weight, s, p.norm);
        }
        EACH(r, TEAM_ROWS)
          EACH(i, P::reals) {
            sums.at[m * SUMS + r] = fma(w[k][r].v[i], v.v[i], sums.at[m * SUMS + r]);
          }
      }
    }
  }
}

template <int M>
struct Products {
  float at[M * SUMS];
};

// The whole group must call it, as for `each_across_team`.
template <int M>
INLINE Products<M> finished(Partial<M> sums,
                            constant Vectors& p,
                            Team team,
                            threadgroup float* scratch) {
  Products<M> y;
  EACH(i, M * SUMS) y.at[i] = sum_of(sums.at[i]);
  each_across_team<Plus, M * SUMS>(y.at, team, scratch);
  if (!p.normalise) return y;
  EACH(m, M) {
    const float scale = inverse_rms(y.at[m * SUMS + TEAM_ROWS], team.width, p.norm);
    EACH(r, TEAM_ROWS) y.at[m * SUMS + r] *= scale;
  }
  return y;
}

INLINE float activated(float gate, uint activation) {
  const real x = splat(gate);
  if (activation == ACTIVATION_SILU) return first_of(Silu::value(x));
  return first_of(activation == ACTIVATION_GELU ? Gelu::value(x) : GeluTanh::value(x));
}

// Stores activation(gate) * up for one vector's products with `halves_of` two matrices.
template <typename T>
INLINE void store_gated(
    device T* y, thread const float* products, uint first, uint rows, uint activation) {
  EACH(r, TEAM_ROWS / 2) {
    const float value = activated(products[r], activation) * products[TEAM_ROWS / 2 + r];
    if (first + r < rows) store_one(y + first + r, value);
  }
}
