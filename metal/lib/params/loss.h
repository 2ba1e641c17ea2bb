#pragma once
#include "layout.h"

// Logits that a GPU thread loads before it updates its running maximum.
#define LOSS_ELEMENTS 32

// Which targets have a loss: those from 0 up to `count`, except `ignore_index`.
struct Classes {
  int64_t count;
  int64_t ignore_index;
};

struct RowLossesParams {
  Rows rows;
  Operand logits;
  Classes classes;
  int64_t first_column; // the class of these logits' first column
};

struct TotalLossParams {
  Rows rows; // a single one, of all the losses
  Classes classes;
  uint32_t mean;
  uint32_t complaint; // the number of the message about a target that is no class
};

struct LossBackwardParams {
  Rows rows;
  Operand logits; // absent when d_logits holds them
  Operand d_logits;
  Operand d_loss; // one number in each row
  Classes classes;
  int64_t first_column; // the class of these logits' first column
};
