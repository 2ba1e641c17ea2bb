// Linear layers for a few tokens, fused with the norm before them and the residual or gate after
// them. A team takes TEAM_ROWS rows of weights, and multiplies them by M tokens at a time.
#include "matvec.h"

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
  const uint block = uint(team.row);
  const uint i = block >= p.matrices[2].first_block ? 2
      : block >= p.matrices[1].first_block          ? 1
                                                    : 0;
  constant WeightMatrix& matrix = p.matrices[i];
  const uint first = (block - matrix.first_block) * TEAM_ROWS;
  device const T* weights = i == 0 ? w0 : i == 1 ? w1 : w2;
  const WeightRows<T> rows = rows_from(weights, matrix.stride, first, matrix.rows);
  device const T* bias = i == 0 ? b0 : i == 1 ? b1 : b2;
  device Y* y = i == 0 ? y0 : i == 1 ? y1 : y2;

  for (uint token = 0; token < p.x.count; token += M) {
    // All threads must have read the last tokens' sums before the scratch is written again.
    if (token > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    Partial<M> sums = no_sums<M>();
    add_products(sums, rows, x + token * p.x.stride, p.x.count - token, norm_weight, p.x, team);
    const Products<M> products = finished(sums, p.x, team, scratch);
    // Every thread has all the products, so they take turns to store them.
    EACH(m, M)
      EACH(r, TEAM_ROWS) {
        const uint t = token + m, row = first + r;
        const bool mine = team.rank == uint(m * TEAM_ROWS + r) % team.size && team.width > 0;
        if (!mine || t >= p.x.count || row >= matrix.rows) continue;
        const float added = load_one(bias + row, matrix.has_bias) +
            load_one(residual + t * p.residual.stride + row, is_given(p.residual));
        store_one(y + uint64_t(t) * matrix.rows + row, products.at[m * SUMS + r] + added);
      }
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

// variants: linear<M, T, W, T> for M in 1 2 3 4; T in floats; W in T float
// variants: linear<M, T, T, float> for M in 1 2 3 4; T in halves
// variants: gated_linear<M, T, W> for M in 1 2 3 4; T in floats; W in T float
