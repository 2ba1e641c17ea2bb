// Decoding over a cache of keys and values. The cache is a ring: token t lies in slot t % capacity.
// Its length is on the device, and no value of it leads outside the buffers.
#include "mixture.h"
#include "rotation.h"

// The optional norm and the rotation of each head of q and k. k and v go into their token's slot.
template <bool Interleaved, typename T, typename W, typename C>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void rope_into_cache(
    device const T* q [[buffer(0)]],
    device const T* k [[buffer(1)]],
    device T* q_out [[buffer(2)]],
    device T* keys [[buffer(3)]],
    device const C* cosines [[buffer(4)]],
    device const C* sines [[buffer(5)]],
    device const W* q_weight [[buffer(6)]],
    device const W* k_weight [[buffer(7)]],
    device const T* v [[buffer(8)]],
    device T* values [[buffer(9)]],
    device const int64_t* lengths [[buffer(10)]],
    constant CacheWriteParams& p [[buffer(11)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T, C> P;
  threadgroup float scratch[SCRATCH_FLOATS];
  constant RopeParams& r = p.rope;
  const Team team = team_of(r.rows, group, tid);
  const HeadIndex at = head_index(team, r);
  const int64_t length = lengths[at.batch * p.lengths.stride];
  const bool is_q = at.head < r.q_heads, is_v = at.head >= r.q_heads + p.key_heads;
  const uint head = at.head - (is_q ? 0 : r.q_heads) - (is_v ? p.key_heads : 0);
  device const T* x = is_q ? q + offset_of(r.q.input, at.batch, head, at.token)
      : is_v               ? v + offset_of(p.v.input, at.batch, head, at.token)
                           : k + offset_of(r.k.input, at.batch, head, at.token);
  const Head<T, W, C> source = {x, is_q ? q_weight : k_weight, cosines + offset_of(r.cos, at),
                                sines + offset_of(r.sin, at), is_v};
  // Before the length is used, so that a GPU waits for memory only once.
  const uint ahead = SIMD_WIDTH > 1 ? r.pairs : 0;
  const Halves<P> first =
      load_halves<Interleaved>(source, first_slot<P>(with_width(team, ahead)), r);

  // Two capacities make up for a negative remainder, and for the tokens.
  const uint end = uint(length % int64_t(p.capacity)) + 2 * p.capacity;
  const uint slot = (end - r.tokens + at.token) % p.capacity;
  device T* y = is_q ? q_out + offset_of(r.q.output, at.batch, head, at.token)
      : is_v         ? values + offset_of(p.v.output, at.batch, head, slot)
                     : keys + offset_of(r.k.output, at.batch, head, slot);
  rotate_head<Interleaved, true>(y, source, first, team, scratch, r);
}

// Adjacent slots of the ring. `first` may be past its end, by less than the capacity.
struct Span {
  uint first;
  uint count;
};

INLINE int64_t later(int64_t a, int64_t b) {
  return a > b ? a : b;
}

// One split's share of the keys that a query sees. With few keys, the last splits get none.
INLINE Span
keys_of_split(int64_t length, int64_t start, uint query, uint split, constant DecodeParams& p) {
  length = later(length, 0);
  const int64_t end = length - int64_t(p.queries - 1 - query);
  const int64_t first =
      later(later(start, 0), later(length - int64_t(p.capacity), end - int64_t(p.window)));
  if (first >= end) return {0, 0};
  const uint seen = uint(end - first);
  const uint each = ((seen - 1) / (p.results.splits * SPLIT_STEP) + 1) * SPLIT_STEP;
  const uint before = min(split * each, seen);
  return {uint(uint64_t(first) % p.capacity) + before, min(each, seen - before)};
}

// Turns a turn's products into scores in base 2.
template <int H>
INLINE void finish_scores(thread ByRow* x, constant DecodeParams& p) {
  if (p.capped) {
    IN_TILE(h, H)
      IN_TILE(i, TURN_REALS) x[h].at[i] = maths::tanh(x[h].at[i] * p.cap_scale);
  }
  EACH(h, H)
    EACH(i, TURN_REALS) x[h].at[i] *= p.scale * LOG2_E;
}

// softmax(q K^T) V for one query and a block of heads that share their keys, over one split of the
// keys. With one split it stores y, and with more a partial result for `decode_combine`.
template <typename T, int D>
[[max_total_threads_per_threadgroup(DECODE_THREADS)]] kernel void decode_attention(
    device const T* q [[buffer(0)]],
    device const T* keys [[buffer(1)]],
    device const T* values [[buffer(2)]],
    device const int64_t* lengths [[buffer(3)]],
    device const int64_t* starts [[buffer(4)]],
    device const AnyFloat* sinks [[buffer(5)]],
    device T* y [[buffer(6)]],
    device float* sums [[buffer(7)]],
    device float* statistics [[buffer(8)]],
    constant DecodeParams& p [[buffer(9)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Crews<T, D> C;
  constexpr int H = BLOCK_HEADS(D);
  threadgroup real shared[H * C::shared];
  const uint width = p.results.width, splits = p.results.splits, crew = tid / C::lanes;

  // Groups are [batch, key head, split, query, block], so that neighbours read the same keys.
  group += p.results.first_group;
  const uint batch = group / p.row_groups, blocks = (p.sharing + H - 1) / H;
  const int64_t length = lengths[batch * p.lengths.stride];
  const int64_t start = is_given(p.starts) ? starts[batch * p.starts.stride] : 0;
  const uint block = group % blocks, within = group % p.row_groups / blocks;
  const uint query = within % p.queries, split = within / p.queries % splits;
  const uint key_head = within / p.queries / splits;
  const uint head = key_head * p.sharing + block * H;
  const uint heads = min(uint(H), p.sharing - block * H);
  const uint64_t row = (uint64_t(batch) * p.queries + query) * p.results.heads + head;

  // Past the block's end its last head repeats, and is not stored.
  Channels<C> queries[H];
  Mixture<C> mixtures[H];
  EACH(h, H) {
    device const T* own = q + offset_of(p.q, batch, head + min(uint(h), heads - 1), query);
    load_row(queries[h], own, width, tid);
    clear(mixtures[h]);
  }
  const Span span = keys_of_split(length, start, query, split, p);

  keys += offset_of(p.keys, batch, key_head, 0);
  values += offset_of(p.values, batch, key_head, 0);
  for (uint turn = 0; turn < span.count; turn += C::count * TURN_ROWS) {
    const uint first = turn + crew * TURN_ROWS;
    const int left = int(span.count - first);
    Fetched<C> key[TURN_ROWS], value[TURN_ROWS];
    EACH_ROW(j, left) {
      // Past the span's end its last key repeats, with no weight. Other slots may hold NaN.
      const uint unwrapped = span.first + min(first + j, span.count - 1);
      const uint slot = unwrapped < p.capacity ? unwrapped : unwrapped - p.capacity;
      fetch(key[j], keys + slot * p.keys.token, width, tid);
      fetch(value[j], values + slot * p.values.token, width, tid);
    }
    if (is_idle<C>(span.count - turn, tid)) break;
    ByRow scores[H] = {}, ones;
    EACH_ROW(j, left) {
      real product[H] = {};
      EACH_PART(a, whole, C, width) {
        const PackOf<T> k = part(key[j], a, whole, width);
        EACH(h, H)
          EACH(i, C::P::reals) product[h] = fma(queries[h].at[a].v[i], k.v[i], product[h]);
      }
      EACH(h, H) of_row(scores[h], j) = across_lanes<Plus>(sum_of(product[h]), C::lanes);
    }
    finish_scores<H>(scores, p);
    EACH(i, TURN_REALS) ones.at[i] = splat(1.0f);
    add_turn<H>(mixtures, scores, value, ones, left, width);
  }

  if (span.count > 0) {
    EACH(h, H) publish(shared + h * C::shared, mixtures[h], tid);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  for (uint h = crew; h < heads; h += C::count) {
    Mixture<C> m;
    clear(m);
    if (span.count > 0) merge(m, shared + h * C::shared, tid);
    if (splits == 1) {
      store_mean(y + (row + h) * width, m, row_scalar(sinks, p.results.sinks, head + h), width,
                 tid);
      continue;
    }
    const uint64_t at = (row + h) * splits + split;
    IN_TILE(a, C::accesses) store(sums + at * width, crew_slot<C>(a, width, tid), m.sum.at[a]);
    if (tid % C::lanes == 0) {
      statistics[at * 2] = m.top;
      statistics[at * 2 + 1] = sum_of(m.total);
    }
  }
}

// Mixes the splits' partial results, for COMBINED_CHANNELS channels of one head of one query. It
// reads the empty splits too, so that no load depends on another.
template <typename T>
[[max_total_threads_per_threadgroup(DECODE_THREADS)]] kernel void decode_combine(
    device const float* sums [[buffer(0)]],
    device const float* statistics [[buffer(1)]],
    device const AnyFloat* sinks [[buffer(2)]],
    device T* y [[buffer(3)]],
    constant SplitResults& p [[buffer(4)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Crews<float, COMBINED_CHANNELS> C;
  threadgroup real shared[C::shared];
  group += p.first_group;
  const uint pieces = (p.width + COMBINED_CHANNELS - 1) / COMBINED_CHANNELS;
  const uint row = group / pieces, column = group % pieces * COMBINED_CHANNELS;
  const uint width = min(uint(COMBINED_CHANNELS), p.width - column), crew = tid / C::lanes;
  sums += uint64_t(row) * p.splits * p.width + column;
  statistics += uint64_t(row) * p.splits * 2;
  const float sink = row_scalar(sinks, p.sinks, row % p.heads);

  Mixture<C> m;
  clear(m);
  for (uint turn = 0; turn < p.splits; turn += C::count * TURN_ROWS) {
    const uint first = turn + crew * TURN_ROWS;
    const int left = int(p.splits - first);
    Fetched<C> rows[TURN_ROWS];
    ByRow tops = {}, totals = {};
    EACH_ROW(j, left) {
      const uint split = min(first + j, p.splits - 1);
      of_row(tops, j) = statistics[2 * split];
      of_row(totals, j) = statistics[2 * split + 1];
      fetch(rows[j], sums + split * p.width, width, tid);
    }
    if (is_idle<C>(p.splits - turn, tid)) break;
    add_turn<1>(&m, &tops, rows, totals, left, width);
  }

  publish(shared, m, tid);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (crew > 0) return;
  clear(m);
  merge(m, shared, tid);
  store_mean(y + uint64_t(row) * p.width + column, m, sink, width, tid);
}

// variants: rope_into_cache<false, T, W, C> for T in floats; W in T float; C in T float
// variants: rope_into_cache<true, T, float, C> for T in floats; C in T float
// variants: decode_attention<T, D> for T in floats; D in 64 128 256 512
// variants: decode_combine<T> for T in floats
