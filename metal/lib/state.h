// Some columns of the gated delta rule's state, held from one token to the next: in a GPU's
// registers, or a CPU's cache. The lanes of a *crew* share the rows of the same columns.
// The vectors that the state meets are staged in threadgroup memory, as floats.
#pragma once
#include "maths.h"
#include "tile.h"

#include "params/delta.h"

// D rows. On a GPU a thread has C columns, and a threadgroup has Columns.
template <int D, int C, int Columns>
struct State {
  enum {
    rows = D,
    lanes = SIMD_WIDTH > 1 ? D / LANE_STATE_ROWS : 1,
    // Between a crew's lanes. Adjacent lanes then read the same staged floats, which is quicker.
    spacing = SIMD_WIDTH / lanes,
    quads = D / 4 / lanes, // a lane's rows come four at a time
    own_columns = SIMD_WIDTH > 1 ? C : CPU_STATE_COLUMNS,
    columns = SIMD_WIDTH > 1 ? Columns : CPU_STATE_COLUMNS,
    threads = columns / own_columns * lanes,
  };
  typedef Pack<(SIMD_WIDTH > 1 ? C : 1), (SIMD_WIDTH > 1 ? 1 : own_columns / REAL_WIDTH)> Row;
  Row at[quads * 4];
};

// Where a thread's part of a state lies.
struct Seat {
  uint lane;    // in its crew
  uint within;  // its first column in the threadgroup's
  uint column;  // and in the state
  uint rows;    // of the state
  uint columns; //
};

template <typename S>
INLINE Seat seat_of(uint block, uint tid, uint rows, uint columns) {
  const uint within = (tid / SIMD_WIDTH * S::spacing + tid % S::spacing) * S::own_columns;
  return {tid % SIMD_WIDTH / S::spacing, within, block * S::columns + within, rows, columns};
}

// A pack at this column, in a row that ends at `end`.
template <typename P>
INLINE Slot<P> slot_at(uint column, uint end) {
  return {column, end, 1, 0, true, P::accesses, false};
}

// The thread's columns, of which only one lane of a crew stores.
template <typename S>
INLINE Slot<typename S::Row> stored_slot(Seat seat, bool wanted) {
  return slot_at<typename S::Row>(seat.column, wanted && seat.lane == 0 ? seat.columns : 0);
}

// `i` counts the thread's rows, and `row` the state's. A CPU leaves out those past the last quad.
#define EACH_STATE_ROW(i, row, S, seat)                                              \
  IN_TILE(i##_quad, (SIMD_WIDTH > 1 ? S::quads : (seat.rows + 3) / 4))               \
    EACH(i##_next, 4)                                                                \
      for (uint i = 4 * i##_quad + i##_next,                                         \
                row = i + 4 * (i##_quad * (S::lanes - 1) + seat.lane), i##_once = 1; \
           i##_once; i##_once = 0)

// Zeros, unless the matrix is `present`.
template <typename S>
INLINE void load_state(thread S& state, device const float* matrix, bool present, Seat seat) {
  EACH_STATE_ROW(i, row, S, seat) {
    const uint end = present && row < seat.rows ? seat.columns : 0;
    state.at[i] =
        load(matrix + uint64_t(row) * seat.columns, slot_at<typename S::Row>(seat.column, end));
  }
}

template <typename S>
INLINE void load_transposed(thread S& state, device const float* matrix, uint stride, Seat seat) {
  EACH_STATE_ROW(i, row, S, seat) {
    IN_TILE(j, S::Row::reals) {
      const uint column = seat.column + j * REAL_WIDTH;
      state.at[i].v[j] =
          load_rows(matrix + row, stride, column, row < seat.rows ? seat.columns : 0);
    }
  }
}

template <typename S>
INLINE void store_state(device float* matrix, thread const S& state, Seat seat) {
  EACH_STATE_ROW(i, row, S, seat) {
    const uint end = row < seat.rows ? seat.columns : 0;
    store(matrix + uint64_t(row) * seat.columns, slot_at<typename S::Row>(seat.column, end),
          state.at[i]);
  }
}

INLINE float staged_at(threadgroup const real* vector, uint i) {
  return reinterpret_cast<threadgroup const float*>(vector)[i];
}

template <typename P>
INLINE void stage(threadgroup real* vector, uint column, P p) {
  EACH(i, P::reals) vector[column / REAL_WIDTH + i] = p.v[i];
}

template <typename P>
INLINE P staged(threadgroup const real* vector, uint column) {
  P p;
  EACH(i, P::reals) p.v[i] = vector[column / REAL_WIDTH + i];
  return p;
}

// A place in a stage of several tokens' vectors.
struct Spot {
  uint token;
  uint column;
};

template <typename P, int Width>
INLINE Spot spot_of(uint i) {
  constexpr uint ACROSS = Width / P::access_size;
  return {i / ACROSS, i % ACROSS * P::access_size};
}

// The turns in which Threads threads take the packs of Tokens vectors of Width elements.
template <typename P>
constexpr int turns_for(int tokens, int width, int threads) {
  return (tokens * width / P::access_size + threads - 1) / threads;
}

// `at` is the thread's spot, and `at##_turn` counts the turns.
#define EACH_SPOT(at, P, Tokens, Width, Threads, tid)                      \
  IN_TILE(at##_turn, turns_for<P>(Tokens, Width, Threads))                 \
    for (Spot at = spot_of<P, Width>(at##_turn * Threads + tid % Threads); \
         at.token < uint(Tokens); at.token = Tokens)

template <typename S, typename X>
INLINE X across_crew(X x) {
  UNROLL for (int distance = S::spacing; distance < SIMD_WIDTH; distance *= 2) {
    x += simd_shuffle_xor(x, ushort(distance));
  }
  return x;
}

// One pass over the state. First products[n] = state^T left_n, for N adjacent staged vectors, in
// every lane of the crew. Then, unless M is 0, state = decay * state + the sum of right_m
// rows[m]^T.
template <int N, int M, typename S>
INLINE void multiply_and_update(thread typename S::Row* products,
                                threadgroup const real* left,
                                thread S& state,
                                float decay,
                                threadgroup const real* right,
                                thread const typename S::Row* rows,
                                Seat seat) {
  EACH(n, N) products[n] = filled<typename S::Row>(0.0f);
  EACH_STATE_ROW(i, row, S, seat) {
    typename S::Row x = state.at[i];
    EACH(n, N) products[n] = mad(x, staged_at(left, n * S::rows + row), products[n]);
    x = x * decay;
    EACH(m, M) x = mad(rows[m], staged_at(right, m * S::rows + row), x);
    if (M > 0) state.at[i] = x;
  }
  EACH(n, N)
    EACH(j, S::Row::reals) products[n].v[j] = across_crew<S>(products[n].v[j]);
}

// The two halves of that, for an update that depends on the products.
template <int N, typename S>
INLINE void multiply(thread typename S::Row* products,
                     thread S& state,
                     threadgroup const real* w,
                     Seat seat) {
  multiply_and_update<N, 0>(products, w, state, 1.0f, w, products, seat);
}
template <int M, typename S>
INLINE void update(thread S& state,
                   float decay,
                   threadgroup const real* w,
                   thread const typename S::Row* rows,
                   Seat seat) {
  typename S::Row none;
  multiply_and_update<0, M>(&none, w, state, decay, w, rows, seat);
}

// What normalises k, and what normalises and scales q, from their sums of squares.
INLINE float key_scale(float squares) {
  return precise::rsqrt(squares + 1e-6f);
}
INLINE float query_scale(float squares, uint width) {
  return key_scale(squares) * precise::rsqrt(float(width));
}
