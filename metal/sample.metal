// Choosing the next token. Nothing is sorted, and only `find_cut` gives a whole row to one group.
//
//   greedy:         score_pieces,                         choose_token
//   sampling:       score_pieces, find_cut, race_pieces,  choose_token
//   filter_logits:  score_pieces, find_cut, apply_cut
//
// Token ids are held as floats, which are exact up to 2^24.
#include "maths.h"
#include "report.h"
#include "team.h"

#include "params/sample.h"

typedef Unrolled<PackOf<float>, PIECE_TOKENS / 32, 2> Scores;

// The `real`s that a slot has in use.
#define EACH_REAL(i, s)  \
  EACH(i, Scores::reals) \
    if (i < s.accesses * Scores::access_reals)

// The run of `threads` GPU threads that this one is in. With a constant for a team's size, its
// reductions have no branches.
INLINE Team of_size(Team team, uint threads) {
  team.size = SIMD_WIDTH > 1 ? threads : 1;
  team.rank = team.tid % team.size;
  return team;
}

// This thread's SIMD group, on a piece of its row.
INLINE Team on_piece(Team team, uint piece, constant Vocabulary& vocabulary) {
  team = of_size(team, SIMD_WIDTH);
  team.piece = piece;
  team.column = piece * PIECE_TOKENS;
  team.width = min(uint(PIECE_TOKENS), vocabulary.size - piece * PIECE_TOKENS);
  return team;
}

// For a grid whose rows are the pieces of all rows of scores.
INLINE Team team_on_piece(Team given, constant Vocabulary& vocabulary) {
  Team team = on_piece(given, uint(given.row) % vocabulary.pieces, vocabulary);
  team.row = uint(given.row) / vocabulary.pieces;
  team.width = given.width > 0 ? team.width : 0;
  return team;
}

// The column, within the piece, of a slot's i-th `real`.
INLINE uint column_at(Slot<Scores> s, int i) {
  return column_of(s, i / Scores::access_reals, i % Scores::access_reals);
}

INLINE Scores ids_at(Team team, Slot<Scores> s) {
  Scores ids;
  EACH(i, Scores::reals) ids.v[i] = counting_from(float(uint(team.column) + column_at(s, i)));
  return ids;
}

// A running argmax, as torch's: the first NaN wins, or else the first of the largest.
struct Race {
  real value;
  real id;
  real first_nan;
};

struct Winner {
  float value;
  float id;
};

INLINE Race new_race() {
  return Race{splat(-INFINITY), splat(0.0f), splat(INFINITY)};
}

// Each thread must enter its ids in rising order.
INLINE void enter(thread Race& race, Scores values, Scores ids, Slot<Scores> s) {
  values = padded(values, s, -INFINITY);
  EACH_REAL(i, s) {
    const real x = values.v[i];
    race.id = x > race.value ? ids.v[i] : race.id;
    race.value = x > race.value ? x : race.value;
    race.first_nan = min(race.first_nan, x == x ? splat(INFINITY) : ids.v[i]);
  }
}

// For a team within one SIMD group.
INLINE Winner winner_of(Race race, Team team) {
  const float first_nan = -across_lanes<Larger>(max_of(-race.first_nan), team.size);
  const float value = across_lanes<Larger>(max_of(race.value), team.size);
  const float id =
      -across_lanes<Larger>(max_of(race.value == value ? -race.id : splat(-INFINITY)), team.size);
  return first_nan < INFINITY ? Winner{NAN, first_nan} : Winner{value, id};
}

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

// A thread's share of some numbers: `count` of them, a team's size apart. The shares interleave,
// and may differ in length.
struct Share {
  device const float* first;
  uint count;
};

// In the order of top-k, where a NaN is as large as can be.
INLINE real ranked(real x) {
  return x == x ? x : splat(INFINITY);
}

// The share's numbers from the i-th on, and -inf past its end.
INLINE real read_share(Share share, uint i, Team team) {
  const real x = read_real(share.first + i * team.size, 0, i < share.count ? share.count - i : 0);
  return keep_before(ranked(x), i, share.count, -INFINITY);
}

// Unlike `across_team`, this leaves `scratch` free for the next use.
template <typename Op>
INLINE float across_group(real x, Team team, threadgroup float* scratch) {
  float own = element(x, 0);
  EACH(j, REAL_WIDTH - 1) own = Op::combine(own, element(x, j + 1));
  const float all = across_team<Op>(own, team, scratch);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return all;
}

