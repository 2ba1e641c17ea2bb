#pragma once
#include "target.h"

// Element i of a buffer of int32 or, if `wide`, of int64.
INLINE int64_t load_index(device const int* indices, uint64_t i, bool wide) {
  return wide ? reinterpret_cast<device const int64_t*>(indices)[i] : int64_t(indices[i]);
}
