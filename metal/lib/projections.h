// The bodies of the linear kernels, for dense and packed weights alike. In `project` and
// `project_gated`, a team multiplies its rows of weights by M tokens at a time. In their tiled
// forms, a threadgroup multiplies up to STRIP_ROWS rows by G groups of tokens on matrix tiles.
//
// An operand is a pointer, or one of typed.h.
#pragma once
#include "strips.h"

// A block's rows of one of the matrices, from `first` to before `end`.
struct Block {
  uint index; // of the matrix
  WeightMatrix matrix;
  uint first;
  uint end;
};

INLINE Block block_of(Team team, constant LinearParams& p) {
  const uint block = uint(team.row);
  const uint i = block >= p.matrices[2].first_block ? 2
      : block >= p.matrices[1].first_block          ? 1
                                                    : 0;
  const WeightMatrix matrix = p.matrices[i];
  const uint first = (block - matrix.first_block) * p.block_rows;
  return {i, matrix, first, min(first + p.block_rows, matrix.rows)};
}

template <typename Pointer>
INLINE Pointer one_of(Block block, Pointer a, Pointer b, Pointer c) {
  return block.index == 0 ? a : block.index == 1 ? b : c;
}

// What is added to a block's products, and where they go.
template <typename Bias, typename Residual, typename Y>
struct Epilogue {
  Bias bias;
  Residual residual;
  Y y;
};

template <typename Bias, typename Residual, typename Y>
INLINE Epilogue<Bias, Residual, Y> epilogue(Bias bias, Residual residual, Y y) {
  return {bias, residual, y};
}

template <typename E>
INLINE real
added_to(Block block, E e, constant LinearParams& p, uint token, uint row, Piece piece) {
  return load_piece(e.bias + row, piece, block.matrix.has_bias) +
      load_piece(e.residual + (token * p.residual.stride + row), piece, is_given(p.residual));
}

template <typename E>
INLINE void store_result(Block block, E e, uint token, uint row, Piece piece, real value) {
  store_piece(e.y + (int64_t(token) * block.matrix.rows + row), piece, value);
}

// The host gives a kernel for one token at a time only one. Without a loop over tokens, the
// compiler keeps nothing for the epilogue in registers while it multiplies.
template <int M>
INLINE uint token_count(constant Vectors& x) {
  return M == 1 ? 1 : x.count;
}

// y = norm(x) rows^T + bias + residual
template <int M, typename Weights, typename X, typename W, typename E>
INLINE void project(thread const Weights& rows,
                    X x,
                    W norm_weight,
                    E e,
                    Block block,
                    constant LinearParams& p,
                    Team team,
                    threadgroup float* scratch) {
  constexpr int R = Weights::count;
  for (uint token = 0; token < token_count<M>(p.x); token += M) {
    // All threads must have read the last tokens' sums before the scratch is written again.
    if (token > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    Partial<M, R> sums = no_sums<M, R>();
    add_products(sums, rows, x + token * p.x.stride, p.x.count - token, norm_weight, p.x, team);
    const Products<M, R> products = finished(sums, p.x, team, scratch);
    EACH_PIECE(i, M, R, team) {
      const Piece piece = piece_at<R>(i, block.end - block.first);
      const uint t = token + piece.vector, row = block.first + piece.row;
      if (t >= p.x.count || row >= block.end) continue;
      const real added = added_to(block, e, p, t, row, piece);
      store_result(block, e, t, row, piece, products_at(products, piece) + added);
    }
  }
}

template <int G, typename Weights, typename T, typename W, typename E>
INLINE void project_tiled(thread const Weights& rows,
                          device const T* x,
                          device const W* norm_weight,
                          E e,
                          Block block,
                          constant LinearParams& p,
                          Team team,
                          threadgroup float* scratch) {
  multiply_strips<G>(scratch, rows, x, norm_weight, p.x, team);

  // Adjacent threads take adjacent rows. All loads come before any store, so they wait together.
  constexpr int OWN = G * GROUP_TOKENS * STRIP_ROWS / STRIP_THREADS;
  const Piece one = {0, 0, 1};
  float added[OWN];
  IN_TILE(i, OWN) {
    const uint at = i * STRIP_THREADS + team.tid, token = at / STRIP_ROWS, r = at % STRIP_ROWS;
    added[i] = first_of(
        added_to(block, e, p, min(token, p.x.count - 1), min(block.first + r, block.end - 1), one));
  }
  IN_TILE(i, OWN) {
    const uint at = i * STRIP_THREADS + team.tid, token = at / STRIP_ROWS, r = at % STRIP_ROWS;
    if (token >= p.x.count || block.first + r >= block.end) continue;
    store_result(block, e, token, block.first + r, one,
                 splat(product_at<G>(scratch, token, r) + added[i]));
  }
}

// y = activation(norm(x) gate^T) * (norm(x) up^T)
template <int M, typename Matrices, typename X, typename W, typename Y>
INLINE void project_gated(Matrices gate,
                          Matrices up,
                          X x,
                          W norm_weight,
                          Y y,
                          constant GatedLinearParams& p,
                          Team team,
                          threadgroup float* scratch) {
  constexpr int R = decltype(rows_from(gate, p.gate, 0, 0, 0))::count;
  const uint first = uint(team.row) * (R / 2);
  const auto rows =
      halves_of(rows_from(gate, p.gate, 0, first, p.rows), rows_from(up, p.up, 0, first, p.rows));
  for (uint token = 0; token < token_count<M>(p.x); token += M) {
    // All threads must have read the last tokens' sums before the scratch is written again.
    if (token > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    Partial<M, R> sums = no_sums<M, R>();
    add_products(sums, rows, x + token * p.x.stride, p.x.count - token, norm_weight, p.x, team);
    store_gated(y + int64_t(token) * p.rows, finished(sums, p.x, team, scratch), p.x.count - token,
                first, p.rows, p.gating, team);
  }
}

template <int G, typename Matrices, typename T, typename W>
INLINE void project_gated_tiled(Matrices gate,
                                Matrices up,
                                device const T* x,
                                device const W* norm_weight,
                                device T* y,
                                constant GatedLinearParams& p,
                                Team team,
                                threadgroup float* scratch) {
  constexpr uint HALF = STRIP_ROWS / 2;
  const uint first = uint(team.row) * p.block_rows, end = min(first + p.block_rows, p.rows);
  const auto rows = halves_of(strip_rows(gate, p.gate, first, end, team.tid),
                              strip_rows(up, p.up, first, end, team.tid));
  multiply_strips<G>(scratch, rows, x, norm_weight, p.x, team);

  for (uint at = team.tid; at < p.x.count * HALF; at += STRIP_THREADS) {
    const uint token = at / HALF, r = at % HALF;
    const real gate = splat(product_at<G>(scratch, token, r));
    const real up = splat(product_at<G>(scratch, token, HALF + r));
    const float value = first_of(gate_times_up(gate, up, p.gating));
    if (first + r < end) store_one(y + uint64_t(token) * p.rows + first + r, value);
  }
}
