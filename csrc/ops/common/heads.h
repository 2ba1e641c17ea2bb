// Tensors of attention heads.
#pragma once
#include <ATen/ops/empty_permuted.h>

#include "ops/common/checks.h"

namespace metaltile {

constexpr const char* HEADS_LAYOUT = "[batch, heads, tokens, channels]";

// Contiguous if `heads` is, and otherwise token by token, as the view of a projection is.
inline Tensor heads_like(const Call& call, const Tensor& heads, ScalarType dtype) {
  const auto size = heads.sym_sizes();
  if (heads.is_contiguous_or_false()) return call.empty(size, dtype);
  return at::empty_permuted_symint(size, {0, 2, 1, 3}, heads.options().dtype(dtype));
}

} // namespace metaltile
