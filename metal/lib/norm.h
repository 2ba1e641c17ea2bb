// The two steps of an RMS norm that follow its sum, for every kernel that has one inside.
#pragma once
#include "team.h"

#include "params/norm.h"

INLINE float inverse_rms(float sum_of_squares, uint width, constant NormOptions& options) {
  return precise::rsqrt(sum_of_squares / float(width) + options.eps);
}

// What the normalised row is multiplied by: the weight, or else 1, plus the offset.
template <typename P, typename W>
INLINE P load_weight(device const W* weight, Slot<P> s, constant NormOptions& options) {
  return load_if(options.has_weight, weight, s) +
      (options.weight_offset + (options.has_weight ? 0.0f : 1.0f));
}

// The scaled row times its weight. Llama's norm first rounds the row to the input's type, X.
template <typename X, typename P>
INLINE P weighted(P scaled, P weight, constant NormOptions& options) {
  return (options.rounding == ROUND_LLAMA ? rounded<X>(scaled) : scaled) * weight;
}

// x * scale * weight.
template <typename X, typename P, typename W>
INLINE P
normalised(P x, float scale, device const W* weight, Slot<P> s, constant NormOptions& options) {
  EACH_ACCESS(k, s, P) {
    const auto w = load_weight(weight, part(s, k), options);
    set_part(x, k, weighted<X>(part(x, k) * scale, w, options));
  }
  return x;
}
