#pragma once
#include "layout.h"

#define CHAIN_LENGTH 8
// For each thread: enough to repay its reading of the scalars.
#define CHAIN_ELEMENTS 64

struct FmaParams {
  MapParams map;
  RowScalar scalar;
  uint32_t sigmoid;    // whether the scalar is a logit
  uint32_t sum_wanted; // backward: whether the scalar needs its gradient
};

struct ChainParams {
  MapParams map;
  RowScalar scalar[CHAIN_LENGTH];
};
