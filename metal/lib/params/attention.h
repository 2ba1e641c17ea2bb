#pragma once
#include "layout.h"

enum MaskKind { MASK_NONE, MASK_BOOL, MASK_FLOAT, MASK_AS_INPUT };
enum Pass { PASS_Q, PASS_K, PASS_V };

struct AttentionParams {
  Strides q;
  Strides k;
  Strides v;
  Strides y;      // backward: of its gradient
  Strides result; // backward: of the gradient that this pass computes
  Strides mask;
  int64_t mask_key_stride;
  int64_t plane;        // from one of a query's statistics to the next; 0 if they are not kept
  uint32_t first_group; // of this launch, where the work is cut into several
  uint32_t threads;
  uint32_t blocks; // groups for each head
  uint32_t heads;
  uint32_t sharing; // query heads for each head of keys
  uint32_t queries;
  uint32_t keys;
  uint32_t width;
  uint32_t causal;
  uint32_t mask_kind;
  uint32_t exclusive;
  float scale;
  float eps;
  uint32_t unused;
};

// Rows of heads, [batch, heads, tokens], visited in the order in which they lie in memory.
struct HeadRowsParams {
  Rows rows;
  Strides strides[5];
  RowScalar strength;
  uint32_t heads;
  uint32_t tokens;
  uint32_t by_token;
  uint32_t sharing;
  float eps;
  uint32_t wanted; // a bit for each gradient
};
