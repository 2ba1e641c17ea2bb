#pragma once
#include "layout.h"

#define LOSS_ELEMENTS 32

struct LossParams {
  MapParams map;
  RowScalar scale; // backward: the gradient of each row's loss
  int64_t ignore_index;
  int64_t first_column; // backward: of these logits, in the whole vocabulary
  uint32_t classes;
  uint32_t wide_targets;
  uint32_t mean;
  uint32_t complaint; // about a target that is no class
};
