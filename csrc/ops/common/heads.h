// Tensors of attention heads.
#pragma once
#include <ATen/ops/empty_permuted.h>

#include "ops/common/launch.h"
#include "ops/common/memory.h"
#include "params/attention.h"

namespace metaltile {

constexpr const char* HEADS_LAYOUT = "[batch, heads, tokens, channels]";

// A new tensor of the same shape. It is contiguous if `heads` is. Otherwise it lies in memory as
// [batch, tokens, heads, channels], like the transposed view of a projection's result.
inline Tensor heads_like(const Tensor& heads, ScalarType dtype) {
  if (heads.is_contiguous_or_false()) return allocate(heads.sym_sizes(), dtype, heads.device());
  return at::empty_permuted_symint(heads.sym_sizes(), {0, 2, 1, 3}, heads.options().dtype(dtype));
}

// As in grouped-query attention, each head of `shared` serves several adjacent ones of `heads`.
inline void check_shared_heads(Call& call, const char* name, const Tensor& shared,
                               const Tensor& heads) {
  call.data(name, shared);
  call.dims(name, shared, 4, HEADS_LAYOUT);
  REQUIRE(call, shared.sym_size(1) > 0 && heads.sym_size(1) % shared.sym_size(1) == 0,
          "the heads of ", name, " must divide the ", heads.sym_size(1),
          " heads that attend, but are ", shared.sym_size(1));
}

// The host side of metal/lib/heads.h: a launch with a team for each row of `heads`.
inline Launch head_rows_launch(const Variant& kernel, const Tensor& heads) {
  return {kernel, heads.device(), Matrix(heads.sizes(), 3), Teams::on_whole_rows(MAP_ELEMENTS)};
}

inline HeadRows head_rows(const Call& call, const Launch& launch, const Tensor& heads) {
  REQUIRE(call, launch.grid().count <= UINT32_MAX,
          "there must be under 2^32 rows of heads, but there are ", launch.grid().count);
  return {.rows = launch.grid(),
          .heads = uint32_t(heads.size(1)),
          .tokens = uint32_t(heads.size(2)),
          .by_token = !heads.is_contiguous()};
}

} // namespace metaltile
