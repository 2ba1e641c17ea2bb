// Sequences that are packed end to end, as `cu_seqlens` marks them.
#pragma once
#include "ops/common/checks.h"

namespace metaltile {

// The number of sequences among the tokens [batch, length].
inline c10::SymInt count_sequences(Call& call, const Tensor& cu_seqlens, const c10::SymInt& batch,
                                   const c10::SymInt& length) {
  REQUIRE(call, (batch * length).maybe_as_int().value_or(0) < 1 << 30,
          "there must be under 2^30 tokens, but there are ", batch * length);
  if (!cu_seqlens.defined()) return batch;
  call.indices("cu_seqlens", cu_seqlens);
  call.dims("cu_seqlens", cu_seqlens, 1, "[sequences + 1]");
  REQUIRE(call, cu_seqlens.sym_size(0) > 1, "cu_seqlens must have 2 entries or more, but has ",
          cu_seqlens.sym_size(0));
  return cu_seqlens.sym_size(0) - 1;
}

} // namespace metaltile
