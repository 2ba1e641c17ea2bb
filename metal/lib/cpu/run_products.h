// The sums of packed.h's matrix-vector product on CPUs, which are short of instructions, not of
// bandwidth. A span of the input is prepared once, in the cache, for all of a team's rows. Those
// then go by a few at a time, and the offsets are added apart, a register of groups at a time.
#pragma once

// The commonest format has terms that take 12 instructions for 8, where `code_at` takes 17. A code
// times 8 is the low byte of the bfloat 8 + code / 2, and two of those make a word. Shifted, the
// word is the first as a float. As it is, it is the second, plus 2^-16 times the first, plus
// PAIR_EXCESS. A lane has codes 4 j to 4 j + 3 of each half of a chunk, which needs one scale for
// the chunk.
template <typename F>
constexpr bool has_pairs() {
  return means<F>(INTEGER) && F::bits == 4 && F::least_group >= CHUNK_CODES;
}
constexpr float PAIR_EXCESS = 0x4100 * 0x1p-20f - 8 * 0x1p-16f;

template <typename F>
constexpr float term_unit(int i) {
  return has_pairs<F>() ? 0.5f : unit_of<F>(i);
}

template <typename F, int Count>
INLINE real term_at(const Codes<F, Count>& codes, int i) {
  if constexpr (!has_pairs<F>()) return code_at(codes, i);
  const Uints word = codes.words[0];
  const Uints bytes = i < 4 ? (word & 0x0f0f0f0fu) << 3 : (word & 0xf0f0f0f0u) >> 1;
  const Uints pairs = zipped_bytes(bytes, Uints{} + 0x41414141u, i / 2 % 2);
  return real(i % 2 ? pairs : pairs << 16);
}

// In each 16 bytes, the first or the second half of a's and b's elements, in turn.
template <int Second>
struct ZipQuads {
  static constexpr int from(int lane) {
    return lane % 2 * REAL_WIDTH + lane / 4 * 4 + 2 * Second + lane / 2 % 2;
  }
};

// From a row's order to one register for each term.
template <typename F>
INLINE Pack<1, 8> by_term(Pack<1, 8> p) {
  p = by_lane(p);
  Pack<1, 8> x = p;
  EACH(i, has_pairs<F>() ? 4 : 0) {
    const int term = i % 2 * 4 + i / 2; // the low nibbles come first
    x.v[term] = shuffled<ZipQuads<0>>(p.v[i], p.v[4 + i]);
    x.v[term + 2] = shuffled<ZipQuads<1>>(p.v[i], p.v[4 + i]);
  }
  return x;
}

// Changes x, and what the sum starts from, so that the terms count only for their codes.
template <typename F>
INLINE void cancel_excess(Pack<1, 8>& x, real total, real& start) {
  if constexpr (!has_pairs<F>()) return;
  const real seconds = (x.v[1] + x.v[3]) + (x.v[5] + x.v[7]);
  start = fma(total, -16.0f, fma(seconds, -PAIR_EXCESS, start));
  EACH(i, 4) x.v[2 * i] = fma(x.v[2 * i + 1], -0x1p-16f, x.v[2 * i]);
}

// One step of a vector, ready for the terms.
struct StepInput {
  Pack<1, 8> x;
  real start; // of the sum
};

// A register in which each lane has the sum of its group's lanes.
INLINE real group_totals(real x, uint group_log2) {
  UNROLL for (int distance = 1; distance < REAL_WIDTH; distance *= 2) {
    if (uint(distance * RUN_CODES) >= 1u << group_log2) break;
    real other = x;
    EACH(i, REAL_WIDTH) other[i] = x[i ^ distance];
    x += other;
  }
  return x;
}

// sums[r] += <row r's offsets, totals>, where `totals` is zero outside these groups.
template <typename T>
__attribute__((noinline)) void add_offsets_as(real* sums, const float* totals, Groups groups) {
  for (uint group = groups.first; group < groups.end; group += REAL_WIDTH) {
    const uint at = groups.register_at(group);
    const real all = read_real(totals + (REAL_WIDTH + at - groups.first), 0, REAL_WIDTH);
    const real fresh = positions() < int(group - at) ? real{} : all;
    groups.each_row<T>(at, [=](int r, real offsets) { sums[r] = fma(offsets, fresh, sums[r]); });
  }
}

