// Linear layers for a few tokens, fused with the norm before them and the residual or gate after
// them. Each has two kernels. In the first, a team takes TEAM_ROWS rows of weights, and multiplies
// them by M tokens at a time. In the second, for more tokens, a threadgroup takes up to STRIP_ROWS
// rows, and multiplies them by G groups of tokens on matrix tiles.
#include "strips.h"

// A block's rows of one of the matrices, from `first` to before `end`, and where its results go.
template <typename T, typename Y>
struct Block {
  device const T* weights;
  device const T* bias;
  device Y* y;
  WeightMatrix matrix;
  uint first;
  uint end;
};

template <typename Pointer>
INLINE Pointer one_of(uint i, Pointer a, Pointer b, Pointer c) {
  return i == 0 ? a : i == 1 ? b : c;
}

template <typename T, typename Y>
INLINE Block<T, Y> block_of(Team team,
                            constant LinearParams& p,
                            device const T* w0,
                            device const T* b0,
                            device Y* y0,
                            device const T* w1,
                            device const T* b1,
                            device Y* y1,
                            device const T* w2,
                            device const T* b2,
                            device Y* y2) {
  const uint block = uint(team.row);
  const uint i = block >= p.matrices[2].first_block ? 2
      : block >= p.matrices[1].first_block          ? 1
                                                    : 0;
  const WeightMatrix matrix = p.matrices[i];
  const uint first = (block - matrix.first_block) * p.block_rows;
  return {one_of(i, w0, w1, w2),
          one_of(i, b0, b1, b2),
          one_of(i, y0, y1, y2),
          matrix,
          first,
          min(first + p.block_rows, matrix.rows)};
}

// The bias plus the residual.
template <typename T, typename Y>
INLINE float added_to(
    Block<T, Y> block, device const Y* residual, constant LinearParams& p, uint token, uint row) {
  return load_one(block.bias + row, block.matrix.has_bias) +
      load_one(residual + token * p.residual.stride + row, is_given(p.residual));
}

template <typename T, typename Y>
INLINE void store_result(Block<T, Y> block, uint token, uint row, float value) {
  store_one(block.y + uint64_t(token) * block.matrix.rows + row, value);
}

