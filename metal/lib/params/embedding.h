#pragma once
#include "layout.h"

struct EmbeddingParams {
  MapParams map; // a row for each id
  int64_t vocabulary;
  uint32_t wide_ids; // int64, not int32
  float scale;
};
