// A team: the threads that share one piece of one row, and their reductions.
#pragma once
#include "pack.h"

// After pack.h, which brings the integer types.
#include "layout.h"

struct Team {
  uint64_t row;
  uint64_t column; // where the piece starts
  uint piece;
  uint width; // of the piece; 0 past the last row, where a team only keeps the barriers
  uint size;  // a power of two
  uint rank;  // of this thread
  uint tid;
};

INLINE Team team_of(constant Rows& rows, uint group, uint tid) {
  const uint size_log2 = SIMD_WIDTH > 1 ? rows.team_size_log2 : 0;
  const uint block = rows.pieces == 1 ? group : rows.count == 1 ? 0 : group / rows.pieces;
  const uint64_t row = uint64_t(block) * rows.teams + (tid >> size_log2);
  Team team;
  team.row = row < rows.count ? row : 0;
  team.piece = group - block * rows.pieces;
  team.column = uint64_t(team.piece) * rows.piece_width;
  const uint last_width = uint(rows.width - team.column);
  team.width = row >= rows.count ? 0 : team.piece + 1 < rows.pieces ? rows.piece_width : last_width;
  team.size = 1u << size_log2;
  team.rank = tid & (team.size - 1);
  team.tid = tid;
  return team;
}

// Where the team's piece starts, in a buffer with this row stride.
INLINE int64_t start(Team team, int64_t stride) {
  return int64_t(team.row) * stride + int64_t(team.column);
}

INLINE int64_t offset_of(constant Strides& strides, uint i, uint j, uint k) {
  return i * strides.at[0] + j * strides.at[1] + k * strides.at[2];
}

// The same threads, on a row of another width.
INLINE Team with_width(Team team, uint width) {
  team.width = width;
  return team;
}

// Visits a piece in blocks of `packs` packs for each thread.
#define EACH_BLOCK(block, team, P, packs) \
  for (uint block = 0; block < team.width; block += team.size * P::size * packs)

// A CPU checks at every access whether the row ends there. So its hottest loops take a row's whole
// blocks of `elements` first, as an `endless` team, and then the rest. A GPU masks its accesses,
// and all of the row is its rest.
#define EACH_WHOLE_BLOCK(block, team, elements) \
  for (uint block = 0; block < whole_part(team, elements); block += elements)
#define EACH_REST_BLOCK(block, team, elements, P, packs)            \
  for (uint block = whole_part(team, elements); block < team.width; \
       block += team.size * P::size * packs)

INLINE uint whole_part(Team team, uint elements) {
  return SIMD_WIDTH > 1 ? 0 : team.width / elements * elements;
}

INLINE Team endless(Team team) {
  return with_width(team, ~0u);
}

template <int Elements, typename T>
INLINE void prefetch_block(device const T* first) {
  constexpr int line = 64 / sizeof(T);
  EACH(i, (Elements + line - 1) / line) prefetch(first + i * line);
}

// How many elements ahead a streaming loop asks for its operands, since a CPU's own prefetcher
// stops at the end of each page. An output's next page may not exist yet, and asking for it is
// slow.
#define READ_AHEAD 1024
#define WRITE_AHEAD 64

// This thread's k-th pack in a block. Without vector accesses, neighbouring threads take
// neighbouring elements instead, so that the GPU can still merge their accesses.
template <typename P>
INLINE Slot slot(Team team, uint block, int k, bool contiguous = ALIGNED) {
  const uint base = block + k * team.size * P::size;
  return contiguous ? Slot{base + team.rank * P::size, 1, team.width}
                    : Slot{base + team.rank, team.size, team.width};
}

// The same for kernels that sum a row. Which thread has which element depends on the width
// alone, so a row gives the same bits wherever it lies in memory.
template <typename P>
INLINE Slot ordered_slot(Team team, uint block, int k) {
  return slot<P>(team, block, k, ALIGNED || team.width % P::size == 0);
}

struct Plus {
  static INLINE float combine(float a, float b) { return a + b; }
};
// Drops a NaN; kernels let it through their sums instead.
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

// For each number that a team combines.
#define SCRATCH_FLOATS (MAX_THREADS / 32)

// Combines each of N numbers over the team, and gives every thread the same bits. The whole group
// must call it. Before `scratch` is used again, every thread must have passed another barrier.
template <typename Op, int N>
INLINE void each_across_team(thread float* x, Team team, threadgroup float* scratch) {
  EACH(n, N) x[n] = across_lanes<Op>(x[n], team.size);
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

template <int N>
INLINE void add_dot(thread LongSum& sum, Pack<N> a, Pack<N> b) {
  sum.recent = add_dot(sum.recent, a, b);
  if (++sum.terms % 64 == 0) {
    sum.earlier += sum.recent;
    sum.recent = splat(0.0f);
  }
}

INLINE float team_sum(LongSum sum, Team team, threadgroup float* scratch) {
  return across_team<Plus>(sum_of(sum.earlier + sum.recent), team, scratch);
}

// Without branches, so that a GPU can have the scalar and the data in flight together.
INLINE float row_scalar(device const uchar* buffer, constant RowScalar& scalar, uint64_t row) {
  const int64_t i = int64_t(row) * scalar.stride;
  const uint kind = scalar.kind;
  const float f = load_one(reinterpret_cast<device const float*>(buffer) + i, kind == SCALAR_FLOAT);
  const float h = load_one(reinterpret_cast<device const half*>(buffer) + i, kind == SCALAR_HALF);
  const float b =
      load_one(reinterpret_cast<device const bfloat*>(buffer) + i, kind == SCALAR_BFLOAT);
  return f + h + b + scalar.host_value; // all but one are zero
}
