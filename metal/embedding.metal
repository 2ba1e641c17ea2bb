// Looking up rows of a table.
#include "team.h"

#include "params/embedding.h"

INLINE bool in_table(int64_t id, constant EmbeddingParams& p) {
  return id >= 0 && id < p.vocabulary;
}

// Where the team's piece starts in the table's row for ids[i]. Row 0 stands in if there is none.
template <typename I>
INLINE int64_t
start_in_table(Team team, device const I* ids, uint64_t i, constant EmbeddingParams& p) {
  team.row = in_table(ids[i], p) ? ids[i] : 0;
  return start(team, p.table);
}

// y[i] = scale * table[ids[i]], or zeros for an id outside the table
template <typename T, typename I, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void embedding_gather(
    device const T* table [[buffer(0)]],
    device const I* ids [[buffer(1)]],
    device Y* y [[buffer(2)]],
    constant EmbeddingParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<T, Y>, MAP_ELEMENTS> P;
  const Team team = team_of(p.rows, group, tid);
  const bool found = in_table(ids[team.row], p);
  const float scale = found ? p.scale : 0.0f;
  const uint64_t next = team.row + 1 < p.rows.count ? team.row + 1 : team.row;
  device const T* row = table + start_in_table(team, ids, team.row, p);
  y += start(team, p.y);
  EACH_SLOT_WITH(s, team, P, gathering(table + start_in_table(team, ids, next, p), y)) {
    store(y, s, load_if(found, row, s) * scale);
  }
}

// d_table[id] = scale * the sum of dy[i] over the places i that hold id. The ids come sorted, each
// with its place, and the team of the first of equal ids sums them all. That takes no atomics, so
// every run gives the same bits.
template <typename T, typename I, typename Y>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void embedding_backward(
    device T* d_table [[buffer(0)]],
    device const I* ids [[buffer(1)]],
    device const int64_t* places [[buffer(2)]],
    device const Y* dy [[buffer(3)]],
    constant EmbeddingParams& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T, Y> P;
  const Team team = team_of(p.rows, group, tid);
  const I id = ids[team.row];
  if (!in_table(id, p) || (team.row > 0 && ids[team.row - 1] == id)) return;
  EACH_SLOT(s, team, P) {
    P sum = filled<P>(0.0f);
    for (uint64_t i = team.row; i < p.rows.count && ids[i] == id; ++i) {
      sum = sum + load(dy + places[i] * p.y.stride + team.column, s);
    }
    store(d_table + id * p.table.stride + team.column, s, sum * p.scale);
  }
}

// variants: embedding_gather<T, I, Y> for T in floats; I in int int64_t; Y in floats
// variants: embedding_backward<T, I, Y> for T in floats; I in int int64_t; Y in floats
