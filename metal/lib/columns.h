// Dense weights that are stored [inputs, outputs], as a policy of matvec.h. A team takes adjacent
// outputs, and each of its threads takes all of those for some of the inputs.
#pragma once
#include "typed.h"

#include "params/moe.h"

// Its layout's `row` is the stride from one input to the next.
template <typename T>
struct ByColumns {
  device const T* data;
};

// Two runs of adjacent outputs, of which `left` exist.
template <typename T>
struct WeightColumns {
  enum { count = COLUMN_OUTPUTS(SIMD_WIDTH) };
  device const T* at[2];
  uint left[2];
  int64_t stride;
  bool alternating; // between gate and up
};

// With a step of 2, it takes the outputs in between as well.
template <typename T>
INLINE WeightColumns<T> rows_from(
    ByColumns<T> w, WeightLayout layout, int64_t expert, uint first, uint end, uint step = 1) {
  constexpr uint HALF = WeightColumns<T>::count / 2;
  device const T* at = w.data + expert * layout.expert + first;
  const uint left = end + step - 1 - first;
  return {{at, at + HALF}, {left, left - min(left, HALF)}, layout.row, step == 2};
}

template <typename T>
INLINE WeightColumns<T> halves_of(WeightColumns<T> gate, WeightColumns<T> up) {
  if (!gate.alternating) gate.at[1] = up.at[0], gate.left[1] = up.left[0];
  return gate;
}

// Gives `sums`, which must be zeros, this thread's part of the products, as in matvec.h.
template <int R, typename T>
INLINE void add_products(thread Partial<1, R>& sums,
                         WeightColumns<T> w,
                         Floats x,
                         uint,
                         Floats norm_weight,
                         constant Vectors& p,
                         Team team) {
  typedef Pack<PackOf<T>::reals, R / 2 / PackOf<T>::access_size> P;
  constexpr int AT_ONCE = SIMD_WIDTH > 1 ? 2 : 1; // inputs, whose loads wait together
  P totals[2] = {filled<P>(0.0f), filled<P>(0.0f)};
  float squares = 0.0f;
  for (uint first = team.rank; first < team.width; first += AT_ONCE * team.size) {
    P weights[AT_ONCE][2];
    float v[AT_ONCE];
    EACH(j, AT_ONCE) {
      const uint i = first + j * team.size;
      const bool present = i < team.width;
      EACH(h, 2) {
        const Slot<P> s = {0, present ? w.left[h] : 0, 1, 0, true, P::accesses, false};
        weights[j][h] = load(w.at[h] + i * w.stride, s);
#if SIMD_WIDTH == 1 // the processor's own prefetcher does not follow so long a stride
        prefetch<R / 2 + 1>(w.at[h] + (i + 8) * w.stride);
#endif
      }
      const Piece one = {0, 0, 1};
      v[j] = first_of(load_piece(x + i, one, present));
      if (!p.normalise) continue;
      squares = first_of(fma(splat(v[j]), v[j], squares));
      v[j] *= first_of(load_piece(norm_weight + i, one, present)) + p.norm.weight_offset;
    }
    EACH(j, AT_ONCE)
      EACH(h, 2) totals[h] = mad(weights[j][h], v[j], totals[h]);
  }
  float all[R];
  EACH(i, R / REAL_WIDTH)
    EACH(lane, REAL_WIDTH)
      all[i * REAL_WIDTH + lane] = element(totals[i / P::reals].v[i % P::reals], lane);
  EACH_SUM(r, R)
    set_element(sums.at[0][r], 0, w.alternating ? all[r % (R / 2) * 2 + r / (R / 2)] : all[r]);
  set_element(sums.at[0][R], 0, squares);
}
