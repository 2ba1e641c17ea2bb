// Allocation, and the copies that ops leave to torch. Each copy shows in `record_launches`.
#pragma once
#include "ops/common/prelude.h"

namespace metaltile {

at::Tensor allocate(c10::SymIntArrayRef shape, at::ScalarType dtype, c10::Device device);
void copy_into(const at::Tensor& target, const at::Tensor& source);
// A contiguous copy, broadcast to `shape`.
at::Tensor copied(const at::Tensor& tensor, c10::IntArrayRef shape, at::ScalarType dtype);
at::Tensor contiguous(const at::Tensor& tensor);
const at::Tensor& zeroed(const at::Tensor& tensor);
// Sums over the dimensions along which `shape` was broadcast.
at::Tensor summed_to(const at::Tensor& tensor, c10::IntArrayRef shape);

} // namespace metaltile
