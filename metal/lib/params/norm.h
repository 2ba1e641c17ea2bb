#pragma once
#include "layout.h"

// The most elements of a row that a GPU thread keeps in registers. A wider row is read twice.
#define NORM_ELEMENTS 32
#define NORM_BACKWARD_ELEMENTS 16

// ROUND_ONCE rounds only the result. ROUND_GEMMA also rounds a + b before the norm. ROUND_LLAMA
// does that too, and rounds the normalised row before the weight multiplies it.
enum Rounding { ROUND_ONCE, ROUND_GEMMA, ROUND_LLAMA };

struct NormOptions {
  float eps;
  float weight_offset;
  uint32_t has_weight;
  uint32_t rounding;
};

struct NormParams {
  Rows rows;
  Operand a;
  Operand b;
  Operand residual;
  Operand y;
  NormOptions options;
};

struct NormBackwardParams {
  Rows rows; // one for each team; team i takes the rows i, i + rows.count, ... of `all_rows`
  Operand dy;
  Operand d_residual; // optional, as are dx and dw_shares
  Operand x;
  Operand dx;
  Operand dw_shares;
  NormOptions options;
  uint64_t all_rows;
};
