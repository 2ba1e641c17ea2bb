// A team: the threads of a threadgroup that share one piece of one row. This file has their loops
// over it, and their reductions.
#pragma once
#include "slot.h"

// After slot.h, which brings the integer types.
#include "layout.h"

struct Team {
  uint64_t row;
  uint64_t column; // where the piece starts
  uint piece;
  uint width; // of the piece; 0 for a spare team past the last row, which must still reach barriers
  uint size;  // threads, a power of two
  uint rank;  // this thread's index in the team
  uint tid;   // and in the threadgroup
  bool sums;  // see `summing`
  bool once;  // see IN_EITHER_CASE
};

// A kernel whose rows are never cut into pieces is spared some arithmetic if it says so.
INLINE Team team_of(constant Rows& rows, uint group, uint tid, bool whole_rows = false) {
  const uint size_log2 = team_size_log2(rows.team_size_log2);
  const uint pieces = whole_rows ? 1 : rows.pieces;
  const uint block = pieces == 1 ? group : rows.count == 1 ? 0 : group / pieces;
  const uint64_t row = uint64_t(block) * rows.teams + (tid >> size_log2);
  Team team;
  team.row = row < rows.count ? row : 0;
  team.piece = group - block * pieces;
  team.column = uint64_t(team.piece) * rows.piece_width;
  const uint last_width = uint(rows.width - team.column);
  team.width = row >= rows.count ? 0 : team.piece + 1 < pieces ? rows.piece_width : last_width;
  team.size = 1u << size_log2;
  team.rank = tid & (team.size - 1);
  team.tid = tid;
  team.sums = team.once = false;
  return team;
}

// Where the team's piece starts in an operand.
INLINE int64_t start(Team team, constant Operand& operand) {
  return int64_t(team.row) * operand.stride + int64_t(team.column);
}

INLINE bool is_given(constant Operand& operand) {
  return operand.stride != ABSENT;
}

INLINE int64_t offset_of(constant HeadStrides& strides, uint batch, uint head, uint token) {
  return batch * strides.batch + head * strides.head + token * strides.token;
}

// True in one thread of each team that has a row: the one that writes a result of the whole row.
INLINE bool is_leader(Team team) {
  return team.rank == 0 && team.width > 0;
}

// The same threads, on a row of another width.
INLINE Team with_width(Team team, uint width) {
  team.width = width;
  return team;
}

// For a loop that sums a row. Which thread gets which element then depends on the width alone, not
// on the row's alignment, so the sum has the same bits wherever the row lies in memory.
INLINE Team summing(Team team) {
  team.sums = true;
  return team;
}

// This thread's first slot of a loop that masks every access. Without vector instructions, adjacent
// threads take adjacent elements, so that the GPU can still coalesce their accesses.
template <typename P>
INLINE Slot<P> first_slot(Team team) {
  Slot<P> s;
  s.column = 0;
  s.end = team.width;
  s.threads = team.size;
  s.rank = team.rank;
  s.contiguous = ALIGNED || (team.sums && team.width % P::access_size == 0);
  s.accesses = P::accesses;
  s.whole = false;
  return s;
}

// The loops over a team's piece of a row. Each turn gives this thread a Slot<P> called `s`.
//
// EACH_SLOT(s, team, P) is the usual one. How it treats the row's end is up to the target.
//
// EACH_SLOT_WITH(s, team, P, hint) is the same, told which memory comes next. cpu/loops.h defines
// the hints; a GPU does not evaluate them.
//
// EACH_MASKED_SLOT(s, team, P) gives every turn all of P's accesses, masked past the row's end. It
// is for a kernel whose rounding depends on how many elements a turn has.
//
// EACH_SUM(r, count) is EACH over a team's sums, which a CPU unrolls only if they are few.
//
// takes_one_turn<P>(team) is true if EACH_SLOT is sure to turn at most once. A pack from one loop
// is then still the right one in the next, and need not be loaded again.
//
// A body may be compiled several times over, so it must not `break`.
#define EACH_MASKED_SLOT(s, team, P) \
  for (Slot<P> s = first_slot<P>(team); s.column < s.end; s.column += span_of(s, s.accesses))

#include "loops.h"

