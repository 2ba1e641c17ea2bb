// Linear layers for a few tokens, fused with the norm before them and the residual or gate after
// them. Each has two kernels, of which the second is for more tokens. See projections.h.
#include "projections.h"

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
  threadgroup float scratch[MATVEC_SCRATCH(M, TEAM_ROWS)];
  const Team team = team_of(p.blocks, group, tid);
  const Block b = block_of(team, p);
  project<M>(rows_from(one_of(b, w0, w1, w2), b.matrix.layout, 0, b.first, b.end), x, norm_weight,
             epilogue(one_of(b, b0, b1, b2), residual, one_of(b, y0, y1, y2)), b, p, team, scratch);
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
  const Block b = block_of(team, p);
  project_tiled<G>(strip_rows(one_of(b, w0, w1, w2), b.matrix.layout, b.first, b.end, tid), x,
                   norm_weight, epilogue(one_of(b, b0, b1, b2), residual, one_of(b, y0, y1, y2)), b,
                   p, team, scratch);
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
  threadgroup float scratch[MATVEC_SCRATCH(M, TEAM_ROWS)];
  project_gated<M>(gate, up, x, norm_weight, y, p, team_of(p.blocks, group, tid), scratch);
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
  threadgroup float scratch[STRIP_SCRATCH(G)];
  project_gated_tiled<G>(gate, up, x, norm_weight, y, p, team_of(p.blocks, group, tid), scratch);
}

// variants: linear<M, T, W, T> for M in 1 2 3 4; T in floats; W in T float
// variants: linear<M, T, T, float> for M in 1 2 3 4; T in halves
// variants: gated_linear<M, T, W> for M in 1 2 3 4; T in floats; W in T float
// variants: tiled_linear<G, T, T, Y> for G in 1 4; T in halves; Y in T float
// variants: tiled_linear<1, T, float, T> for T in halves
// variants: tiled_gated_linear<G, T, T> for G in 1 4; T in halves
// variants: tiled_gated_linear<1, T, float> for T in halves
