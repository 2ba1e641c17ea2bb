#pragma once
#include "params/linear.h"

// A number for each of a token's chosen experts.
struct Choices {
  RowScalar weights; // its stride is 1: the two below say where a weight is
  int64_t token_stride;
  int64_t choice_stride;
  uint32_t count;
  uint32_t unused;
};

struct CombineParams {
  MapParams map;
  Strides values;
  Choices choices;
};

struct RouteParams {
  MapParams map;
  uint32_t choices;
  uint32_t renormalise;
};

// Matrices [experts, rows, columns], and the ids that choose among them.
struct Experts {
  Strides strides;
  uint32_t count;
  uint32_t rows;   // of the result
  uint32_t blocks; // for each id or token
  uint32_t wide_ids;
};

struct GateUpParams {
  Rows blocks;
  Vectors x;
  Experts experts;
  uint32_t choices;
  uint32_t activation;
};

struct DownParams {
  Rows blocks;
  Vectors plain; // no norm
  Experts experts;
  Choices choices;
  Strides hidden;
  RowScalar shared_gate;
  int64_t shared_hidden_stride;
  int64_t shared_weight_stride;
  int64_t residual_stride;
  uint32_t shared_width; // 0 without a shared expert
  uint32_t shared_is_gated;
};

// For the products of each choice with its expert, and their gradients.
struct ProductsParams {
  MapParams map;
  Strides x;
  Experts experts;
  uint32_t choices; // of each token
  uint32_t unused;
};
