#pragma once
#include "layout.h"

#define CHAIN_LENGTH 8
// Elements that a GPU thread of `fma_chain` takes: enough to outweigh its reading of eight scalars.
#define CHAIN_ELEMENTS 64

struct FmaParams {
  Rows rows;
  Operand value;
  Operand base;
  Operand y;
  RowScalar scalar;
  uint32_t sigmoid; // whether the factor is the scalar's sigmoid
  uint32_t unused;
};

struct ScaleBackwardParams {
  Rows rows;
  Operand dy;
  Operand value;
  Operand d_value; // absent unless wanted
  RowScalar scalar;
  uint32_t sigmoid;
  uint32_t d_scalar_wanted;
};

struct ChainParams {
  Rows rows;
  Operand values[CHAIN_LENGTH];
  Operand y;
  RowScalar scalars[CHAIN_LENGTH];
};
