#pragma once
#include "layout.h"

// The most elements of a row that a GPU thread keeps in registers. A wider row is read three times.
#define LAYER_NORM_ELEMENTS 32
#define LAYER_NORM_BACKWARD_ELEMENTS 32

// An optional operand, each of whose rows serves `repeat` adjacent rows of the input.
struct Repeated {
  Operand rows;
  uint32_t reciprocal_low; // the halves of (2^64 - 1) / repeat, or 0 if one row serves all
  uint32_t reciprocal_high;
};

struct LayerNormParams {
  Rows rows;
  Operand a;
  Operand b; // optional, and given along with the residual
  Repeated gate;
  Operand residual;
  Operand y;
  Operand weight; // optional, as is the bias
  Operand bias;
  Repeated scale;
  Repeated shift;
  float eps;
  uint32_t rows_ahead; // a team asks for the inputs of the row this far on
};

// The input's rows fall into runs that share their modulation, and several teams share each run.
struct LayerNormBackwardParams {
  Rows rows; // one for each team
  Operand dy;
  Operand d_residual; // optional, as is all after x
  Operand x;
  Operand b;
  Repeated gate;
  Operand weight;
  Repeated scale;
  Operand dx;
  Operand db;
  Operand dy_n_sums;
  Operand dy_sums;
  Operand dx_b_sums;
  uint64_t rows_in_a_run;
  uint32_t teams_on_a_run;
  float eps;
};
