// The sequences of the gated delta rule, which lie end to end, and the segments of each.
#pragma once
#include "team.h"

#include "params/delta.h"

struct Sequence {
  uint begin;
  uint count;
  uint first_slot; // where the states of its segments are kept, one after another
};

INLINE Sequence sequence_at(device const int* bounds, uint i, constant DeltaShape& shape) {
  const uint begin = shape.packed ? uint(bounds[i]) : i * shape.length;
  const uint count = shape.packed ? uint(bounds[i + 1]) - begin : shape.length;
  return {begin, count, begin / SEGMENT_TOKENS + i};
}

struct Segment {
  uint sequence;
  uint begin;
  uint count; // 0 for a slot that no segment has
  bool is_first;
};

INLINE Segment segment_in(uint slot, device const int* bounds, constant DeltaShape& shape) {
  uint i = 0;
  for (uint end = shape.sequences; end - i > 1;) {
    const uint middle = i + (end - i) / 2;
    const bool reached = sequence_at(bounds, middle, shape).first_slot <= slot;
    i = reached ? middle : i;
    end = reached ? end : middle;
  }
  const Sequence whole = sequence_at(bounds, i, shape);
  const uint before = min((slot - whole.first_slot) * SEGMENT_TOKENS, whole.count);
  return {i, whole.begin + before, min(whole.count - before, uint(SEGMENT_TOKENS)), before == 0};
}

INLINE int64_t offset_of(constant TokenStrides& strides, uint token, uint head) {
  return token * strides.token + head * strides.head;
}

// In a contiguous tensor [tokens or states, value heads, width].
INLINE uint64_t row_of(constant DeltaShape& shape, uint i, uint head, uint64_t width) {
  return (uint64_t(i) * shape.heads + head) * width;
}

INLINE uint64_t state_of(constant DeltaShape& shape, uint i, uint head) {
  return row_of(shape, i, head, uint64_t(shape.key_width) * shape.value_width);
}
