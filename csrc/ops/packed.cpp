// Unpacking quantised weights. The products that take them are beside their dense namesakes.
#include "ops/common/registry.h"
#include "ops/common/weight.h"

namespace metaltile {
namespace {

Tensor packed_to_dense(PACKED_PARAMETERS, ScalarType dtype) {
  Call call("packed_to_dense");
  const Weight weight(call, PACKED_ARGUMENTS);
  call.dtype("dtype", dtype);
  return weight.unpack(call.empty(weight.shape(), dtype));
}

} // namespace

DEFINE_OPS(ops) {
  ops.op(c10::str("packed_to_dense(", PACKED_SCHEMA, ", *, ScalarType dtype=float) -> Tensor"),
         packed_to_dense);
}

} // namespace metaltile
