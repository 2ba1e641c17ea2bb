#pragma once
#include "layout.h"

// Logits that a GPU thread loads before it updates its running maximum.
#define LOSS_ELEMENTS 32

// Which targets have a loss: those from 0 up to `count`, except `ignore_index`.
struct Classes {
  int64_t count;
  int64_t ignore_index;
};

// A logit x becomes the score z = factor * x or, capped, factor * tanh(cap_scale * x).
struct Objective {
  Classes classes;
  uint32_t changes_logits; // whether z is anything but the logit
  uint32_t capped;
  float cap_scale;
  float factor;
  uint32_t weighted; // whether the classes have weights
  float smoothing;
  float z_loss;
  uint32_t log_probs; // whether the results are log-probabilities and entropies, and not losses
};

// What is kept of each row, as floats, for later launches and the backward pass.
enum Statistic {
  TOP,      // the largest score
  LOG2_SUM, // of exp(z - top)
  CHOSEN,   // the target's score
  // For label smoothing, the sums of weight * (top - z) and of the weights. For log-probabilities,
  // the sums of softmax(z) * (top - z) and of z.
  SPREAD,
  MASS,
  ROW_STATISTICS,
};

struct RowLossesParams {
  Rows rows;
  Operand logits;
  Objective objective;
  int64_t first_column; // the class of these logits' first column
};

struct TotalLossParams {
  Rows rows; // a single one, of all the losses
  Objective objective;
  uint32_t mean;
  uint32_t complaint; // the number of the message about a target that is no class
};

struct LossBackwardParams {
  Rows rows;
  Operand logits; // absent when d_logits holds them
  Operand d_logits;
  Operand d_loss;   // one number in each row
  Operand d_second; // the same, of the entropy or the z-loss; absent without either
  Objective objective;
  int64_t first_column; // the class of these logits' first column
};
