// Where a kernel finds its weights, dense or packed.
#pragma once
#include "layout.h"

// Strides. Those of a packed matrix count its 32-bit words of codes.
struct WeightLayout {
  int64_t row;
  int64_t expert;
  int64_t scale_row; // and of the offsets
  int64_t scale_expert;
  int64_t factor_expert; // ABSENT without a factor
};

// The types of a scale, after those of `ScalarKind`.
enum ScaleKind { SCALE_E8M0 = SCALAR_ON_HOST + 1, SCALE_E4M3 };

// What a packed format leaves to run time. All the matrices of a launch share it.
struct Packing {
  uint32_t group_log2;
  uint32_t scale_kind;
  uint32_t has_offsets;
  float zero; // the code that stands for 0, before the offset
};
