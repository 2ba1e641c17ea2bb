// Packed weights of the format F, which formats.h defines. Apart from `unpack`, each kernel gives
// its buffers to the body that its dense namesake has.
#include "packed.h"

#include "experts.h"
#include "projections.h"

#include "params/packed.h"

// y[i] = scale * the weights of row i, or of row ids[i]; zeros for an id outside the matrix. It
// rounds after each step, as the plain definition does.
template <typename F>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void unpack(
    device const uint* codes [[buffer(0)]],
    device const uchar* scales [[buffer(1)]],
    device const uchar* offsets [[buffer(2)]],
    device const float* factors [[buffer(3)]],
    device const int* ids [[buffer(4)]],
    device AnyFloat* y [[buffer(5)]],
    constant UnpackParams& p [[buffer(6)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  constexpr uint COLUMNS = 8 * REAL_WIDTH;
  const Team team = team_of(p.rows, group, tid);
  const int64_t id = p.id_bytes ? id_at(Ids{ids, p.id_bytes}, team.row) : int64_t(team.row);
  const bool found = !p.id_bytes || uint64_t(id) < p.height;
  const int64_t expert = found && uint64_t(id) >= p.height ? uint64_t(id) / p.height : 0;
  const PackedMatrices<F> w = {codes, scales, offsets, factors, p.packing};
  const PackedRows<F, 1> row = rows_at<1>(w, p.layout, expert, found ? id - expert * p.height : 0);
  const Results result = Results{y, p.y_kind} + team.row * p.rows.width;
  const uint width = uint(p.rows.width), end = uint(team.column) + team.width;
  const bool is_scaled = p.layout.factor_expert != ABSENT || p.id_bytes;

  Runs<F, 1, 8> runs;
  begin(runs, row);
  for (uint c = uint(team.column) + team.rank * COLUMNS; c < end; c += team.size * COLUMNS) {
    fetch(runs, row, c, width);
    widen_scales(runs, p.packing);
    const Codes<F, 8> run = codes_of(runs, 0);
    Values<8> v;
    EACH(i, 8) {
      v.v[i] = fma(code_at(run, i), 1.0f / unit_of<F>(i), -zero_of<F>(p.packing));
      v.v[i] *= scale_of(runs, 0, i);
      if (adds_offsets<F>(p.packing)) v.v[i] += offset_of(runs, 0, i);
    }
    if (is_scaled) v = found ? v * row.first[0].factor * p.scale : filled<Values<8>>(0.0f);
    store_values(result, c, width, by_column(v));
  }
}

template <typename F, int M>
[[max_total_threads_per_threadgroup(PACKED_TEAM_THREADS)]] kernel void packed_linear(
    device const AnyFloat* x [[buffer(0)]],
    device const AnyFloat* norm_weight [[buffer(1)]],
    device const AnyFloat* residual [[buffer(2)]],
    device const uint* codes0 [[buffer(3)]],
    device const uchar* scales0 [[buffer(4)]],
    device const uchar* offsets0 [[buffer(5)]],
    device const float* factors0 [[buffer(6)]],
    device const AnyFloat* b0 [[buffer(7)]],
    device AnyFloat* y0 [[buffer(8)]],
    device const uint* codes1 [[buffer(9)]],
    device const uchar* scales1 [[buffer(10)]],
    device const uchar* offsets1 [[buffer(11)]],
    device const float* factors1 [[buffer(12)]],
    device const AnyFloat* b1 [[buffer(13)]],
    device AnyFloat* y1 [[buffer(14)]],
    device const uint* codes2 [[buffer(15)]],
    device const uchar* scales2 [[buffer(16)]],
    device const uchar* offsets2 [[buffer(17)]],
    device const float* factors2 [[buffer(18)]],
    device const AnyFloat* b2 [[buffer(19)]],
    device AnyFloat* y2 [[buffer(20)]],
    constant LinearParams& p [[buffer(21)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[MATVEC_SCRATCH(M, PACKED_ROWS)];
  const Team team = team_of(p.blocks, group, tid);
  const Block b = block_of(team, p);
  const PackedMatrices<F> w = {one_of(b, codes0, codes1, codes2),
                               one_of(b, scales0, scales1, scales2),
                               one_of(b, offsets0, offsets1, offsets2),
                               one_of(b, factors0, factors1, factors2), p.types.packing};
  const auto e =
      epilogue(Floats{one_of(b, b0, b1, b2), p.types.x}, Floats{residual, p.types.residual},
               Results{one_of(b, y0, y1, y2), p.types.y});
  project<M>(rows_from(w, b.matrix.layout, 0, b.first, b.end), Floats{x, p.types.x},
             Floats{norm_weight, p.types.norm_weight}, e, b, p, team, scratch);
}

template <typename F, int G, typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void packed_tiled_linear(
    device const T* x [[buffer(0)]],
    device const T* norm_weight [[buffer(1)]],
    device const AnyFloat* residual [[buffer(2)]],
    device const uint* codes0 [[buffer(3)]],
    device const uchar* scales0 [[buffer(4)]],
    device const uchar* offsets0 [[buffer(5)]],
    device const float* factors0 [[buffer(6)]],
    device const T* b0 [[buffer(7)]],
    device AnyFloat* y0 [[buffer(8)]],
    device const uint* codes1 [[buffer(9)]],
    device const uchar* scales1 [[buffer(10)]],
    device const uchar* offsets1 [[buffer(11)]],
    device const float* factors1 [[buffer(12)]],
    device const T* b1 [[buffer(13)]],
    device AnyFloat* y1 [[buffer(14)]],
    device const uint* codes2 [[buffer(15)]],
    device const uchar* scales2 [[buffer(16)]],
    device const uchar* offsets2 [[buffer(17)]],
    device const float* factors2 [[buffer(18)]],
    device const T* b2 [[buffer(19)]],
    device AnyFloat* y2 [[buffer(20)]],
    constant LinearParams& p [[buffer(21)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[STRIP_SCRATCH(G)];
  const Team team = team_of(p.blocks, group, tid);
  const Block b = block_of(team, p);
  const PackedMatrices<F> w = {one_of(b, codes0, codes1, codes2),
                               one_of(b, scales0, scales1, scales2),
                               one_of(b, offsets0, offsets1, offsets2),
                               one_of(b, factors0, factors1, factors2), p.types.packing};
  const auto e = epilogue(one_of(b, b0, b1, b2), Floats{residual, p.types.residual},
                          Results{one_of(b, y0, y1, y2), p.types.y});
  project_tiled<G>(strip_rows(w, b.matrix.layout, b.first, b.end, tid), x, norm_weight, e, b, p,
                   team, scratch);
}

template <typename F, int M>
[[max_total_threads_per_threadgroup(PACKED_TEAM_THREADS)]] kernel void packed_gated_linear(
    device const AnyFloat* x [[buffer(0)]],
    device const AnyFloat* norm_weight [[buffer(1)]],
    device const uint* gate_codes [[buffer(2)]],
    device const uchar* gate_scales [[buffer(3)]],
    device const uchar* gate_offsets [[buffer(4)]],
    device const float* gate_factors [[buffer(5)]],
    device const uint* up_codes [[buffer(6)]],
    device const uchar* up_scales [[buffer(7)]],
    device const uchar* up_offsets [[buffer(8)]],
    device const float* up_factors [[buffer(9)]],
    device AnyFloat* y [[buffer(10)]],
    constant GatedLinearParams& p [[buffer(11)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[MATVEC_SCRATCH(M, PACKED_ROWS)];
  const PackedMatrices<F> gate = {gate_codes, gate_scales, gate_offsets, gate_factors,
                                  p.types.packing};
  const PackedMatrices<F> up = {up_codes, up_scales, up_offsets, up_factors, p.types.packing};
  project_gated<M>(gate, up, Floats{x, p.types.x}, Floats{norm_weight, p.types.norm_weight},
                   Results{y, p.types.y}, p, team_of(p.blocks, group, tid), scratch);
}

template <typename F, int G, typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void packed_tiled_gated_linear(
    device const T* x [[buffer(0)]],
    device const T* norm_weight [[buffer(1)]],
    device const uint* gate_codes [[buffer(2)]],
    device const uchar* gate_scales [[buffer(3)]],
    device const uchar* gate_offsets [[buffer(4)]],
    device const float* gate_factors [[buffer(5)]],
    device const uint* up_codes [[buffer(6)]],
    device const uchar* up_scales [[buffer(7)]],
    device const uchar* up_offsets [[buffer(8)]],
    device const float* up_factors [[buffer(9)]],
    device T* y [[buffer(10)]],
    constant GatedLinearParams& p [[buffer(11)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[STRIP_SCRATCH(G)];
  const PackedMatrices<F> gate = {gate_codes, gate_scales, gate_offsets, gate_factors,
                                  p.types.packing};
  const PackedMatrices<F> up = {up_codes, up_scales, up_offsets, up_factors, p.types.packing};
  project_gated_tiled<G>(gate, up, x, norm_weight, y, p, team_of(p.blocks, group, tid), scratch);
}

template <typename F>
[[max_total_threads_per_threadgroup(PACKED_TEAM_THREADS)]] kernel void packed_moe_gate_up(
    device const AnyFloat* x [[buffer(0)]],
    device const AnyFloat* norm_weight [[buffer(1)]],
    device const uint* codes [[buffer(2)]],
    device const uchar* scales [[buffer(3)]],
    device const uchar* offsets [[buffer(4)]],
    device const float* factors [[buffer(5)]],
    device const int* ids [[buffer(6)]],
    device AnyFloat* y [[buffer(7)]],
    device const AnyFloat* bias [[buffer(8)]],
    constant GateUpParams& p [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[MATVEC_SCRATCH(1, PACKED_ROWS)];
  const PackedMatrices<F> w = {codes, scales, offsets, factors, p.types.packing};
  experts_gate_up(w, Floats{x, p.types.x}, Floats{norm_weight, p.types.norm_weight},
                  Ids{ids, p.experts.id_bytes}, Results{y, p.types.y}, Floats{bias, p.types.x}, p,
                  team_of(p.blocks, group, tid), scratch);
}

template <typename F>
[[max_total_threads_per_threadgroup(PACKED_TEAM_THREADS)]] kernel void packed_moe_down(
    device const AnyFloat* hidden [[buffer(0)]],
    device const uint* codes [[buffer(1)]],
    device const uchar* scales [[buffer(2)]],
    device const uchar* offsets [[buffer(3)]],
    device const float* factors [[buffer(4)]],
    device const int* ids [[buffer(5)]],
    device const AnyFloat* weights [[buffer(6)]],
    device const AnyFloat* shared_hidden [[buffer(7)]],
    device const uint* shared_codes [[buffer(8)]],
    device const uchar* shared_scales [[buffer(9)]],
    device const uchar* shared_offsets [[buffer(10)]],
    device const float* shared_factors [[buffer(11)]],
    device const AnyFloat* shared_gate [[buffer(12)]],
    device const AnyFloat* residual [[buffer(13)]],
    device AnyFloat* y [[buffer(14)]],
    device const AnyFloat* bias [[buffer(15)]],
    constant DownParams& p [[buffer(16)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[MATVEC_SCRATCH(1, PACKED_ROWS)];
  const PackedMatrices<F> w = {codes, scales, offsets, factors, p.types.packing};
  const SharedExpert<PackedMatrices<F>, Floats> shared = {
      {shared_codes, shared_scales, shared_offsets, shared_factors, p.types.packing},
      {shared_hidden, p.types.x},
      shared_gate};
  experts_down(w, Floats{hidden, p.types.x}, Ids{ids, p.experts.id_bytes}, weights, shared,
               Floats{residual, p.types.residual}, Results{y, p.types.y}, Floats{bias, p.types.x},
               p, team_of(p.blocks, group, tid), scratch);
}

// The rarer formats take 1 or 4 tokens at a time, and no matrix tiles.
// variants: unpack<F> for F in Int1 Int2 Int3 Int4 Int4By16 Int5 Int6 Int8 Fp4 Iq4
// variants: packed_linear<F, M> for F in Int4 Int5 Int6 Int8 Fp4 Iq4; M in 1 2 4
// variants: packed_linear<F, M> for F in Int1 Int2 Int3 Int4By16; M in 1 4
// variants: packed_gated_linear<F, M> for F in Int4 Int5 Int6 Int8 Fp4 Iq4; M in 1 2 4
// variants: packed_gated_linear<F, M> for F in Int1 Int2 Int3 Int4By16; M in 1 4
// variants: packed_tiled_linear<F, G, T> for F in Int4 Int5 Int6 Int8 Fp4 Iq4; G in 1 4; T in halves
// variants: packed_tiled_gated_linear<F, G, T> for F in Int4 Int5 Int6 Int8 Fp4 Iq4; G in 1 4; T in halves
// variants: packed_moe_gate_up<F> for F in Int1 Int2 Int3 Int4 Int4By16 Int5 Int6 Int8 Fp4 Iq4
// variants: packed_moe_down<F> for F in Int1 Int2 Int3 Int4 Int4By16 Int5 Int6 Int8 Fp4 Iq4
