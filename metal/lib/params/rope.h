#pragma once
#include "params/norm.h"

// Of q or of k, as [batch, heads, tokens, channels].
struct RopeOperand {
  Strides input;
  Strides output;
};

struct RopeParams {
  Rows rows; // one for each head of q and of k, token by token
  RopeOperand q;
  RopeOperand k;
  Strides cos;
  Strides sin;
  NormOptions norm;
  uint32_t tokens;
  uint32_t q_heads;
  uint32_t heads; // of q and k together
  uint32_t pairs; // half of the channels that rotate
  uint32_t normalise;
  uint32_t backward;
};
