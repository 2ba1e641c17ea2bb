#pragma once
#include "params/norm.h"

struct RopeOperand {
  HeadStrides input;
  HeadStrides output;
};

// The strides of cos or sin, [batch, tokens, rotating channels].
struct AngleStrides {
  int64_t batch;
  int64_t token;
};

struct RopeParams {
  Rows rows; // one for each head of q and of k, token by token
  RopeOperand q;
  RopeOperand k;
  AngleStrides cos;
  AngleStrides sin;
  NormOptions norm;
  uint32_t tokens;
  uint32_t q_heads;
  uint32_t heads; // of q and k together
  uint32_t pairs; // half of the channels that rotate
  uint32_t normalise;
  uint32_t backward;
};
