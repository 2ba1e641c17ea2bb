// Attention scores of one tile. They are multiplied by log2(e), so that the softmax can use exp2.
#pragma once
#include "maths.h"
#include "tile.h"

#include "params/attention.h"

// The element type of a mask of bool, float or the inputs' type; `mask_kind` says which. A template
// argument would triple the variants of the kernels that take longest to compile.
typedef uchar AnyMask;

// A tile's first row and column. Its rows are queries if `ByQuery`, and otherwise keys.
struct Corner {
  uint row;
  uint column;
  uint lane;
};

INLINE float mask_term(device const uchar* mask, bool present) {
  return present && *mask == 0 ? -INFINITY : 0.0f;
}

// The lowest finite numbers stay finite, so that a row of them attends evenly, as in torch.
template <typename M>
INLINE float mask_term(device const M* mask, bool present) {
  const float term = load_one(mask, present);
  return term < -1e30f && term > -INFINITY ? -1e30f : term * LOG2_E;
}

template <bool ByQuery, int C, typename M>
INLINE void add_mask(thread Tile<C>& s,
                     device const M* mask,
                     Corner at,
                     constant AttentionParams& p) {
  const int64_t row_stride = ByQuery ? p.mask.token : p.mask_key_stride;
  const int64_t column_stride = ByQuery ? p.mask_key_stride : p.mask.token;
  const uint rows = ByQuery ? p.queries : p.keys, columns = ByQuery ? p.keys : p.queries;
  EACH(set, ROW_SETS) {
    const uint row = at.row + tile_row(at.lane, set);
    uint column = at.column + tile_column(at.lane, 0);
    // A running pointer: given an index, the compiler keeps every element's offset in a register.
    device const M* own = mask + row * row_stride + column * column_stride;
    IN_TILE(j, Tile<C>::own) {
      real term = splat(0.0f);
      IN_TILE(i, REAL_WIDTH) {
        set_element(term, i, mask_term(own + i * row_stride, row + i < rows && column < columns));
      }
      s.v[set][j] = term == -INFINITY ? term : s.v[set][j] + term;
      const uint step = tile_column(0, j + 1) - tile_column(0, j);
      column += step;
      own += step * column_stride;
    }
  }
}

// Turns products into scores.
template <int C>
INLINE void scale_scores(thread Tile<C>& s, constant AttentionParams& p) {
  if (p.capped) {
    EACH_ELEMENT(set, j, Tile<C>) s.v[set][j] = maths::tanh(s.v[set][j] * p.cap_scale);
  }
  const float scale = (p.capped ? p.cap : p.scale) * LOG2_E;
  EACH_ELEMENT(set, j, Tile<C>) s.v[set][j] *= scale;
}

// The columns that some of a threadgroup's rows may attend to, or be attended to by.
struct Reach {
  uint begin;
  uint end;
};

template <bool ByQuery>
INLINE Reach reach_of(uint first, uint rows, constant AttentionParams& p) {
  const uint before = ByQuery ? p.behind : p.ahead, after = ByQuery ? p.ahead : p.behind;
  return {first - min(first, before), min(ByQuery ? p.keys : p.queries, first + rows + after)};
}

// Adds the mask. A score that may not be attended to becomes minus infinity.
template <bool ByQuery, typename T, int C>
INLINE void mask_scores(thread Tile<C>& s,
                        device const AnyMask* mask,
                        uint batch,
                        uint head,
                        Corner at,
                        constant AttentionParams& p) {
  if (p.mask_kind != MASK_NONE) {
    const int64_t offset = offset_of(p.mask, batch, head, 0);
    if (p.mask_kind == MASK_BOOL) {
      add_mask<ByQuery>(s, mask + offset, at, p);
    } else if (p.mask_kind == MASK_FLOAT) {
      add_mask<ByQuery>(s, reinterpret_cast<device const float*>(mask) + offset, at, p);
    } else {
      add_mask<ByQuery>(s, reinterpret_cast<device const T*>(mask) + offset, at, p);
    }
  }

  const uint columns = ByQuery ? p.keys : p.queries;
  const uint before = ByQuery ? p.behind : p.ahead, after = ByQuery ? p.ahead : p.behind;
  const uint last = at.column + C - 1;
  if (last < columns && last <= at.row + after && at.row + TILE_ROWS - 1 <= at.column + before)
    return;
  const uint own = at.column + tile_column(at.lane, 0);
  EACH(set, ROW_SETS) {
    // The row's first and last column, counted from this thread's first.
    const uint row = at.row + tile_row(at.lane, set);
    const real low = counting_from(float(int(row - before - own)));
    const real high =
        min(counting_from(float(int(row + after - own))), splat(float(int(columns - 1 - own))));
    IN_TILE(j, Tile<C>::own) {
      const float column = float(tile_column(0, j));
      s.v[set][j] = (column < low) | (column > high) ? splat(-INFINITY) : s.v[set][j];
    }
  }
}
