// Tensors of attention heads.
#pragma once
#include <ATen/ops/empty_permuted.h>

#include "ops/common/launch.h"
#include "ops/common/memory.h"
#include "params/attention.h"

namespace metaltile {

constexpr const char* HEADS_LAYOUT = "[batch, heads, tokens, channels]";

// Contiguous if `heads` is, and otherwise token by token, as the view of a projection is.
inline Tensor heads_like(const Tensor& heads, ScalarType dtype) {
  if (heads.is_contiguous_or_false()) return allocate(heads.sym_sizes(), dtype, heads.device());
  return at::empty_permuted_symint(heads.sym_sizes(), {0, 2, 1, 3}, heads.options().dtype(dtype));
}

// Each head of `shared` serves a run of the heads of `heads`.
inline void check_shared_heads(Call& call, const char* name, const Tensor& shared,
                               const Tensor& heads) {
  call.data(name, shared);
  call.dims(name, shared, 4, HEADS_LAYOUT);
  REQUIRE(call, shared.sym_size(1) > 0 && heads.sym_size(1) % shared.sym_size(1) == 0,
          "the heads of ", name, " must divide the ", heads.sym_size(1),
          " heads that attend, but are ", shared.sym_size(1));
}

// The host side of metal/lib/heads.h: a team for each row of the first operand.
struct HeadRows {
  HeadRows(const Call& call, const Variant& kernel, c10::ArrayRef<Tensor> operands)
      : launch(kernel, operands[0].device(), Matrix(operands[0].sizes(), 3),
               Teams::on_whole_rows(MAP_ELEMENTS)) {
    params.rows = launch.map().rows;
    REQUIRE(call, params.rows.count <= UINT32_MAX,
            "there must be under 2^32 rows of heads, but there are ", params.rows.count);
    for (size_t i = 0; i < operands.size(); ++i) params.strides[i] = launch.strided(operands[i]);
    params.heads = operands[0].size(1);
    params.tokens = operands[0].size(2);
    params.by_token = !operands[0].is_contiguous();
  }

  Launch launch;
  HeadRowsParams params{};
};

} // namespace metaltile