// Makes a copy of what follows for each value of `held`, which there is a constant: whether whole
// rows take one turn. All of a threadgroup takes the same copy, so that may have barriers. The
// unaligned form keeps its loops, without which it would need too many registers.
#define IN_EITHER_CASE(held, team, P, rows)               \
  UNROLL for (int held = 0; held < 2;                     \
              ++held,                                     \
              team.once =                                 \
                  false) if (team.once = ALIGNED && held, \
                             held == takes_one_turn<P>(with_width(team, uint(rows.width))))

struct Plus {
  static INLINE float combine(float a, float b) { return a + b; }
};
// Drops a NaN. A kernel that must pass one on does so through a sum.
struct Larger {
  static INLINE float combine(float a, float b) { return max(a, b); }
};

// Combines x over each aligned run of `lanes` lanes. The whole SIMD group must call it.
template <typename Op>
INLINE float across_lanes(float x, uint lanes) {
  UNROLL for (uint distance = 1; distance < SIMD_WIDTH; distance *= 2) {
    if (distance < lanes) x = Op::combine(x, simd_shuffle_xor(x, ushort(distance)));
  }
  return x;
}

// The threadgroup memory needed to combine one number over a team: a float for each SIMD group.
#define SCRATCH_FLOATS (MAX_THREADS / 32)

// Combines each of N numbers over the team, and gives every thread the same bits. The whole
// threadgroup must call it, and must pass another barrier before it uses `scratch` again.
template <typename Op, int N>
INLINE void each_across_team(thread float* x, Team team, threadgroup float* scratch) {
  // All N take each step together, so that their shuffles do not wait for each other.
  UNROLL for (uint distance = 1; distance < SIMD_WIDTH; distance *= 2) {
    if (distance >= team.size) break;
    EACH(n, N) x[n] = Op::combine(x[n], simd_shuffle_xor(x[n], ushort(distance)));
  }
  if (team.size <= SIMD_WIDTH) return;
  if (team.tid % SIMD_WIDTH == 0) {
    EACH(n, N) scratch[team.tid / SIMD_WIDTH * N + n] = x[n];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  scratch += (team.tid - team.rank) / SIMD_WIDTH * N;
  EACH(n, N) x[n] = scratch[n];
  UNROLL for (uint i = 1; i < SCRATCH_FLOATS; ++i) {
    if (i >= team.size / SIMD_WIDTH) break;
    EACH(n, N) x[n] = Op::combine(x[n], scratch[i * N + n]);
  }
}

template <typename Op>
INLINE float across_team(float x, Team team, threadgroup float* scratch) {
  each_across_team<Op, 1>(&x, team, scratch);
  return x;
}

// A running sum in two levels, whose error grows slowly even along a very wide row.
struct LongSum {
  real recent;
  real earlier;
  uint terms;
};

INLINE LongSum empty_sum() {
  return LongSum{splat(0.0f), splat(0.0f), 0};
}

template <typename P>
INLINE void add_dot(thread LongSum& sum, P a, P b, Slot<P> s) {
  EACH_ACCESS(k, s, P) {
    sum.recent += dot_of(part(a, k), part(b, k));
    if (++sum.terms % 64 == 0) {
      sum.earlier += sum.recent;
      sum.recent = splat(0.0f);
    }
  }
}

INLINE float total_of(LongSum sum) {
  return sum_of(sum.earlier + sum.recent);
}

INLINE float team_sum(LongSum sum, Team team, threadgroup float* scratch) {
  return across_team<Plus>(total_of(sum), team, scratch);
}

// The element type of a buffer of float, half or bfloat, whose `RowScalar` says which.
typedef uchar AnyFloat;

// A sum, not a switch: where absent loads are masked, this then has no branch to wait at. It is
// zero for SCALAR_ON_HOST.
INLINE float load_any(device const AnyFloat* buffer, uint kind, int64_t i) {
  const float f = load_one(reinterpret_cast<device const float*>(buffer) + i, kind == SCALAR_FLOAT);
  const float h = load_one(reinterpret_cast<device const half*>(buffer) + i, kind == SCALAR_HALF);
  const float b =
      load_one(reinterpret_cast<device const bfloat*>(buffer) + i, kind == SCALAR_BFLOAT);
  return f + h + b; // all but one are zero
}

INLINE float row_scalar(device const AnyFloat* buffer, constant RowScalar& scalar, uint64_t row) {
  return load_any(buffer, scalar.kind, int64_t(row) * scalar.stride) + scalar.host_value;
}
