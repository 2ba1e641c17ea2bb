// Looking up rows of a table.
#include "index.h"
#include "team.h"

#include "params/embedding.h"

// y[i] = scale * table[ids[i]], or zeros for an id outside the table
template <typename T, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void embedding_gather(
    device const T* table [[buffer(0)]],
    device const int* ids [[buffer(1)]],
    device Y* y [[buffer(2)]],
    constant EmbeddingParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T, Y> P;
  constexpr int K = in_flight<P>(MAP_ELEMENTS);
  const Team team = team_of(p.map.rows, group, tid);
  const int64_t id = load_index(ids, team.row, p.wide_ids);
  const bool found = id >= 0 && id < p.vocabulary;
  const float scale = found ? p.scale : 0.0f;
  Team source = team;
  source.row = found ? id : 0;
  source.width = found ? team.width : 0;
  // A CPU asks for the next id's row meanwhile, which its own prefetcher cannot guess.
  Team next = source;
  if (SIMD_WIDTH == 1 && team.row + 1 < p.map.rows.count) {
    const int64_t next_id = load_index(ids, team.row + 1, p.wide_ids);
    if (next_id >= 0 && next_id < p.vocabulary) next.row = next_id;
  }
  device const T* ahead = table + start(next, p.map.stride[0]);
  table += start(source, p.map.stride[0]);
  y += start(team, p.map.rows.width);
  EACH_BLOCK(block, team, P, K) {
    prefetch(ahead + block);
    prefetch(y + block + WRITE_AHEAD);
    P xs[K];
    EACH(k, K) xs[k] = load<P>(table, slot<P>(source, block, k));
    EACH(k, K) store(y, slot<P>(team, block, k), xs[k] * scale);
  }
}

// d_table[id] = scale * the sum of dy[i] where ids[i] is id. The ids come sorted, with the place
// that each had, and the team at the start of a run sums it: no atomics, so the bits repeat.
template <typename T, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void embedding_backward(
    device const Y* dy [[buffer(0)]],
    device const int* ids [[buffer(1)]],
    device const int64_t* places [[buffer(2)]],
    device T* d_table [[buffer(3)]],
    constant EmbeddingParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T, Y> P;
  const Team team = team_of(p.map.rows, group, tid);
  const int64_t id = load_index(ids, team.row, p.wide_ids);
  if (id < 0 || id >= p.vocabulary) return;
  if (team.row > 0 && load_index(ids, team.row - 1, p.wide_ids) == id) return;
  EACH_BLOCK(block, team, P, 1) {
    const Slot s = slot<P>(team, block, 0);
    P sum = filled<P>(0.0f);
    for (uint64_t i = team.row; i < p.map.rows.count && load_index(ids, i, p.wide_ids) == id; ++i) {
      sum = sum + load<P>(dy + places[i] * p.map.stride[0] + team.column, s);
    }
    store(d_table + id * p.map.rows.width + team.column, s, sum * p.scale);
  }
}

// variants: embedding_gather<T, Y> for T in floats; Y in floats
// variants: embedding_backward<T, Y> for T in floats; Y in floats
