// Looking up rows of a table.
#include "params/embedding.h"

#include "backends/recorder.h"
#include "ops/common/launch.h"
#include "ops/common/memory.h"
#include "ops/common/registry.h"
#include "ops/common/weight.h"

namespace metaltile {
namespace {

// Kernels read uint32 ids as int32. Those from 2^31 on turn negative, and so stay outside the
// table.
void check_vocabulary(const Call& call, const Tensor& ids, const c10::SymInt& vocabulary) {
  REQUIRE(call, ids.scalar_type() != at::kUInt32 || vocabulary <= int64_t(1) << 31,
          "with uint32 ids, table must have at most 2^31 rows, but has ", vocabulary);
}

Shape rows_for(const Tensor& ids, const c10::SymInt& width) {
  Shape shape(ids.sym_sizes());
  shape.push_back(width);
  return shape;
}

Tensor embedding_gather(const Tensor& table, const Tensor& ids, ScalarType out_dtype,
                        double scale) {
  Call call("embedding_gather");
  call.data("table", table);
  call.dims("table", table, 2, "[vocab, dim]");
  call.indices("ids", ids);
  call.dtype("out_dtype", out_dtype);
  check_vocabulary(call, ids, table.sym_size(0));
  const Tensor y = call.empty(rows_for(ids, table.sym_size(1)), out_dtype);
  if (!needs_work(y)) return y;
  Launch launch(variant("embedding_gather", {table.scalar_type(), ids.scalar_type(), out_dtype}),
                y.device(), Matrix::by_last_dimension(y.sizes()), Teams::on_pieces());
  launch.run(EmbeddingParams{.rows = launch.grid(),
                             .table = launch.other_rows(table),
                             .y = launch.elements(contiguous(ids)).rows(y),
                             .vocabulary = table.size(0),
                             .scale = float(scale)});
  return y;
}

Tensor packed_embedding_gather(const Tensor& ids, PACKED_PARAMETERS, ScalarType out_dtype,
                               double scale) {
  Call call("packed_embedding_gather");
  const Weight table(call, PACKED_ARGUMENTS);
  table.check_dims(call, "table", 2, "[vocab, dim]");
  call.indices("ids", ids);
  call.dtype("out_dtype", out_dtype);
  check_vocabulary(call, ids, table.sym_size(0));
  return table.unpack(call.empty(rows_for(ids, table.sym_size(1)), out_dtype), ids, scale);
}

// The ids as a flat tensor to sort. Torch's sort of int64 is reported to be wrong on MPS, so there
// they become int32, clamped first so that an id outside the table cannot wrap into it.
Tensor sortable(const Tensor& ids, int64_t vocabulary) {
  const Tensor flat = contiguous(ids).view(-1);
  if (ids.scalar_type() != at::kLong) return flat.view(at::kInt);
  if (!ids.is_mps() || vocabulary > INT32_MAX) return flat;
  Recording::add("aten::clamp", ids.device());
  return copied(flat.clamp(int64_t(-1), vocabulary), flat.sizes(), at::kInt);
}

Tensor embedding_backward(const Tensor& grad, const Tensor& ids, c10::SymInt vocabulary,
                          ScalarType dtype, double scale) {
  Call call("embedding_backward");
  call.indices("ids", ids);
  call.dims("grad", grad, ids.dim() + 1, "a row for each id");
  call.data("grad", grad, rows_for(ids, grad.sym_size(-1)));
  call.dtype("dtype", dtype);
  check_vocabulary(call, ids, vocabulary);
  const Tensor d_table = zeroed(call.empty({vocabulary, grad.sym_size(-1)}, dtype));
  if (!needs_work(d_table) || !needs_work(grad)) return d_table;

  const Tensor flat = sortable(ids, d_table.size(0));
  Recording::add("aten::sort", ids.device());
  const auto [sorted, places] = flat.sort(std::optional(true), 0, false);
  Launch launch(variant("embedding_backward", {dtype, sorted.scalar_type(), grad.scalar_type()}),
                grad.device(), Matrix::by_last_dimension(grad.sizes()), Teams::on_pieces());
  launch.run(EmbeddingParams{.rows = launch.grid(),
                             .table = launch.other_rows(d_table),
                             .y = launch.elements(sorted).elements(places).rows(grad),
                             .vocabulary = d_table.size(0),
                             .scale = float(scale)});
  return d_table;
}

void gradient(Backward& b) {
  b.set("table",
        call_op("embedding_backward",
                {b.grad(), b["ids"], b.shape("table")[0], b.dtype("table"), b["scale"]})[0]);
}

} // namespace

DEFINE_OPS(ops) {
  ops.op(
      "embedding_gather(Tensor table, Tensor ids, *, ScalarType out_dtype=float, float scale=1.) "
      "-> Tensor",
      embedding_gather, {{"ids"}, gradient});
  ops.backward_op(
      "embedding_backward(Tensor grad, Tensor ids, SymInt vocabulary, ScalarType dtype, float "
      "scale) -> Tensor",
      embedding_backward);
  ops.op(c10::str("packed_embedding_gather(Tensor ids, ", PACKED_SCHEMA,
                  ", *, ScalarType out_dtype=float, float scale=1.) -> Tensor"),
         packed_embedding_gather);
}

} // namespace metaltile
