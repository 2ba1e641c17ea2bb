#pragma once
#include "params/norm.h"

struct RopeOperand {
  HeadStrides input;
  HeadStrides output;
};

// The strides of positions [batch, tokens], or of cos or sin [batch, tokens, rotating channels].
struct AngleStrides {
  int64_t batch;
  int64_t token;
};

struct RopeParams {
  Rows rows; // one for each head, token by token
  RopeOperand q;
  RopeOperand k;
  AngleStrides cos;
  AngleStrides sin;
  NormOptions norm;
  uint32_t tokens;
  uint32_t q_heads;
  uint32_t heads; // of all operands together
  uint32_t pairs; // half of the channels that rotate
  uint32_t normalise;
  uint32_t normalise_values; // without a weight
  uint32_t half_tables;
  uint32_t backward;
};

struct AnglesParams {
  Rows rows; // one for each token, with a column for each frequency
  AngleStrides positions;
  uint32_t tokens;
  float scale;
};
