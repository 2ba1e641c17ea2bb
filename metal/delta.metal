// The gated delta rule. With q and k normalised, each token takes a head's state S to
//
//   P = e^g S,  p = P^T k,  u = beta (v - p),  S = P + k u^T,  o = S^T q.
//
// Its gradient D goes back through a token as
//
//   f = D^T k,  dv = beta (f + <q, k> do),  D = e^g (D + q do^T - k dv^T).
//
// Both treat each column apart, and are `delta_sweep`. The gradients of q and k are sums over the
// columns, so `delta_across` runs both recurrences again on the transposed matrices, given u and
// dv. No step is inverted, and no token's state is stored. docs/delta.md has the whole scheme.
#include "activations.h"
#include "ahead.h"
#include "hint.h"
#include "report.h"
#include "sequences.h"
#include "state.h"

// Copies `cu_seqlens`, and mends it where it is wrong, so that no kernel leaves its buffers.
template <typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void sequence_bounds(
    device const I* given [[buffer(0)]],
    device int* bounds [[buffer(1)]],
    device Report* report [[buffer(2)]],
    constant BoundsParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  int64_t last = 0, bad = 0;
  bool is_wrong = false;
  for (uint i = 0; i < p.count; ++i) {
    const int64_t value = given[i * p.given.stride], end = p.tokens;
    last = i == 0 ? 0 : i + 1 == p.count || value > end ? end : value < last ? last : value;
    bounds[i] = int(last);
    bad = is_wrong ? bad : value;
    is_wrong = is_wrong || value != last;
  }
  if (is_wrong) complain(report, p.complaint, bad);
}

// The `Gate`s of one token, for the value heads of one key head. A team is within a SIMD group.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void delta_gates(
    device const T* q [[buffer(0)]],
    device const T* k [[buffer(1)]],
    device const AnyFloat* g [[buffer(2)]],
    device const AnyFloat* beta [[buffer(3)]],
    device float* gates [[buffer(4)]],
    constant GatesParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T> P;
  const Team team = summing(team_of(p.rows, group, tid));
  const uint key_heads = p.shape.heads / p.shape.sharing;
  const uint token = uint(team.row) / key_heads, key_head = uint(team.row) % key_heads;
  q += offset_of(p.q, token, key_head);
  k += offset_of(p.k, token, key_head);

  real qq = splat(0.0f), kk = qq, qk = qq;
  EACH_MASKED_SLOT(s, team, P) {
    const P query = load(q, s), key = load(k, s);
    add_dot(qq, query, query, s);
    add_dot(kk, key, key, s);
    add_dot(qk, query, key, s);
  }
  const float q_scale = query_scale(across_lanes<Plus>(sum_of(qq), team.size), team.width);
  const float k_scale = key_scale(across_lanes<Plus>(sum_of(kk), team.size));
  const float overlap = across_lanes<Plus>(sum_of(qk), team.size) * q_scale * k_scale;
  for (uint i = team.rank; i < p.shape.sharing && team.width > 0; i += team.size) {
    const uint64_t row = team.row * p.shape.sharing + i;
    device float* own = gates + row * GATES;
    own[DECAY] = first_of(precise::exp(splat(row_scalar(g, p.g, row))));
    own[BETA] = row_scalar(beta, p.beta, row);
    own[OVERLAP] = overlap;
    own[Q_SCALE] = q_scale;
    own[K_SCALE] = k_scale;
  }
}

// Where a sweep finds the inputs of one head of one sequence.
template <typename T>
struct SweepInputs {
  device const T* q;
  device const T* k;
  device const T* x;
  device const float* gates;
  uint count; // of its tokens
};

// A thread's part of one token's k and q, and of its x and gates, on their way to a stage.
template <typename T>
struct KeysAhead {
  Ahead<T> k, q;
  float k_scale, q_scale;
};
template <typename T>
struct ValuesAhead {
  Ahead<T> x;
  float gates[3];
};

