// Choosing the next token. Nothing is sorted, and only `find_cut` gives a whole row to one group.
//
//   greedy:         score_pieces,                         choose_token
//   sampling:       score_pieces, find_cut, race_pieces,  choose_token
//   filter_logits:  score_pieces, find_cut, apply_cut
#include "cut.h"
#include "report.h"

// Positive for the tokens of a `real` that were seen.
INLINE real flags_at(device const uchar* seen, uint column, uint end) {
  if (REAL_WIDTH == 1) return splat(float(seen[column < end ? column : 0]));
  real flags = splat(0.0f);
  if (column + REAL_WIDTH <= end) { // most have none
    uchar any = 0;
    EACH(j, REAL_WIDTH) any |= seen[column + j];
    if (any == 0) return flags;
  }
  for (uint j = 0; j < REAL_WIDTH && column + j < end; ++j) {
    set_element(flags, j, float(seen[column + j]));
  }
  return flags;
}

// scores = (banned ? -inf : seen ? penalised(logits) : logits) / temperature
// Each piece gives its largest score, that token's id, and its mass: the sum of exp(score -
// largest).
template <typename T>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void score_pieces(
    device const T* logits [[buffer(0)]],
    device const uchar* seen [[buffer(1)]],
    device float* scores [[buffer(2)]],
    device const int64_t* banned [[buffer(3)]],
    device float* tops [[buffer(4)]],
    device float* top_ids [[buffer(5)]],
    device float* masses [[buffer(6)]],
    constant ScoreParams& p [[buffer(7)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  const Team team = team_on_piece(team_of(p.pieces, group, tid), p.vocabulary);
  Race race = new_race();
  EACH_SLOT(s, team, Scores) {
    const Scores ids = ids_at(team, s);
    Scores x = load(logits + start(team, p.logits), s);
    if (is_given(p.seen)) {
      EACH_REAL(i, s) {
        const real flags = flags_at(seen + start(team, p.seen), column_at(s, i), s.end);
        const real penalised = x.v[i] < 0.0f ? x.v[i] * p.penalty : x.v[i] / p.penalty;
        x.v[i] = flags > 0.0f ? penalised : x.v[i];
      }
    }
    for (uint n = 0; n < p.banned; ++n) {
      if (uint64_t(banned[n]) - team.column >= team.width) continue;
      const float id = float(uint(banned[n]));
      EACH(i, Scores::reals) x.v[i] = ids.v[i] == id ? splat(-INFINITY) : x.v[i];
    }
    if (p.temperature != 1.0f) {
      EACH(i, Scores::reals) x.v[i] = x.v[i] / p.temperature;
    }
    if (is_given(p.scores)) store(scores + start(team, p.scores), s, x);
    enter(race, x, ids, s);
  }
  const Winner top = winner_of(race, team);

  float mass = 0.0f;
  if (p.with_masses) {
    real sum = splat(0.0f);
    EACH_SLOT(s, team, Scores) {
      const Scores x = padded(load(scores + start(team, p.scores), s), s, -INFINITY);
      EACH_REAL(i, s) {
        sum += precise::exp(x.v[i] - max(top.value, LOWEST));
      }
    }
    mass = across_lanes<Plus>(sum_of(sum), team.size);
  }
  if (!is_leader(team)) return;
  const uint piece = uint(team.row) * p.vocabulary.pieces + team.piece;
  tops[piece] = top.value;
  top_ids[piece] = top.id;
  if (p.with_masses) masses[piece] = mass;
}

// Where top-k and then top-p cut a row. The pieces' largest scores give a bound that the cut cannot
// be under, and the search for it covers only the candidates: the scores that reach that bound.
template <typename F>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void find_cut(
    device const F* scores [[buffer(0)]],
    device const float* tops [[buffer(1)]],
    device const float* masses [[buffer(2)]],
    device float* workspace [[buffer(3)]],
    device Cut* cuts [[buffer(4)]],
    constant CutParams& p [[buffer(5)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float scratch[SCRATCH_FLOATS];
  const Team team = of_size(team_of(p.rows, group, tid), MAX_THREADS);
  const uint pieces = p.vocabulary.pieces;
  tops += team.row * pieces;
  const Share own_tops = {tops + team.rank, (pieces + team.size - 1 - team.rank) / team.size};
  real largest = splat(-INFINITY);
  for (uint i = 0; i < own_tops.count; i += REAL_WIDTH) {
    largest = max(largest, read_share(own_tops, i, team));
  }
  const float top = across_group<Larger>(largest, team, scratch);
  const bool has_softmax = top > -INFINITY && top < INFINITY;
  const bool by_k = p.top_k > 0, by_p = p.top_p < 1.0f && has_softmax;
  Cut cut = {LOWEST, 0.0f, has_softmax ? top : NAN};

  float mass = 0.0f;
  if (by_k) { // k pieces have a score that reaches the k-th largest of their largest
    cut.score = search(own_tops, ByCount(), float(p.top_k), LOWEST, top, team, scratch).number;
  } else if (by_p) { // scores under this bound cannot hold 1 - p of the mass between them
    const Share own = {masses + team.row * pieces + team.rank, own_tops.count};
    real sum = splat(0.0f);
    for (uint i = 0; i < own.count; i += REAL_WIDTH) {
      const real scale = weight_of(read_share(own_tops, i, team), ByMass{top});
      sum += max(read_share(own, i, team), splat(0.0f)) * scale;
    }
    mass = across_group<Plus>(sum, team, scratch);
    const float each = (1.0f - p.top_p) * mass / float(p.vocabulary.size);
    cut.score = max(top + min(first_of(precise::log(splat(each))), 0.0f), LOWEST);
  }

  if (by_k || by_p) {
    device float* candidates = workspace + team.row * 2 * p.capacity + team.rank;
    device float* ids = candidates + p.capacity;
    scores += team.row * p.vocabulary.size;
    const Share own = {candidates,
                       gather(candidates, ids, cut.score, scores, tops, p.vocabulary, team)};
    if (by_k) {
      cut.score = search(own, ByCount(), float(p.top_k), cut.score, top, team, scratch).number;
    }
    if (by_k && by_p) {
      mass = across_group<Plus>(split_at(cut.score, own, ByMass{top}, team).weight, team, scratch);
    }
    if (by_p) { // a token stays if those ahead of it hold less than p of the mass
      const float wanted = p.top_p * mass;
      const Found last = search(own, ByMass{top}, wanted, cut.score, top, team, scratch);
      cut.score = last.number;
      // Of the scores at the cut, the higher ids are ahead.
      const real room = (wanted - last.ahead) / weight_of(splat(cut.score), ByMass{top});
      Share ties = {ids, 0};
      for (uint i = 0; i < own.count; ++i) {
        if (candidates[i * team.size] == cut.score)
          ids[ties.count++ * team.size] = ids[i * team.size];
      }
      const float staying = max(first_of(room), 1.0f), size = float(p.vocabulary.size);
      cut.id = search(ties, ByCount(), staying, 0.0f, size, team, scratch).number;
    }
  }
  if (!is_leader(team)) return;
  cuts[team.row].score = cut.score;
  cuts[team.row].id = cut.id;
  cuts[team.row].top = cut.top;
}

// scores = kept(scores)
template <typename F>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void apply_cut(
    device F* scores [[buffer(0)]],
    device const Cut* cuts [[buffer(1)]],
    constant KeptParams& p [[buffer(2)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  const Team team = team_on_piece(team_of(p.pieces, group, tid), p.vocabulary);
  const Cut cut = cut_of(cuts, team);
  scores += start(team, p.scores);
  EACH_SLOT(s, team, Scores) {
    store(scores, s, kept(load(scores, s), ids_at(team, s), cut, p.log_min_p));
  }
}

// Each piece's argmax of exp(kept(scores) - top) / noise, or without noise, of kept(scores).
template <typename F>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void race_pieces(
    device const F* scores [[buffer(0)]],
    device const float* noise [[buffer(1)]],
    device const float* tops [[buffer(2)]],
    device const Cut* cuts [[buffer(3)]],
    device float* values [[buffer(4)]],
    device float* ids [[buffer(5)]],
    device Report* report [[buffer(6)]],
    constant KeptParams& p [[buffer(7)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  const Team team = team_on_piece(team_of(p.pieces, group, tid), p.vocabulary);
  const uint piece = uint(team.row) * p.vocabulary.pieces + team.piece;
  const Cut cut = cut_of(cuts, team);
  const bool all_removed = tops[piece] < cut.score || tops[piece] - cut.top < p.log_min_p;
  const Team runners = with_width(team, all_removed ? 0 : team.width);
  Race race = new_race();
  EACH_SLOT(s, runners, Scores) {
    Scores x = kept(load(scores + start(team, p.scores), s), ids_at(team, s), cut, p.log_min_p);
    if (is_given(p.noise)) {
      const Scores draws = load(noise + start(team, p.noise), s);
      EACH(i, Scores::reals) {
        const real weight = weight_of(x.v[i], ByMass{cut.top});
        x.v[i] = weight > 0.0f ? weight / draws.v[i] : splat(-INFINITY);
      }
    }
    enter(race, x, ids_at(team, s), s);
  }
  const Winner winner = winner_of(race, team);
  if (is_leader(team)) {
    values[piece] = winner.value;
    ids[piece] = winner.id;
  }

  if (group > 0 || tid > 0 || !is_given(p.noise)) return;
  int bad = -1;
  for (int row = int(uint(p.pieces.count) / p.vocabulary.pieces) - 1; row >= 0; --row) {
    bad = cuts[row].top == cuts[row].top ? bad : row;
  }
  if (bad >= 0) complain(report, p.complaint, bad);
}

// tokens = the id of the piece that has the row's largest value
template <typename F>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void choose_token(
    device const F* values [[buffer(0)]],
    device const float* ids [[buffer(1)]],
    device int64_t* tokens [[buffer(2)]],
    constant ChooseParams& p [[buffer(3)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  const Team team = of_size(team_of(p.rows, group, tid), SIMD_WIDTH);
  Race race = new_race();
  EACH_SLOT(s, team, Scores) {
    enter(race, load(values + start(team, p.values), s), load(ids + start(team, p.ids), s), s);
  }
  const Winner winner = winner_of(race, team);
  if (is_leader(team)) tokens[team.row] = int(winner.id);
}

// Ends a step of generation, with a thread for each row. `result` gets the rows' tokens, and then
// whether each goes on.
template <typename I>
[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void append_token(
    device const I* chosen [[buffer(0)]],
    device I* ids [[buffer(1)]],
    device I* unfinished [[buffer(2)]],
    device uchar* seen [[buffer(3)]],
    device I* counters [[buffer(4)]],
    device const I* ends [[buffer(5)]],
    device I* result [[buffer(6)]],
    constant AppendParams& p [[buffer(7)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  const Team team = team_of(p.rows, group, tid);
  if (!is_leader(team)) return;
  I goes_on = unfinished[start(team, p.unfinished)];
  const I token = p.ends == ABSENT || goes_on != 0 ? chosen[start(team, p.chosen)] : p.pad;
  for (int64_t n = 0; n < p.ends; ++n) goes_on = ends[n] == token ? 0 : goes_on;
  for (int64_t n = 0; n < p.counters; ++n) counters[n * p.rows.count + team.row] += 1;
  if (token >= 0 && token < p.vocabulary) seen[start(team, p.seen) + token] = 1;
  result[team.row] = ids[start(team, p.ids)] = token;
  result[p.rows.count + team.row] = unfinished[start(team, p.unfinished)] = goes_on;
}

// variants: score_pieces<T> for T in floats
// variants: find_cut<F> for F in float
// variants: apply_cut<F> for F in float
// variants: race_pieces<F> for F in float
// variants: choose_token<F> for F in float
// variants: append_token<I> for I in int64_t
