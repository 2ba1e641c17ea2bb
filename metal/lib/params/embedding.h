#pragma once
#include "layout.h"

struct EmbeddingParams {
  Rows rows;     // one for each id
  Operand table; // backward: its gradient
  Operand y;     // backward: its gradient
  int64_t vocabulary;
  float scale;
  uint32_t unused;
};