// A token past the sequence's end is all zeros, and does not decay: it changes nothing.
template <typename T>
INLINE KeysAhead<T> keys_of(SweepInputs<T> in, uint token, uint column, constant SweepParams& p) {
  const bool exists = token < in.count;
  const Slot<PackOf<T>> s = slot_at<PackOf<T>>(column, exists ? p.shape.key_width : 0);
  device const float* gates = in.gates + row_of(p.shape, token, 0, GATES);
  return {load_ahead(in.k + token * p.k.token, s), load_ahead(in.q + token * p.q.token, s),
          load_one(gates + K_SCALE, exists), load_one(gates + Q_SCALE, exists)};
}
template <typename T>
INLINE ValuesAhead<T> values_of(SweepInputs<T> in,
                                uint token,
                                uint column,
                                constant SweepParams& p) {
  const bool exists = token < in.count;
  const Slot<PackOf<T>> s = slot_at<PackOf<T>>(column, exists ? p.shape.value_width : 0);
  device const float* gates = in.gates + row_of(p.shape, token, 0, GATES);
  return {load_ahead(in.x + token * p.x.token, s),
          {exists ? gates[DECAY] : 1.0f, load_one(gates + BETA, exists),
           load_one(gates + OVERLAP, exists)}};
}

// One recurrence, for a block of the columns of one head of one sequence. x is v or do. A
// SWEEP_OUTPUT writes y, and the other kinds `dots` and `kept`.
template <int Kind, typename T, int D>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void delta_sweep(
    device const T* q [[buffer(0)]],
    device const T* k [[buffer(1)]],
    device const T* x [[buffer(2)]],
    device const float* initial [[buffer(3)]],
    device float* kept [[buffer(4)]],
    device T* y [[buffer(5)]],
    device float* dots [[buffer(6)]],
    device float* last [[buffer(7)]],
    device const float* gates [[buffer(8)]],
    device const int* bounds [[buffer(9)]],
    constant SweepParams& p [[buffer(10)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef State<D, SWEEP_THREAD_COLUMNS, SWEEP_COLUMNS> S;
  typedef typename S::Row Row;
  typedef PackOf<T> P;
  constexpr bool REVERSE = Kind == SWEEP_REVERSE, GPU = SIMD_WIDTH > 1;
  // The tokens of a stage, and those of a turn, whose steps a GPU's compiler can then overlap.
  constexpr int TOKENS = 2048 / D, TURN = GPU ? 4 : 1;
  constexpr int64_t LATER = REVERSE ? -TOKENS : TOKENS;
  threadgroup real vectors[TOKENS][2 * D / REAL_WIDTH]; // k and q
  threadgroup real given[TOKENS][S::columns / REAL_WIDTH];
  threadgroup float numbers[TOKENS][4];
  constant DeltaShape& shape = p.shape;
  group += p.first_group;
  const uint blocks = (shape.value_width + S::columns - 1) / S::columns, block = group % blocks;
  const uint head = group / blocks % shape.heads, index = group / blocks / shape.heads;
  const Sequence sequence = sequence_at(bounds, index, shape);
  const uint from = min(p.from, sequence.count), to = min(p.to, sequence.count);
  if (p.resumes && from == to) return;
  const Seat seat = seat_of<S>(block, tid, shape.key_width, shape.value_width);
  const SweepInputs<T> in = {q + offset_of(p.q, sequence.begin, head / shape.sharing),
                             k + offset_of(p.k, sequence.begin, head / shape.sharing),
                             x + offset_of(p.x, sequence.begin, head),
                             gates + row_of(shape, sequence.begin, head, GATES), to};
  const uint stride = shape.heads * shape.value_width; // of the results

  S state;
  const uint64_t own = state_of(shape, index, head);
  device const float* before = p.resumes ? last + own : initial + own;
  load_state(state, before, p.resumes || is_given(p.initial), seat);

  // Turn n runs stage n - 1, while a GPU fetches the inputs of stage n.
  const uint stages = (to - from + TOKENS - 1) / TOKENS;
  for (uint n = 0, first = 0, count = 0; n <= stages; ++n) {
    const uint next = n == stages ? to : from + (REVERSE ? stages - 1 - n : n) * TOKENS;
    KeysAhead<T> keys[GPU ? turns_for<P>(TOKENS, D, S::threads) : 1];
    ValuesAhead<T> values[GPU ? turns_for<P>(TOKENS, S::columns, S::threads) : 1];
    if (GPU) {
      EACH_SPOT(at, P, TOKENS, D, S::threads, tid)
      keys[GPU * at_turn] = keys_of(in, next + at.token, at.column, p);
      EACH_SPOT(at, P, TOKENS, S::columns, S::threads, tid)
      values[GPU * at_turn] = values_of(in, next + at.token, block * S::columns + at.column, p);
    }

    const uint edge = REVERSE ? first + count : first;
    if (Kind != SWEEP_OUTPUT && n > 0 && (edge % SEGMENT_TOKENS == 0 || edge == sequence.count))
      store_state(kept + state_of(shape, sequence.first_slot + first / SEGMENT_TOKENS, head), state,
                  seat);
    const uint64_t row = row_of(shape, sequence.begin + first, head, shape.value_width);
    const uint steps = (count + TURN - 1) / TURN * TURN;
    for (uint turn = 0; turn < steps; turn += TURN) {
      Row results[TURN];
      EACH(i, TURN) {
        const uint t = REVERSE ? steps - 1 - turn - i : turn + i;
        const float decay = numbers[t][DECAY], beta = numbers[t][BETA],
                    overlap = numbers[t][OVERLAP];
        const Row own_x = staged<Row>(given[t], seat.within);
        Row products[2];
        multiply<(Kind == SWEEP_OUTPUT ? 2 : 1)>(products, state, vectors[t], seat);
        if (REVERSE) {
          const Row rows[2] = {mad(own_x, overlap, products[0]) * (-beta * decay), own_x * decay};
          update<2>(state, decay, vectors[t], rows, seat);
          results[i] = products[0];
        } else {
          const Row predicted = products[0] * decay, u = (own_x - predicted) * beta;
          update<1>(state, decay, vectors[t], &u, seat);
          results[i] = Kind == SWEEP_OUTPUT ? mad(u, overlap, products[1] * decay) : predicted;
        }
      }
      // Apart from the steps, since the branch around a store would keep them from overlapping.
      EACH(i, TURN) {
        const uint t = REVERSE ? steps - 1 - turn - i : turn + i;
        if (Kind == SWEEP_OUTPUT)
          store(y + row + t * stride, stored_slot<S>(seat, t < count), results[i]);
        if (Kind != SWEEP_OUTPUT)
          store(dots + row + t * stride, stored_slot<S>(seat, t < count), results[i]);
      }
    }
    if (n == stages) break;

    threadgroup_barrier(mem_flags::mem_threadgroup);
    EACH_SPOT(at, P, TOKENS, D, S::threads, tid) {
      const KeysAhead<T> both =
          GPU ? keys[GPU * at_turn] : keys_of(in, next + at.token, at.column, p);
      stage(vectors[at.token], at.column, arrived<T>(both.k) * both.k_scale);
      will_read(in.k + (next + at.token + LATER) * p.k.token + at.column);
      will_read(in.q + (next + at.token + LATER) * p.q.token + at.column);
      if (Kind != SWEEP_REPLAY)
        stage(vectors[at.token], D + at.column, arrived<T>(both.q) * both.q_scale);
    }
    EACH_SPOT(at, P, TOKENS, S::columns, S::threads, tid) {
      const ValuesAhead<T> all = GPU
          ? values[GPU * at_turn]
          : values_of(in, next + at.token, block * S::columns + at.column, p);
      stage(given[at.token], at.column, arrived<T>(all.x));
      will_read(in.x + (next + at.token + LATER) * p.x.token + block * S::columns + at.column);
      if (at.column == 0)
        EACH(i, 3) numbers[at.token][i] = all.gates[i];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    first = next, count = min(to - next, uint(TOKENS));
  }
  store_state(last + own, state, seat);
}

// One recurrence through one segment, transposed, for ACROSS_ROWS value channels of one head.
// `Reverse` comes first, and gives for_k = D u. Forward then gives for_q = P do, and for_k -= P dv.
template <bool Reverse, typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void delta_across(
    device const T* q [[buffer(0)]],
    device const T* k [[buffer(1)]],
    device const T* v [[buffer(2)]],
    device const T* d_o [[buffer(3)]],
    device const float* predicted [[buffer(4)]],
    device const float* future [[buffer(5)]],
    device const float* gates [[buffer(6)]],
    device float* for_q [[buffer(7)]],
    device float* for_k [[buffer(8)]],
    device const float* kept [[buffer(9)]],
    device const int* bounds [[buffer(10)]],
    constant DeltaBackwardParams& p [[buffer(11)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef State<ACROSS_ROWS, ACROSS_THREAD_COLUMNS, ACROSS_COLUMNS> S;
  typedef typename S::Row Row;
  typedef PackOf<T> P;
  constexpr int TOKENS = 8, D = ACROSS_ROWS;
  threadgroup real vectors[TOKENS][3 * D / REAL_WIDTH];        // do, dv and u
  threadgroup real given[TOKENS][2 * S::columns / REAL_WIDTH]; // k, and q or for_k
  threadgroup float decays[TOKENS];
  constant DeltaShape& shape = p.shape;
  group += p.first_group;
  const uint blocks = (shape.key_width + S::columns - 1) / S::columns, block = group % blocks;
  const uint part = group / blocks % shape.parts, head = group / blocks / shape.parts % shape.heads;
  const uint slot = group / blocks / shape.parts / shape.heads, key_head = head / shape.sharing;
  const Segment segment = segment_in(slot, bounds, shape);
  if (segment.count == 0) return;
  const Seat seat =
      seat_of<S>(block, tid, min(shape.value_width - part * D, uint(D)), shape.key_width);
  const uint64_t sums_width = uint64_t(shape.parts) * shape.key_width;
  for_q += part * shape.key_width;
  for_k += part * shape.key_width;

  S state;
  load_transposed(state, kept + state_of(shape, slot, head) + part * D, shape.value_width, seat);
  const uint stages = (segment.count + TOKENS - 1) / TOKENS;
  for (uint n = 0; n < stages; ++n) {
    const uint first = (Reverse ? stages - 1 - n : n) * TOKENS;
    const uint count = min(segment.count - first, uint(TOKENS)), token = segment.begin + first;

    threadgroup_barrier(mem_flags::mem_threadgroup);
    EACH_SPOT(at, P, TOKENS, D, S::threads, tid) {
      const uint t = token + min(at.token, count - 1);
      const Slot<P> s = slot_at<P>(part * D + at.column, shape.value_width);
      const uint64_t row = row_of(shape, t, head, shape.value_width);
      device const float* gate = gates + row_of(shape, t, head, GATES);
      const P incoming = load(d_o + offset_of(p.d_o, t, head), s);
      const P missed = load(v + offset_of(p.v, t, head), s) - load(predicted + row, s);
      const uint later = t + (Reverse ? -TOKENS : TOKENS), column = part * D + at.column;
      will_read(d_o + offset_of(p.d_o, later, head) + column);
      will_read(v + offset_of(p.v, later, head) + column);
      will_read(predicted + row_of(shape, later, head, shape.value_width) + column);
      will_read(future + row_of(shape, later, head, shape.value_width) + column);
      stage(vectors[at.token], at.column, incoming);
      stage(vectors[at.token], D + at.column,
            mad(incoming, gate[OVERLAP], load(future + row, s)) * gate[BETA]);
      stage(vectors[at.token], 2 * D + at.column, missed * gate[BETA]);
    }
    EACH_SPOT(at, P, TOKENS, S::columns, S::threads, tid) {
      const uint t = token + min(at.token, count - 1);
      const Slot<P> s = slot_at<P>(block * S::columns + at.column, shape.key_width);
      device const float* gate = gates + row_of(shape, t, head, GATES);
      stage(given[at.token], at.column, load(k + offset_of(p.k, t, key_head), s) * gate[K_SCALE]);
      stage(given[at.token], S::columns + at.column,
            Reverse ? load(q + offset_of(p.q, t, key_head), s) * gate[Q_SCALE]
                    : load(for_k + row_of(shape, t, head, sums_width), s));
      if (at.column == 0) decays[at.token] = gate[DECAY];
    }
    // Other threads will overwrite the part of `for_k` that this one has read.
    threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);

    for (uint i = 0; i < count; ++i) {
      const uint t = Reverse ? count - 1 - i : i;
      const float decay = decays[t];
      const uint64_t row = row_of(shape, token + t, head, sums_width);
      threadgroup const real* u = vectors[t] + 2 * D / REAL_WIDTH;
      const Row key = staged<Row>(given[t], seat.within);
      const Row other = staged<Row>(given[t], S::columns + seat.within);
      Row products[2];
      if (Reverse) {
        const Row rows[2] = {other * decay, key * -decay};
        multiply_and_update<1, 2>(products, u, state, decay, vectors[t], rows, seat);
        store(for_k + row, stored_slot<S>(seat, true), products[0]);
      } else {
        multiply_and_update<2, 1>(products, vectors[t], state, decay, u, &key, seat);
        store(for_q + row, stored_slot<S>(seat, true), products[0] * decay);
        store(for_k + row, stored_slot<S>(seat, true), mad(products[1], -decay, other));
      }
    }
  }
}

// The sum of some adjacent rows.
template <typename P>
INLINE P sum_of_rows(device const float* rows, uint count, Slot<P> s) {
  P sum = filled<P>(0.0f);
  for (uint i = 0; i < count; ++i) sum = sum + load(rows + uint64_t(i) * s.end, s);
  return sum;
}

// The gradients of one token's q, k, v and beta, for one key head, and its G_STEPs. It adds the
// token's own terms to `for_q` and `for_k`, and takes them back through the norm. A team is within
// a SIMD group.
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void delta_gradients(
    device const T* q [[buffer(0)]],
    device const T* k [[buffer(1)]],
    device const T* v [[buffer(2)]],
    device const T* d_o [[buffer(3)]],
    device const float* predicted [[buffer(4)]],
    device const float* future [[buffer(5)]],
    device float* gates [[buffer(6)]],
    device const float* for_q [[buffer(7)]],
    device const float* for_k [[buffer(8)]],
    device T* dq [[buffer(9)]],
    device T* dk [[buffer(10)]],
    device T* dv [[buffer(11)]],
    device float* d_beta [[buffer(12)]],
    constant DeltaBackwardParams& p [[buffer(13)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef PackOf<T, float> P;
  constant DeltaShape& shape = p.shape;
  const Team team = summing(team_of(p.rows, group, tid));
  const Team on_keys = with_width(team, team.width ? shape.key_width : 0);
  const Team on_values = with_width(team, team.width ? shape.value_width : 0);
  const uint key_heads = shape.heads / shape.sharing;
  const uint token = uint(team.row) / key_heads, key_head = uint(team.row) % key_heads;
  const uint64_t sums_width = uint64_t(shape.parts) * shape.key_width;
  q += offset_of(p.q, token, key_head);
  k += offset_of(p.k, token, key_head);
  for_q += team.row * shape.sharing * sums_width;
  for_k += team.row * shape.sharing * sums_width;
  gates += team.row * shape.sharing * GATES;
  const float q_scale = gates[Q_SCALE], k_scale = gates[K_SCALE], overlap = gates[OVERLAP];

  enum { U_DO, D_BETA, P_DO, V_F, ALONG_Q, ALONG_K, SUMS };
  float u_do = 0.0f, along_q = 0.0f, along_k = 0.0f; // of all the value heads
  for (uint i = 0; i < shape.sharing; ++i) {
    const uint head = key_head * shape.sharing + i;
    const uint64_t row = row_of(shape, token, head, shape.value_width);
    const float beta = gates[i * GATES + BETA];
    real sums[SUMS] = {};
    EACH_MASKED_SLOT(s, on_values, P) {
      const P value = load(v + offset_of(p.v, token, head), s), f = load(future + row, s);
      const P incoming = load(d_o + offset_of(p.d_o, token, head), s),
              guess = load(predicted + row, s);
      const P missed = value - guess, du = mad(incoming, overlap, f);
      if (is_given(p.dv)) store(dv + row, s, du * beta);
      add_dot(sums[U_DO], missed, incoming, s);
      add_dot(sums[D_BETA], missed, du, s);
      add_dot(sums[P_DO], guess, incoming, s);
      add_dot(sums[V_F], value, f, s);
    }
    EACH_MASKED_SLOT(s, on_keys, P) {
      add_dot(sums[ALONG_Q], load(q, s), sum_of_rows(for_q + i * sums_width, shape.parts, s), s);
      add_dot(sums[ALONG_K], load(k, s), sum_of_rows(for_k + i * sums_width, shape.parts, s), s);
    }
    float total[SUMS];
    EACH(n, SUMS) total[n] = across_lanes<Plus>(sum_of(sums[n]), team.size);
    u_do += beta * total[U_DO];
    along_q += q_scale * total[ALONG_Q];
    along_k += k_scale * total[ALONG_K];
    if (!is_leader(team)) continue;
    d_beta[row_of(shape, token, head, 1)] = total[D_BETA];
    // This is <v, dv> - <o, do>, without the term that both have, which would only add its error.
    gates[i * GATES + G_STEP] =
        beta * (total[V_F] + overlap * total[P_DO]) - q_scale * total[ALONG_Q];
  }

  along_q = (overlap * u_do + along_q) * float(shape.key_width);
  along_k += overlap * u_do;
  const uint parts = shape.sharing * shape.parts;
  EACH_MASKED_SLOT(s, on_keys, P) {
    const P query = load(q, s) * q_scale, key = load(k, s) * k_scale;
    const P to_q = mad(key, u_do, sum_of_rows(for_q, parts, s));
    const P to_k = mad(query, u_do, sum_of_rows(for_k, parts, s));
    if (is_given(p.dq))
      store(dq + team.row * shape.key_width, s, mad(query, -along_q, to_q) * q_scale);
    if (is_given(p.dk))
      store(dk + team.row * shape.key_width, s, mad(key, -along_k, to_k) * k_scale);
  }
}

// The gradient of g in one segment of one head. The first token's is <D, S> at the segment's
// start, and the others follow by G_STEP, so rounding errors add up only within a segment.
template <typename F>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void delta_decay_gradient(
    device const F* states [[buffer(0)]],
    device const F* gradients [[buffer(1)]],
    device const F* d_initial [[buffer(2)]],
    device const float* gates [[buffer(3)]],
    device const int* bounds [[buffer(4)]],
    device float* dg [[buffer(5)]],
    constant DeltaBackwardParams& p [[buffer(6)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef Unrolled<PackOf<F>, 16> P;
  threadgroup float scratch[SCRATCH_FLOATS];
  threadgroup float steps[SEGMENT_TOKENS][2];
  constant DeltaShape& shape = p.shape;
  const Team team = summing(team_of(p.rows, group, tid));
  const uint slot = group / shape.heads, head = group % shape.heads;
  const Segment segment = segment_in(slot, bounds, shape);
  if (segment.count == 0) return;
  states += state_of(shape, slot, head);
  gradients = segment.is_first ? d_initial + state_of(shape, segment.sequence, head)
                               : gradients + state_of(shape, slot - 1, head);

  for (uint t = team.rank; t < segment.count; t += team.size) {
    device const float* gate = gates + row_of(shape, segment.begin + t, head, GATES);
    steps[t][0] = gate[DECAY];
    steps[t][1] = gate[G_STEP];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  LongSum sum = empty_sum();
  EACH_SLOT(s, team, P) add_dot(sum, load(states, s), load(gradients, s), s);
  float gradient = team_sum(sum, team, scratch);
  for (uint t = 0; t < segment.count && is_leader(team); ++t) {
    gradient = steps[t][0] == 0.0f ? 0.0f : gradient;
    dg[row_of(shape, segment.begin + t, head, 1)] = gradient;
    gradient += steps[t][1];
  }
}

INLINE int64_t offset_of(constant GroupedStrides& strides, uint batch, uint head, uint sharing) {
  return batch * strides.batch + head / sharing * strides.head + head % sharing * strides.within;
}

// One token's convolution and SiLU, for one head of q, k or v. `window` has each channel's last
// inputs, and moves on by one. `mixed` is [batch, channels].
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void delta_step_conv(
    device const T* q [[buffer(0)]],
    device const T* k [[buffer(1)]],
    device const T* v [[buffer(2)]],
    device const T* weight [[buffer(3)]],
    device T* window [[buffer(4)]],
    device float* mixed [[buffer(5)]],
    constant StepConvParams& p [[buffer(6)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  constant DeltaShape& shape = p.shape;
  group += p.first_group;
  const uint key_heads = shape.heads / shape.sharing, heads = 2 * key_heads + shape.heads;
  const uint batch = group / heads, head = group % heads, before_v = min(head, 2 * key_heads);
  device const T* x = head < key_heads ? q + offset_of(p.q, batch, head, 1)
      : head < 2 * key_heads           ? k + offset_of(p.k, batch, head - key_heads, 1)
                                       : v + offset_of(p.v, batch, head - before_v, shape.sharing);
  const uint width = head < 2 * key_heads ? shape.key_width : shape.value_width;
  const uint channels = 2 * key_heads * shape.key_width + shape.heads * shape.value_width;
  const uint first = before_v * shape.key_width + (head - before_v) * shape.value_width;
  weight += uint64_t(first) * p.taps;
  window += (uint64_t(batch) * channels + first) * p.taps;
  mixed += uint64_t(batch) * channels + first;

  const uint newest = p.taps - 1;
  for (uint c = tid * REAL_WIDTH; c < width; c += SIMD_WIDTH > 1 ? SMALL_TILE_GROUP : REAL_WIDTH) {
    const real input = read_real(x, c, width);
    real sum = input * load_rows(weight + newest, p.taps, c, width);
    for (uint j = 0; j < newest; ++j) {
      const real earlier = load_rows(window + j + 1, p.taps, c, width);
      sum = fma(earlier, load_rows(weight + j, p.taps, c, width), sum);
      store_rows(window + j, p.taps, c, width, earlier);
    }
    store_rows(window + newest, p.taps, c, width, input);
    write_real(mixed, c, width, Silu::value(sum));
  }
}

// One token's gates, recurrence and gated norm for one value head, whose state changes in place:
// y = n(o) * weight * silu(z). `gated` holds all of that but the norm's scale.
template <typename T, int D>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void delta_step(
    device const T* z [[buffer(0)]],
    device const T* a [[buffer(1)]],
    device const T* b [[buffer(2)]],
    device const AnyFloat* a_log [[buffer(3)]],
    device const AnyFloat* dt_bias [[buffer(4)]],
    device const T* weight [[buffer(5)]],
    device float* states [[buffer(6)]],
    device const float* mixed [[buffer(7)]],
    device float* gated [[buffer(8)]],
    device T* y [[buffer(9)]],
    constant StepParams& p [[buffer(10)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  typedef State<D, 4, 4 * MAX_THREADS * LANE_STATE_ROWS / D> S;
  typedef typename S::Row Row;
  threadgroup real vectors[2 * D / REAL_WIDTH]; // k and q
  threadgroup float scratch[SCRATCH_FLOATS];
  constant DeltaShape& shape = p.shape;
  group += p.first_group;
  const uint batch = group / shape.heads, head = group % shape.heads, width = shape.value_width;
  const uint keys = shape.heads / shape.sharing * shape.key_width;
  mixed += uint64_t(batch) * (2 * keys + shape.heads * width);
  device const float* q = mixed + head / shape.sharing * shape.key_width;
  device const float* v = mixed + 2 * keys + head * width;
  z += offset_of(p.z, batch, head, shape.sharing);
  states += state_of(shape, batch, head);
  gated += row_of(shape, batch, head, width);
  y += row_of(shape, batch, head, width);

  // The state is asked for first, so that a GPU waits for memory only once.
  S state;
  Seat seat = seat_of<S>(0, tid, shape.key_width, width);
  load_state(state, states, true, seat);
  const real time = splat(load_one(a + offset_of(p.a, batch, head, shape.sharing)) +
                          row_scalar(dt_bias, p.dt_bias, head));
  const real rate = precise::exp(splat(row_scalar(a_log, p.a_log, head)));
  const float decay = first_of(precise::exp(-rate * maths::softplus(time)));
  const float beta =
      first_of(maths::sigmoid(splat(load_one(b + offset_of(p.b, batch, head, shape.sharing)))));
  EACH_SPOT(at, Pack<1>, 2, D, S::threads, tid) {
    vectors[(at.token * D + at.column) / REAL_WIDTH] =
        read_real(q + (at.token ? 0 : keys), at.column, shape.key_width);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float kk = 0.0f, qq = 0.0f, qk = 0.0f;
  EACH_STATE_ROW(i, row, S, seat) {
    const float key = staged_at(vectors, row), query = staged_at(vectors, D + row);
    kk += key * key, qq += query * query, qk += query * key;
  }
  const float k_scale = key_scale(across_crew<S>(kk));
  const float q_scale = query_scale(across_crew<S>(qq), shape.key_width);
  const float overlap = across_crew<S>(qk) * q_scale * k_scale;

  const uint blocks = (width + S::columns - 1) / S::columns;
  real squares = splat(0.0f);
  Row result;
  for (uint block = 0; block < blocks; ++block) {
    seat = seat_of<S>(block, tid, shape.key_width, width);
    if (block > 0) load_state(state, states, true, seat);
    const Slot<Row> s = slot_at<Row>(seat.column, width);
    const Row value = load(v, s), gate = load(weight, s) * apply<Silu>(load(z, s));
    Row products[2];
    multiply<2>(products, state, vectors, seat);
    const Row u = mad(products[0], -decay * k_scale, value) * beta, scaled = u * k_scale;
    update<1>(state, decay, vectors, &scaled, seat);
    store_state(states, state, seat);
    const Row o = mad(u, overlap, products[1] * (decay * q_scale));
    if (seat.lane == 0) add_dot(squares, o, o, s);
    result = o * gate;
    store(gated, stored_slot<S>(seat, blocks > 1), result);
  }
  const Team team = {0, 0, 0, width, S::threads, tid, tid, true, false};
  const float scale =
      precise::rsqrt(across_team<Plus>(sum_of(squares), team, scratch) / float(width) + p.eps);
  for (uint block = 0; block < blocks; ++block) {
    const Slot<Row> s = stored_slot<S>(seat_of<S>(block, tid, shape.key_width, width), true);
    store(y, s, (blocks > 1 ? load(gated, s) : result) * scale);
  }
}

// variants: sequence_bounds<I> for I in int int64_t
// variants: delta_gates<T> for T in floats
// variants: delta_sweep<Kind, T, D> for Kind in SWEEP_OUTPUT SWEEP_REPLAY SWEEP_REVERSE; T in floats; D in 128 256
// variants: delta_across<Reverse, T> for Reverse in false true; T in floats
// variants: delta_gradients<T> for T in floats
// variants: delta_decay_gradient<F> for F in float
// variants: delta_step_conv<T> for T in floats
// variants: delta_step<T, D> for T in floats; D in 128 256
