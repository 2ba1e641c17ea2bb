// Attention with an online softmax, in memory linear in the tokens. D is the head size, rounded up.
#include "heads.h"
#include "scores.h"

// Subtracts from each row of y its part along the same token's row of v.
template <int D, typename T>
INLINE void exclude_own_value(
    thread Tile<D>& y, Source<T> values, uint first, uint lane, float eps) {
  Tile<D> v;
  load_tile(v, values, first, lane);
  EACH(set, ROW_SETS) {
    real along = splat(0.0f), square = splat(0.0f);
    IN_TILE(j, Tile<D>::own) {
      along = fma(y.v[set][j], v.v[set][j], along);
      square = fma(v.v[set][j], v.v[set][j], square);
    }
    const real share = share_along(across_row<Plus>(along), across_row<Plus>(square), eps);
    IN_TILE(j, Tile<D>::own) y.v[set][j] = fma(-share, v.v[set][j], y.v[set][j]);
  }
}

// y = softmax(scale * q k^T + mask) v. Each SIMD group takes TILE_ROWS queries through the keys
// that its threadgroup may see. A head's sink is one more score, which has no value.
// `statistics` gets each query's largest score, and the reciprocal of its sum.
template <typename T, int D, int Size>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void attention(
    device const T* q [[buffer(0)]],
    device const T* k [[buffer(1)]],
    device const T* v [[buffer(2)]],
    device T* y [[buffer(3)]],
    device const AnyMask* mask [[buffer(4)]],
    device float* statistics [[buffer(5)]],
    device const AnyFloat* sinks [[buffer(6)]],
    constant AttentionParams& p [[buffer(7)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Stage<T, D, Size> S;
  typedef Tile<S::rows> Scores;
  threadgroup Staged<T> key_stage[S::size];
  threadgroup Staged<T> value_stage[S::size];
  group += p.first_group;
  const uint head = group / p.blocks % p.heads, batch = group / p.blocks / p.heads;
  // The last queries start first, since with a causal mask they have the most keys.
  const uint group_rows = p.threads / SIMD_WIDTH * TILE_ROWS;
  const uint group_first = (p.blocks - 1 - group % p.blocks) * group_rows;
  const uint first = group_first + tid / SIMD_WIDTH * TILE_ROWS, lane = tid % SIMD_WIDTH;
  const Source<T> queries = {q + offset_of(p.q, batch, head, 0), p.q.token, p.queries, p.width};
  const Source<T> keys = {k + offset_of(p.k, batch, head / p.sharing, 0), p.k.token, p.keys,
                          p.width};
  const Source<T> values = {v + offset_of(p.v, batch, head / p.sharing, 0), p.v.token, p.keys,
                            p.width};
  const Reach reach = reach_of<true>(group_first, group_rows, p);
  const uint begin = reach.begin, end = reach.end;

  if (begin < end) start_stage<S, D>(key_stage, keys, begin, tid);
  Tile<D> sum;
  load_tile(sum, queries, first, lane);
  const LeftOperand<T, D> query = as_operand<T>(sum);
  clear(sum);
  real largest[ROW_SETS], total[ROW_SETS];
  const real sink = splat(row_scalar(sinks, p.sinks, head) * LOG2_E);
  EACH(set, ROW_SETS) {
    largest[set] = max(splat(LOWEST), sink);
    total[set] = tile_column(lane, 0) == 0 ? power_of_two(sink - largest[set]) : splat(0.0f);
  }

  // The values are copied while the keys are multiplied, and the next keys while the values are.
  for (uint column = begin; column < end; column += S::rows) {
    await_stage();
    start_stage<S, D>(value_stage, values, column, tid);
    Scores s;
    clear(s);
    add_product<true, S::stride>(s, query, key_stage, lane);
    await_stage();
    if (column + S::rows < end) start_stage<S, D>(key_stage, keys, column + S::rows, tid);

    scale_scores(s, p);
    mask_scores<true, T>(s, mask, batch, head, Corner{first, column, lane}, p);
    EACH(set, ROW_SETS) {
      real top = largest[set], recent = splat(0.0f);
      IN_TILE(j, Scores::own) top = max(top, s.v[set][j]);
      top = across_row<Larger>(top);
      IN_TILE(j, Scores::own) recent += s.v[set][j] = power_of_two(s.v[set][j] - top);
      const real shrink = power_of_two(largest[set] - top);
      IN_TILE(j, Tile<D>::own) sum.v[set][j] *= shrink;
      total[set] = fma(total[set], shrink, recent);
      largest[set] = top;
    }
    add_product<false, S::stride>(sum, as_operand<T>(s), value_stage, lane);
  }

  statistics += p.plane ? (uint64_t(batch) * p.heads + head) * p.queries : 0;
  EACH(set, ROW_SETS) {
    const real all = across_row<Plus>(total[set]);
    const real inverse = all == 0.0f ? all : 1.0f / all; // a fully masked row is zero
    IN_TILE(j, Tile<D>::own) sum.v[set][j] *= inverse;
    const uint row = first + tile_row(lane, set),
               rows = p.plane && tile_column(lane, 0) == 0 ? p.queries : 0;
    store_rows(statistics, 1, row, rows, largest[set]);
    store_rows(statistics + p.plane, 1, row, rows, inverse);
  }
  if (p.exclusive) exclude_own_value(sum, values, first, lane, p.eps);
  store_tile(y + offset_of(p.y, batch, head, 0), p.y.token, queries, sum, first, lane);
}

// For each query the backward pass is given its largest score, the reciprocal of its softmax's sum,
// and <dy, y>.
#define STATISTICS 3
// The n-th of those, for the query of a tile's element.
#define KNOWN(n) (ByQuery ? of_rows[set][n] : splat(of_columns[n * S::rows + tile_column(lane, j)]))

// With P the softmax, dS = P * (dy v^T - <dy, y>) times the slope of any cap, one of:
// dq = scale * dS k, dk = scale * dS^T q, dv = P^T dy. `Of` says which. A launch shares out the
// rows of its result, so it needs no atomics and every run gives the same bits; and it has one
// accumulator, which fits in registers.
template <int Of, typename T, int D>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void attention_backward(
    device const T* q [[buffer(0)]],
    device const T* k [[buffer(1)]],
    device const T* v [[buffer(2)]],
    device const T* dy [[buffer(3)]],
    device const AnyMask* mask [[buffer(4)]],
    device const float* statistics [[buffer(5)]],
    device T* result [[buffer(6)]],
    constant AttentionParams& p [[buffer(7)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  constexpr bool ByQuery = Of == PASS_Q;
  typedef Stage<T, D, BACKWARD_SIZE, 64> S;
  typedef Tile<S::rows> Scores;
  threadgroup Staged<T> early_stage[S::size];
  threadgroup Staged<T> late_stage[S::size];
  threadgroup float of_columns[STATISTICS * S::rows];
  group += p.first_group;
  const uint own_heads = ByQuery ? p.heads : p.heads / p.sharing;
  const uint own_head = group / p.blocks % own_heads, batch = group / p.blocks / own_heads;
  const uint first_head = ByQuery ? own_head : own_head * p.sharing,
             key_head = first_head / p.sharing;
  const uint group_rows = p.threads / SIMD_WIDTH * TILE_ROWS;
  const uint group_first =
      (ByQuery ? p.blocks - 1 - group % p.blocks : group % p.blocks) * group_rows;
  const uint first = group_first + tid / SIMD_WIDTH * TILE_ROWS, lane = tid % SIMD_WIDTH;
  const Source<T> queries = {q + offset_of(p.q, batch, first_head, 0), p.q.token, p.queries,
                             p.width};
  const Source<T> grads = {dy + offset_of(p.y, batch, first_head, 0), p.y.token, p.queries,
                           p.width};
  const Source<T> keys = {k + offset_of(p.k, batch, key_head, 0), p.k.token, p.keys, p.width};
  const Source<T> values = {v + offset_of(p.v, batch, key_head, 0), p.v.token, p.keys, p.width};
  const Reach reach = reach_of<ByQuery>(group_first, group_rows, p);
  const uint begin = reach.begin, end = reach.end;

  Tile<D> sum;
  load_tile(sum, ByQuery ? queries : keys, first, lane);
  const LeftOperand<T, D> for_scores = as_operand<T>(sum);
  if (Of != PASS_V) load_tile(sum, ByQuery ? grads : values, first, lane);
  const LeftOperand<T, D> for_slopes = as_operand<T>(sum);
  clear(sum);

  for (uint i = 0; i < (ByQuery ? 1 : p.sharing) && begin < end; ++i) {
    // Each turn stages two matrices: `early` for the first product, and `late` for the others.
    Source<T> early = Of == PASS_Q ? values : Of == PASS_K ? grads : queries;
    Source<T> late = Of == PASS_Q ? keys : Of == PASS_K ? queries : grads;
    early.data += i * (Of == PASS_K ? p.y.head : p.q.head);
    late.data += i * (Of == PASS_K ? p.q.head : p.y.head);
    device const float* known =
        statistics + (uint64_t(batch) * p.heads + first_head + i) * p.queries;
    real of_rows[ROW_SETS][STATISTICS];
    EACH(set, ROW_SETS)
      EACH(n, STATISTICS) {
        of_rows[set][n] =
            read_real(known + n * p.plane, first + tile_row(lane, set), ByQuery ? p.queries : 0);
      }
    start_stage<S, D>(early_stage, early, begin, tid);
    for (uint column = begin; column < end; column += S::rows) {
      await_stage();
      start_stage<S, D>(late_stage, late, column, tid);
      for (uint c = tid; !ByQuery && c < uint(S::rows); c += p.threads) {
        EACH(n, STATISTICS) {
          of_columns[n * S::rows + c] = column + c < end ? known[n * p.plane + column + c] : 0.0f;
        }
      }
      Scores s, slopes;
      clear(s);
      clear(slopes);
      if (Of == PASS_V) add_product<true, S::stride>(s, for_scores, early_stage, lane);
      if (Of != PASS_V) add_product<true, S::stride>(slopes, for_slopes, early_stage, lane);
      await_stage();
      if (column + S::rows < end) start_stage<S, D>(early_stage, early, column + S::rows, tid);

      if (Of != PASS_V) add_product<true, S::stride>(s, for_scores, late_stage, lane);
      scale_scores(s, p);
      if (Of != PASS_V) {
        EACH_ELEMENT(set, j, Scores) slopes.v[set][j] -= KNOWN(2);
      }
      if (Of != PASS_V && p.capped) {
        const float to_tanh = LN_2 / p.cap;
        EACH_ELEMENT(set, j, Scores)
          slopes.v[set][j] *= maths::one_minus_square(s.v[set][j] * to_tanh);
      }
      mask_scores<ByQuery, T>(s, mask, batch, first_head + i, Corner{first, column, lane}, p);
      EACH_ELEMENT(set, j, Scores) {
        const real weight = power_of_two(s.v[set][j] - KNOWN(0)) * KNOWN(1);
        s.v[set][j] = Of == PASS_V ? weight : weight * slopes.v[set][j];
      }
      add_product<false, S::stride>(sum, as_operand<T>(s), late_stage, lane);
    }
  }
  EACH_ELEMENT(set, j, Tile<D>) sum.v[set][j] *= Of == PASS_V ? 1.0f : p.scale;
  result += offset_of(p.result, batch, own_head, 0);
  store_tile(result, p.result.token, ByQuery ? queries : keys, sum, first, lane);
}

// dots = <dy, y> for each query, which `attention_backward` needs.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void head_dots(
    device const T* dy [[buffer(0)]],
    device const T* y [[buffer(1)]],
    device float* dots [[buffer(2)]],
    constant HeadDotsParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  threadgroup float scratch[SCRATCH_FLOATS];
  const Team team = summing(team_of(p.grid.rows, group, tid));
  const HeadRow at = head_row(team, p.grid);
  dy += offset_of(p.dy, at);
  y += offset_of(p.y, at);
  LongSum sum = empty_sum();
  EACH_SLOT(s, team, P) add_dot(sum, load(dy, s), load(y, s), s);
  const float dot = team_sum(sum, team, scratch);
  if (is_leader(team)) dots[index_of(at, p.grid)] = dot;
}

// variants: attention<T, D, Size> for T in floats; D in 64 128 256; Size in 1 2
// variants: attention_backward<Of, T, D> for Of in PASS_Q PASS_K PASS_V; T in floats; D in 64 128 256
// variants: head_dots<T> for T in floats
