// The two steps of an RMS norm that follow its sum, for every kernel that has one inside.
#pragma once
#include "team.h"

#include "params/norm.h"

INLINE float inverse_rms(float sum_of_squares, uint width, constant NormOptions& options) {
  return precise::rsqrt(sum_of_squares / float(width) + options.eps);
}

template <typename P, typename W>
INLINE P load_weight(device const W* weight, Slot s, constant NormOptions& options) {
  return load_if<P>(options.has_weight, weight, s) +
      (options.weight_offset + (options.has_weight ? 0.0f : 1.0f));
}

// n(x), rounded to X where the model's own norm rounds it.
template <typename X, typename P>
INLINE P normalised(P x, float scale, constant NormOptions& options) {
  return options.rounding == ROUND_LLAMA ? rounded<X>(x * scale) : x * scale;
}
