#pragma once
#include "layout.h"

// The adjacent tokens that a team takes: in the convolution, and in the sums for its weight.
#define CONV_TOKENS 4
#define SUMMED_TOKENS 64

// Of a tensor [batch, tokens, channels].
struct ConvStrides {
  int64_t batch;
  int64_t token;
};

struct ConvParams {
  Rows rows;
  ConvStrides x;
  ConvStrides grad;
  Operand bias;
  Operand starts;
  uint32_t tokens; // in a row of the batch
  uint32_t taps;
  uint32_t backward; // whether a token's sum is over later tokens, not earlier ones
  uint32_t silu;
  uint32_t has_grad;
  uint32_t unused;
};
