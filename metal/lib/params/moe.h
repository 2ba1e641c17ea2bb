// A choice is a token together with one of the k experts that it was routed to.
#pragma once
#include "params/linear.h"

// The outputs that a team takes of a matrix that is stored by columns, on a CPU and on a GPU.
#define COLUMN_OUTPUTS(simd_width) ((simd_width) == 1 ? 128 : 32)

// The strides of a tensor [tokens, k] or [tokens, k, width].
struct ChoiceStrides {
  int64_t token;
  int64_t choice;
};

// The routing weight of each choice.
struct Choices {
  RowScalar weights; // with stride 1, so that `strides` can give the index
  ChoiceStrides strides;
  uint32_t count; // k
  uint32_t unused;
};

struct CombineParams {
  Rows rows; // one for each token
  Operand y;
  ChoiceStrides values;
  Choices choices;
};

// A group of experts is a bit of a word.
#define MOST_GROUPS 32

struct RouteParams {
  Rows rows; // one for each token
  Operand logits;
  RowScalar bias; // one for each expert, as are the scales
  RowScalar scales;
  uint32_t choices; // k
  uint32_t renormalise;
  uint32_t by_logit; // whether the choice follows the logits alone, under a softmax
  uint32_t sigmoid;
  uint32_t groups;
  uint32_t top_groups;
  float scale;
  uint32_t unused;
};

struct Experts {
  WeightLayout layout;
  uint32_t count;
  uint32_t rows;   // outputs of one expert
  uint32_t blocks; // teams that share those outputs
  uint32_t id_bytes;
};

struct GateUpParams {
  Rows blocks;
  Vectors x;
  Experts experts;
  Types types;
  uint32_t choices; // k
  Gating gating;
  Operand bias;
  uint32_t step;      // from one row of gate to the next: 2 if those of up lie between them
  uint32_t up_offset; // from a row of gate to that of up
};

struct DownParams {
  Rows blocks;
  Vectors plain; // all zeros: the hidden states go through no norm
  Experts experts;
  Choices choices;
  ChoiceStrides hidden;
  RowScalar shared_gate;
  Operand shared_hidden;
  WeightLayout shared_down;
  Operand residual;
  Operand bias;
  Types types;
  uint32_t shared_width; // 0 without a shared expert
  uint32_t shared_is_gated;
  uint32_t expert_threads_log2; // of a team, those that work on one expert
  uint32_t unused;
};

// For the product of each choice with its expert, and the gradients of that.
struct ProductsParams {
  Rows rows;
  Operand gradient; // backward: the one that the kernel computes
  ChoiceStrides x;
  Experts experts;
  uint32_t choices; // k
  uint32_t unused;
};