// y[i] = norm(x) weights[i]^T + biases[i] + residual, for up to three matrices
template <int M, typename T, typename W, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void linear(
    device const T* x [[buffer(0)]],
    device const W* norm_weight [[buffer(1)]],
    device const Y* residual [[buffer(2)]],
    device const T* w0 [[buffer(3)]],
    device const T* b0 [[buffer(4)]],
    device Y* y0 [[buffer(5)]],
    device const T* w1 [[buffer(6)]],
    device const T* b1 [[buffer(7)]],
    device Y* y1 [[buffer(8)]],
    device const T* w2 [[buffer(9)]],
    device const T* b2 [[buffer(10)]],
    device Y* y2 [[buffer(11)]],
    constant LinearParams& p [[buffer(12)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[M * SUMS * SCRATCH_FLOATS];
  const Team team = team_of(p.blocks, group, tid);
  const Block<T, Y> block = block_of(team, p, w0, b0, y0, w1, b1, y1, w2, b2, y2);
  const WeightRows<T> rows = rows_from(block.weights, block.matrix.stride, block.first, block.end);

  for (uint token = 0; token < p.x.count; token += M) {
    // All threads must have read the last tokens' sums before the scratch is written again.
    if (token > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    Partial<M> sums = no_sums<M>();
    add_products(sums, rows, x + token * p.x.stride, p.x.count - token, norm_weight, p.x, team);
    const Products<M> products = finished(sums, p.x, team, scratch);
    // Every thread has all the products, so they take turns to store them.
    EACH(m, M)
      EACH(r, TEAM_ROWS) {
        const uint t = token + m, row = block.first + r;
        const bool mine = team.rank == uint(m * TEAM_ROWS + r) % team.size && team.width > 0;
        if (!mine || t >= p.x.count || row >= block.end) continue;
        const float added = added_to(block, residual, p, t, row);
        store_result(block, t, row, products.at[m * SUMS + r] + added);
      }
  }
}

template <int G, typename T, typename W, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void tiled_linear(
    device const T* x [[buffer(0)]],
    device const W* norm_weight [[buffer(1)]],
    device const Y* residual [[buffer(2)]],
    device const T* w0 [[buffer(3)]],
    device const T* b0 [[buffer(4)]],
    device Y* y0 [[buffer(5)]],
    device const T* w1 [[buffer(6)]],
    device const T* b1 [[buffer(7)]],
    device Y* y1 [[buffer(8)]],
    device const T* w2 [[buffer(9)]],
    device const T* b2 [[buffer(10)]],
    device Y* y2 [[buffer(11)]],
    constant LinearParams& p [[buffer(12)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[STRIP_SCRATCH(G)];
  const Team team = team_of(p.blocks, group, tid);
  const Block<T, Y> block = block_of(team, p, w0, b0, y0, w1, b1, y1, w2, b2, y2);
  const auto rows = strip_rows(block.weights, block.matrix.stride, block.first, block.end, tid);
  multiply_strips<G>(scratch, rows, x, norm_weight, p.x, team);

  // Adjacent threads take adjacent rows. All loads come before any store, so they wait together.
  constexpr int OWN = G * GROUP_TOKENS * STRIP_ROWS / STRIP_THREADS;
  float added[OWN];
  IN_TILE(i, OWN) {
    const uint at = i * STRIP_THREADS + tid, token = at / STRIP_ROWS, r = at % STRIP_ROWS;
    added[i] = added_to(block, residual, p, min(token, p.x.count - 1),
                        min(block.first + r, block.end - 1));
  }
  IN_TILE(i, OWN) {
    const uint at = i * STRIP_THREADS + tid, token = at / STRIP_ROWS, r = at % STRIP_ROWS;
    if (token >= p.x.count || block.first + r >= block.end) continue;
    store_result(block, token, block.first + r, product_at<G>(scratch, token, r) + added[i]);
  }
}

// y = activation(norm(x) gate^T) * (norm(x) up^T)
template <int M, typename T, typename W>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void gated_linear(
    device const T* x [[buffer(0)]],
    device const W* norm_weight [[buffer(1)]],
    device const T* gate [[buffer(2)]],
    device const T* up [[buffer(3)]],
    device T* y [[buffer(4)]],
    constant GatedLinearParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[M * SUMS * SCRATCH_FLOATS];
  const Team team = team_of(p.blocks, group, tid);
  const uint first = uint(team.row) * (TEAM_ROWS / 2);
  const WeightRows<T> rows = halves_of(rows_from(gate, p.gate.stride, first, p.rows),
                                       rows_from(up, p.up.stride, first, p.rows));
  for (uint token = 0; token < p.x.count; token += M) {
    // All threads must have read the last tokens' sums before the scratch is written again.
    if (token > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    Partial<M> sums = no_sums<M>();
    add_products(sums, rows, x + token * p.x.stride, p.x.count - token, norm_weight, p.x, team);
    const Products<M> products = finished(sums, p.x, team, scratch);
    EACH(m, M) {
      if (!is_leader(team) || token + m >= p.x.count) continue;
      store_gated(y + uint64_t(token + m) * p.rows, products.at + m * SUMS, first, p.rows,
                  p.activation);
    }
  }
}

template <int G, typename T, typename W>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void tiled_gated_linear(
    device const T* x [[buffer(0)]],
    device const W* norm_weight [[buffer(1)]],
    device const T* gate [[buffer(2)]],
    device const T* up [[buffer(3)]],
    device T* y [[buffer(4)]],
    constant GatedLinearParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  constexpr uint HALF = STRIP_ROWS / 2;
  threadgroup float scratch[STRIP_SCRATCH(G)];
  const Team team = team_of(p.blocks, group, tid);
  const uint first = uint(team.row) * p.block_rows, end = min(first + p.block_rows, p.rows);
  const auto rows = halves_of(strip_rows(gate, p.gate.stride, first, end, tid),
                              strip_rows(up, p.up.stride, first, end, tid));
  multiply_strips<G>(scratch, rows, x, norm_weight, p.x, team);

  for (uint at = tid; at < p.x.count * HALF; at += STRIP_THREADS) {
    const uint token = at / HALF, r = at % HALF;
    const float value = activated(product_at<G>(scratch, token, r), p.activation) *
        product_at<G>(scratch, token, HALF + r);
    if (first + r < end) store_one(y + uint64_t(token) * p.rows + first + r, value);
  }
}

// variants: linear<M, T, W, T> for M in 1 2 3 4; T in floats; W in T float
// variants: linear<M, T, T, float> for M in 1 2 3 4; T in halves
// variants: gated_linear<M, T, W> for M in 1 2 3 4; T in floats; W in T float
// variants: tiled_linear<G, T, T, Y> for G in 1 4; T in halves; Y in T float
// variants: tiled_linear<1, T, float, T> for T in halves
// variants: tiled_gated_linear<G, T, T> for G in 1 4; T in halves
// variants: tiled_gated_linear<1, T, float> for T in halves
