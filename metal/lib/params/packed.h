#pragma once
#include "params/weights.h"

// The weights that a GPU thread unpacks.
#define UNPACK_ELEMENTS 32

struct UnpackParams {
  Rows rows; // of the result
  WeightLayout layout;
  Packing packing;
  uint64_t height;   // the rows of one matrix
  uint32_t id_bytes; // 0 without ids
  uint32_t y_kind;
  float scale;
  uint32_t unused;
};