// What a number weighs in a search.
struct ByCount {};
struct ByMass {
  float top;
};
INLINE real weight_of(real, ByCount) {
  return splat(1.0f);
}
INLINE real weight_of(real x, ByMass by) {
  return precise::exp(x - by.top);
}

// A thread's numbers on the two sides of a bound.
struct Split {
  real weight; // of those that reach the bound
  real least_above;
  real largest_below;
};

template <typename By>
INLINE Split split_at(float bound, Share share, By by, Team team) {
  constexpr uint TOGETHER = 4, SUMMED = 32 * TOGETHER * REAL_WIDTH;
  Split split = {splat(0.0f), splat(INFINITY), splat(-INFINITY)};
  for (uint first = 0; first < share.count; first += SUMMED) {
    real recent = splat(0.0f); // a sum in two levels stays accurate along a whole row
    for (uint i = first; i < min(first + SUMMED, share.count); i += TOGETHER * REAL_WIDTH) {
      real x[TOGETHER];
      EACH(j, TOGETHER) x[j] = read_share(share, i + j * REAL_WIDTH, team);
      EACH(j, TOGETHER) {
        recent += x[j] >= bound ? weight_of(x[j], by) : splat(0.0f);
        split.least_above = min(split.least_above, x[j] >= bound ? x[j] : splat(INFINITY));
        split.largest_below = max(split.largest_below, x[j] >= bound ? splat(-INFINITY) : x[j]);
      }
    }
    split.weight += recent;
  }
  return split;
}

struct Found {
  float number;
  float ahead; // the weight of the larger numbers
};

// Going down from `high`, the number at which the weight of the team's numbers reaches `wanted`;
// or `low`, if it has not by then. Each step halves the range and then shrinks it to the numbers
// that are in it, so a few steps settle a few numbers, however they are spread.
template <typename By>
INLINE Found search(Share share,
                    By by,
                    float wanted,
                    float low,
                    float high,
                    Team team,
                    threadgroup float* scratch) {
  float ahead = 0.0f;
  while (low < high) {
    const float middle = 0.5f * low + 0.5f * high;
    const Split split = split_at(middle > low && middle < high ? middle : high, share, by, team);
    const float weight = across_group<Plus>(split.weight, team, scratch);
    if (weight >= wanted) {
      low = -across_group<Larger>(-split.least_above, team, scratch);
    } else {
      high = across_group<Larger>(split.largest_below, team, scratch);
      ahead = weight;
    }
  }
  return Found{low, ahead};
}

// Copies the row's scores that reach `least`, and their ids, to the threads' shares of
// `candidates` and `ids`. Returns the length of this thread's.
INLINE uint gather(device float* candidates,
                   device float* ids,
                   float least,
                   device const float* scores,
                   device const float* tops,
                   constant Vocabulary& vocabulary,
                   Team team) {
  uint count = 0;
  // The SIMD groups take the pieces in turn.
  for (uint n = team.rank / SIMD_WIDTH; n < vocabulary.pieces; n += team.size / SIMD_WIDTH) {
    if (tops[n] < least) continue;
    const Team piece = on_piece(team, n, vocabulary);
    EACH_SLOT(s, piece, Scores) {
      const Scores x = padded(load(scores + piece.column, s), s, -INFINITY);
      EACH_REAL(i, s) {
        const real keys = ranked(x.v[i]);
        if (max_of(keys) < least) continue;
        EACH(j, REAL_WIDTH) { // without a branch: one that falls short is overwritten
          candidates[count * team.size] = element(keys, j);
          ids[count * team.size] = float(uint(piece.column) + column_at(s, i) + j);
          count += element(keys, j) >= least;
        }
      }
    }
  }
  return count;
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

INLINE Cut cut_of(device const Cut* cuts, Team team) {
  return Cut{cuts[team.row].score, cuts[team.row].id, cuts[team.row].top};
}

// The scores, with -inf for those that the cut or min-p removes.
INLINE Scores kept(Scores x, Scores ids, Cut cut, float log_min_p) {
  EACH(i, Scores::reals) {
    const real score = x.v[i];
    const auto under_cut = (score < cut.score) | ((score == cut.score) & (ids.v[i] < cut.id));
    x.v[i] = (under_cut | (score - cut.top < log_min_p)) ? splat(-INFINITY) : score;
  }
  return x;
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
