// An online softmax over rows of values, in base 2, for attention with one query.
//
// A crew is the adjacent lanes that hold one row of D channels between them; on a CPU it is the one
// thread. Each crew of a threadgroup mixes rows of its own, TURN_ROWS at a time, and at the end the
// crews' mixtures are merged.
#pragma once
#include "maths.h"
#include "tile.h"

#include "params/decode.h"

// The rows of a crew's turn, and the `real`s that their scores fill.
#define TURN_ROWS (SIMD_WIDTH == 1 ? 32 : 4)
#define TURN_REALS (TURN_ROWS / REAL_WIDTH)

// A loop over a turn's rows, when `left` rows remain. A GPU's has no branch, and takes them all.
#define EACH_ROW(j, left) IN_TILE(j, SIMD_WIDTH > 1 ? TURN_ROWS : min(left, TURN_ROWS))

template <typename T, int D>
struct Crews {
  typedef T Element;
  typedef PackOf<T> P;
  enum {
    threads = SIMD_WIDTH == 1 ? 1 : DECODE_THREADS,
    lanes = D / P::access_size < SIMD_WIDTH ? D / P::access_size : SIMD_WIDTH,
    count = threads / lanes,
    accesses = D / (lanes * P::access_size),      // of a lane, for one row
    shared = (accesses * P::reals + 2) * threads, // the `real`s of every crew's mixture
  };
};

// This thread's slot for access `a` of a row.
template <typename C>
INLINE Slot<typename C::P> crew_slot(int a, uint width, uint tid, bool whole = false) {
  const uint column = a * C::lanes * C::P::access_size;
  return {column, width, C::lanes, tid % C::lanes, ALIGNED != 0, 1, whole};
}

// An inner loop over the accesses `a` of a row. A CPU first takes those that are `whole`, without
// bounds checks, and then the row's end. A GPU's are all masked.
#define EACH_PART(a, whole, C, width)                           \
  UNROLL for (int whole = SIMD_WIDTH == 1; whole >= 0; --whole) \
      EACH_PART_OF_PASS(a, whole, C, width)
#define EACH_PART_OF_PASS(a, whole, C, width) \
  IN_TILE(a, parts_end<C>(whole, width))      \
    if (SIMD_WIDTH > 1 || whole || uint(a) == width / REAL_WIDTH)

template <typename C>
INLINE uint parts_end(bool whole, uint width) {
  if (SIMD_WIDTH > 1) return C::accesses;
  return whole ? width / REAL_WIDTH : width % REAL_WIDTH ? width / REAL_WIDTH + 1 : 0;
}

// A thread's part of one row.
template <typename C>
struct Channels {
  typename C::P at[C::accesses];
};

template <typename C, typename T>
INLINE void load_row(thread Channels<C>& x, device const T* row, uint width, uint tid) {
  IN_TILE(a, C::accesses) x.at[a] = load(row, crew_slot<C>(a, width, tid));
}

// A row of a turn. A GPU loads it ahead, so that all of the turn's loads wait together. A CPU has
// too few registers for that, and loads each part where it is used.
template <typename C>
struct Fetched {
  device const typename C::Element* row;
  Channels<C> ahead;
};

template <typename C, typename T>
INLINE void fetch(thread Fetched<C>& x, device const T* row, uint width, uint tid) {
  x.row = row;
  if (SIMD_WIDTH > 1) load_row(x.ahead, row, width, tid);
}

template <typename C>
INLINE typename C::P part(thread const Fetched<C>& x, int a, bool whole, uint width) {
  return SIMD_WIDTH > 1 ? x.ahead.at[a] : load(x.row, crew_slot<C>(a, width, 0, whole));
}

// Whether this thread's SIMD group has no row in a turn of `rows`. Skipping such a turn after its
// loads also keeps them together: without that branch, NVIDIA's compiler saves registers by
// starting some only when others have arrived.
template <typename C>
INLINE bool is_idle(uint rows, uint tid) {
  return tid / SIMD_WIDTH * (SIMD_WIDTH / C::lanes) * TURN_ROWS >= rows;
}

