#pragma once
#include "layout.h"

enum MaskKind { MASK_NONE, MASK_BOOL, MASK_FLOAT, MASK_AS_INPUT };
// The input whose gradient a backward launch computes.
enum Pass { PASS_Q, PASS_K, PASS_V };

struct AttentionParams {
  HeadStrides q;
  HeadStrides k;
  HeadStrides v;
  HeadStrides y;      // backward: of its gradient
  HeadStrides result; // backward: of the gradient that this pass computes
  HeadStrides mask;   // its `token` is the query
  RowScalar sinks;    // minus infinity, from the host, if there are none
  int64_t mask_key_stride;
  int64_t plane;        // the first stride of statistics [n, batch, heads, queries]; 0 if absent
  uint32_t first_group; // of this launch, where the work is cut into several
  uint32_t threads;
  uint32_t blocks; // threadgroups for each head
  uint32_t heads;
  uint32_t sharing; // query heads for each head of keys
  uint32_t queries;
  uint32_t keys;
  uint32_t width;
  uint32_t behind; // query i sees the keys from i - behind
  uint32_t ahead;  // to i + ahead
  uint32_t mask_kind;
  uint32_t exclusive;
  uint32_t capped;
  float scale;
  float cap; // a capped score is cap * tanh(cap_scale * product)
  float cap_scale;
  float eps;
  uint32_t unused;
};

// Rows of heads, [batch, heads, tokens], visited in the order in which they lie in memory.
struct HeadRows {
  Rows rows;
  uint32_t heads;
  uint32_t tokens;
  uint32_t by_token; // whether memory is [batch, tokens, heads]
  uint32_t unused;
};

struct HeadDotsParams {
  HeadRows grid;
  HeadStrides dy;
  HeadStrides y;
};

struct XsaParams {
  HeadRows grid;
  HeadStrides y;
  HeadStrides v;
  HeadStrides out; // backward: of its gradient
  HeadStrides dy;  // backward only, as is dv
  HeadStrides dv;
  RowScalar strength; // one for each head
  uint32_t sharing;   // heads of y for each head of v
  float eps;
  uint32_t dy_wanted;
  uint32_t dv_wanted;
  uint32_t d_strength_wanted;
  uint32_t unused;
};
