#pragma once
#include "layout.h"

// Elements of a row that a GPU thread keeps in registers. A wider row is read twice.
#define NORM_ELEMENTS 32
#define NORM_BACKWARD_ELEMENTS 16

// Each mode rounds where the one before it does, and once more.
enum Rounding { ROUND_ONCE, ROUND_GEMMA, ROUND_LLAMA };

struct NormOptions {
  float eps;
  float weight_offset;
  uint32_t has_weight;
  uint32_t rounding;
};

struct NormParams {
  MapParams map;
  NormOptions options;
};

struct NormBackwardParams {
  MapParams map; // a row for each team, which then goes on in steps of that many rows
  NormOptions options;
  uint64_t all_rows;
};