// One number for each row of a turn.
struct ByRow {
  real at[TURN_REALS];
};
INLINE thread float& of_row(thread ByRow& x, int row) {
  return reinterpret_cast<thread float*>(x.at)[row];
}

// A row's weight is 2^(score - top).
template <typename C>
struct Mixture {
  float top;       // the largest score
  real total;      // of the weights, for `sum_of`
  Channels<C> sum; // of weight * row
};

template <typename C>
INLINE void clear(thread Mixture<C>& m) {
  m.top = LOWEST;
  m.total = splat(0.0f);
  IN_TILE(a, C::accesses) m.sum.at[a] = filled<typename C::P>(0.0f);
}

// Adds one turn's rows to H mixtures, each by scores of its own. Rows from `left` on get no weight.
// A row that is itself a weighted sum counts for the total of its weights, and any other for 1.
template <int H, typename C>
INLINE void add_turn(thread Mixture<C>* m,
                     thread ByRow* scores,
                     thread const Fetched<C>* rows,
                     ByRow counts,
                     int left,
                     uint width) {
  ByRow weights[H];
  float rescale[H];
  EACH(h, H) {
    real tops = splat(m[h].top);
    IN_TILE(i, TURN_REALS) {
      const real row = counting_from(float(i * REAL_WIDTH));
      scores[h].at[i] = row < float(left) ? scores[h].at[i] : splat(-INFINITY);
      tops = max(tops, scores[h].at[i]);
    }
    const float top = max_of(tops);
    rescale[h] = first_of(power_of_two(splat(m[h].top - top)));
    m[h].top = top;
    m[h].total *= rescale[h];
    IN_TILE(i, TURN_REALS) {
      weights[h].at[i] = power_of_two(scores[h].at[i] - top);
      m[h].total += weights[h].at[i] * counts.at[i];
    }
  }
  EACH_PART(a, whole, C, width) {
    typename C::P sum[H];
    EACH(h, H) sum[h] = m[h].sum.at[a] * rescale[h];
    EACH_ROW(j, left) {
      const typename C::P row = part(rows[j], a, whole, width);
      EACH(h, H) sum[h] = mad(row, of_row(weights[h], j), sum[h]);
    }
    EACH(h, H) m[h].sum.at[a] = sum[h];
  }
}

// Leaves this thread's mixture in C::shared `real`s, for `merge` to read after a barrier.
template <typename C>
INLINE void publish(threadgroup real* shared, thread const Mixture<C>& m, uint tid) {
  shared[tid] = splat(m.top);
  shared[C::threads + tid] = m.total;
  IN_TILE(a, C::accesses) {
    EACH(i, C::P::reals) shared[(2 + a * C::P::reals + i) * C::threads + tid] = m.sum.at[a].v[i];
  }
}

// Makes `m`, which is clear, the mixture of all the crews' rows.
template <typename C>
INLINE void merge(thread Mixture<C>& m, threadgroup const real* shared, uint tid) {
  shared += tid % C::lanes;
  EACH(crew, C::count) m.top = max(m.top, first_of(shared[crew * C::lanes]));
  EACH(crew, C::count) {
    threadgroup const real* theirs = shared + crew * C::lanes;
    const real weight = power_of_two(theirs[0] - m.top);
    m.total = fma(theirs[C::threads], weight, m.total);
    IN_TILE(a, C::accesses) {
      EACH(i, C::P::reals) {
        const real sum = theirs[(2 + a * C::P::reals + i) * C::threads];
        m.sum.at[a].v[i] = fma(sum, weight, m.sum.at[a].v[i]);
      }
    }
  }
}

// Stores the weighted mean, or zeros if there were no rows. `sink` is one more logit, in base e,
// whose row is zero.
template <typename C, typename T>
INLINE void store_mean(device T* y, thread const Mixture<C>& m, float sink, uint width, uint tid) {
  const float total = sum_of(m.total);
  const real with_sink = total + power_of_two(splat(sink * LOG2_E - m.top));
  const float factor = total == 0.0f ? 0.0f : first_of(reciprocal(with_sink));
  IN_TILE(a, C::accesses) store(y, crew_slot<C>(a, width, tid), m.sum.at[a] * factor);
}