// Not inlined, so that the kernels which are compiled together share it.
template <int M, typename F, int R>
__attribute__((noinline)) void add_run_products(Partial<M, R>& __restrict sums,
                                                const PackedRows<F, R>& rows,
                                                Input input,
                                                const Vectors& p,
                                                Team team) {
  // The rows whose multiply-adds take turns, and share the loads of the input.
  constexpr int B = M == 1 ? 3 : 2;
  static_assert(R / 2 % B == 0);
  constexpr uint SPAN = 2048 / M, STEP_BYTES = STEP_COLUMNS / 8 * F::bits;
  constexpr float UNIT = term_unit<F>(0);
  const uint width = team.width, log2 = rows.packing.group_log2, kind = rows.packing.scale_kind;
  const bool has_offsets = adds_offsets<F>(rows.packing);

  // The processor's own prefetcher loses track of several short rows. So each step asks for as many
  // codes as it uses, in the order of their addresses: from a little further on if the rows are
  // read whole, and else from those that the next team takes.
  const uint span = min(SPAN, uint(HELD_GROUPS) << log2);
  const uint64_t next_team = rows.first[0].codes == rows.first[1].codes ? R : R / 2;
  const uchar* ahead[2];
  EACH(h, 2) {
    const uint64_t stride = rows.first[h].code_stride;
    ahead[h] =
        codes_of_row(rows, h * R / 2) + (width <= span ? B * stride + 1024 : next_team * stride);
  }

  for (uint first = 0, end; first < width; first = end) {
    end = min(first + span, width);
    const uint whole_steps = (end - first) / STEP_COLUMNS, rest = (end - first) % STEP_COLUMNS;
    const int passes = rest > 0 ? 2 : 1; // the second is for a last step that is not whole
    Groups groups = groups_of(rows, first, end, width);
    alignas(real) HeldScales scales[R], totals[M] = {};
    hold<F>(scales, groups, kind);

    struct Step {
      StepInput vectors[M];
      Ints groups;
      uint64_t scale_at;
    } steps[SPAN / STEP_COLUMNS];
    for (uint s = 0, column = first; column < end; ++s, column += STEP_COLUMNS) {
      const uint scale_at = REAL_WIDTH + (column >> log2) - groups.first;
      steps[s].scale_at = scale_at;
      steps[s].groups = lane_groups(column, width, log2);
      Pack<1, 8> given[M];
      load_input(given, sums, input, column, p, width);
      IN_TILE(m, M) {
        Pack<1, 8> x = by_term<F>(given[m]);
        const real total =
            ((x.v[0] + x.v[1]) + (x.v[2] + x.v[3])) + ((x.v[4] + x.v[5]) + (x.v[6] + x.v[7]));
        real start = total * (-zero_of<F>(rows.packing) * UNIT);
        EACH(i, 8) x.v[i] *= UNIT / term_unit<F>(i);
        cancel_excess<F>(x, total * UNIT, start);
        steps[s].vectors[m] = {x, start};
        if (!has_offsets) continue;
        const real sum = group_totals(total * UNIT, log2);
        for (uint lane = 0, at = scale_at; lane < REAL_WIDTH; lane += (1u << log2) / RUN_CODES)
          totals[m][at++] += sum[lane];
      }
    }

    IN_TILE(batch, R / B) {
      const int r = batch * B;
      const uchar* next = ahead[half_of<R>(r)];
      const uchar* codes[B];
      real held[B][M];
      EACH(b, B) {
        codes[b] = codes_of_row(rows, r + b) + first / 8 * F::bits;
        EACH(m, M) held[b][m] = sums.at[m][r + b];
      }
      LastStep<F> last[B];
      const Step* step = steps;
      IN_TILE(is_last, passes) {
        if (is_last)
          EACH(b, B) codes[b] = last[b].of(codes[b] + whole_steps * STEP_BYTES, rest);
        const uint64_t bytes = (is_last ? 1 : whole_steps) * STEP_BYTES;
        for (uint64_t at = 0; at < bytes; at += STEP_BYTES, next += B * STEP_BYTES, ++step) {
          prefetch<B * STEP_BYTES>(next);
          Codes<F, RUN_CODES> runs[B];
          real dots[B][M];
          EACH(b, B) {
            runs[b] = codes_at<F>(codes[b] + at);
            EACH(m, M) dots[b][m] = step->vectors[m].start;
          }
          // From the last term down, after which `code_at` no longer needs a word as it was loaded.
          UNROLL for (int i = RUN_CODES - 2; i >= 0; i -= 2) {
            EACH(b, B)
              EACH(j, 2) {
                const real term = term_at(runs[b], i + 1 - j);
                EACH(m, M) dots[b][m] = fma(term, step->vectors[m].x.v[i + 1 - j], dots[b][m]);
              }
          }
          EACH(b, B) {
            const real scale = spread(scales[r + b] + step->scale_at, step->groups);
            EACH(m, M) held[b][m] = fma(dots[b][m], scale, held[b][m]);
          }
        }
      }
      EACH(b, B)
        EACH(m, M) sums.at[m][r + b] = held[b][m];
      ahead[half_of<R>(r)] = next;
    }

    if (!has_offsets) continue;
    groups.which = &FirstRow::offsets;
    IN_TILE(m, M) {
      kind == SCALAR_BFLOAT     ? add_offsets_as<bfloat>(sums.at[m], totals[m], groups)
          : kind == SCALAR_HALF ? add_offsets_as<half>(sums.at[m], totals[m], groups)
                                : add_offsets_as<float>(sums.at[m], totals[m], groups);
    }
  }
}
