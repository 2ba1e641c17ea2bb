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

#define WHOLE_BLOCK 16

// A CPU's own prefetcher loses track of several short rows. So with each whole block a team asks
// for as many weights from further on. Two streams are faster than one, if they are pages apart.
template <typename T>
INLINE void prefetch_weights(WeightRows<T> rows, uint width, uint block) {
  constexpr uint distance = 2048, page = 4096 / sizeof(T), each = TEAM_ROWS / 2 * WHOLE_BLOCK;
  const bool one_stream = width < page && rows.at[2] == rows.at[0] + 2 * width;
  const uint pace = one_stream ? TEAM_ROWS : TEAM_ROWS / 2;
  const uint ahead = TEAM_ROWS * width + distance + pace * block;
  prefetch_block<each>(rows.at[0] + ahead);
  prefetch_block<each>((one_stream ? rows.at[0] + each : rows.at[2]) + ahead);
}

template <int M, int K, typename T, typename W>
INLINE void add_block(thread Partial<M>& sums,
                      WeightRows<T> rows,
                      device const T* x,
                      uint vectors,
                      device const W* norm_weight,
                      constant Vectors& p,
                      Team team,
                      uint block) {
  typedef PackOf<T> P;
  P w[K][TEAM_ROWS];
  EACH(k, K)
    EACH(r, TEAM_ROWS) w[k][r] = load<P>(rows.at[r], ordered_slot<P>(team, block, k));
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
  EACH_WHOLE_BLOCK(block, team, WHOLE_BLOCK) {
    prefetch_weights(rows, team.width, block);
    EACH(i, WHOLE_BLOCK / P::size) {
      add_block<M, 1>(sums, rows, x, vectors, norm_weight, p, endless(team), block + i * P::size);
    }
  }
  EACH_REST_BLOCK(block, team, WHOLE_BLOCK, P, K) {
    add_block<M, K>(sums, rows, x, vectors, norm_weight, p, team, block);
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
