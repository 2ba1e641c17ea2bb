// Kernels that take attention heads a row at a time.
#pragma once
#include "team.h"

#include "params/attention.h"

struct HeadRow {
  uint batch;
  uint head;
  uint token;
};

INLINE HeadRow head_row(Team team, constant HeadRows& p) {
  const uint row = uint(team.row), inner = p.by_token ? p.heads : p.tokens;
  const uint batch = row / (p.heads * p.tokens), rest = row - batch * p.heads * p.tokens;
  const uint outer = rest / inner;
  return p.by_token ? HeadRow{batch, rest - outer * inner, outer}
                    : HeadRow{batch, outer, rest - outer * inner};
}

INLINE int64_t offset_of(constant HeadStrides& strides, HeadRow at) {
  return offset_of(strides, at.batch, at.head, at.token);
}

// The row's index in a contiguous tensor [batch, heads, tokens].
INLINE uint index_of(HeadRow at, constant HeadRows& p) {
  return (at.batch * p.heads + at.head) * p.tokens + at.token;
}

// <y, v> / max(norm(v), eps)^2: how much of v there is in y. It is exactly 1 when y is v, also
// where division is approximate.
INLINE real share_along(real y_dot_v, real v_dot_v, float eps) {
  const real floored = v_dot_v < eps * eps ? splat(eps * eps) : v_dot_v;
  return floored == 0.0f ? splat(0.0f) : y_dot_v == floored ? splat(1.0f) : y_dot_v / floored;
}
