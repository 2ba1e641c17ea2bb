#pragma once
#include "layout.h"

// Metal has 31 buffers, of which the parameters take one.
#define MOST_USER_TENSORS 30
#define MOST_USER_SCALARS 8

// For every kernel that `mt.kernel` and `mt.elementwise` write.
struct UserParams {
  Rows rows;
  Operand tensors[MOST_USER_TENSORS];
  uint32_t widths[MOST_USER_SCALARS];
  float numbers[MOST_USER_SCALARS];
};
