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

// x * scale * weight. Llama's norm rounds to the input's type, X, between the two products.
template <typename X, typename P, typename W>
INLINE P
normalised(P x, float scale, device const W* weight, Slot<P> s, constant NormOptions& options) {
  EACH_ACCESS(k, s, P) {
    const auto w = load_weight(weight, part(s, k), options);
    const auto n = part(x, k) * scale;
    set_part(x, k, (options.rounding == ROUND_LLAMA ? rounded<X>(n) : n) * w);
  }
  return x;
}
