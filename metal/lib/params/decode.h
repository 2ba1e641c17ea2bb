#pragma once
#include "params/rope.h"

// The largest head size of decode attention.
#define WIDEST_DECODE_HEAD 512
// A GPU's threadgroup in decode attention.
#define DECODE_THREADS 128
// The query heads that share one reading of their keys and values. More of the widest would fit
// neither in registers nor in Apple's threadgroup memory.
#define BLOCK_HEADS(width) ((width) > 256 ? 2 : 4)
// Each split of a query's keys but the last has a multiple of this many.
#define SPLIT_STEP 32
// The channels of one head whose splits a threadgroup combines.
#define COMBINED_CHANNELS 32

struct CacheWriteParams {
  RopeParams rope; // its heads are q's, k's and v's, and k's output is the cache
  RopeOperand v;
  Operand lengths;
  uint32_t capacity;
  uint32_t key_heads;
};

// The result is [batch, queries, heads, width]. Each of its rows has `splits` partial results:
// `width` weighted sums in one buffer, and the largest score and the sum of weights in another.
struct SplitResults {
  RowScalar sinks; // minus infinity, from the host, if there are none
  uint32_t heads;
  uint32_t width;
  uint32_t splits;
  uint32_t first_group; // of this launch, where the work is cut into several
};

struct DecodeParams {
  HeadStrides q;
  HeadStrides keys;
  HeadStrides values;
  Operand lengths;
  Operand starts;
  SplitResults results;
  uint32_t row_groups; // threadgroups for each row of the batch
  uint32_t queries;
  uint32_t sharing; // query heads for each head of keys
  uint32_t capacity;
  uint32_t window; // at most the capacity
  uint32_t capped;
  float cap_scale; // a capped score is scale * tanh(cap_scale * product)
  float scale;     // and any other is scale * product
};
