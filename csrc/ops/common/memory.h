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
// A view with size 1 in each dimension along which the tensor was expanded. One that needs a
// gradient stays as it is, since each of its elements has a gradient of its own.
at::Tensor unexpanded(at::Tensor tensor);
// Zeros that autograd takes to depend on the inputs, whose gradients are zeros. Nothing is read.
at::Tensor zeros_from(c10::ArrayRef<at::Tensor> inputs, c10::SymIntArrayRef shape);
// Sums over the dimensions along which `shape` was broadcast.
at::Tensor summed_to(const at::Tensor& tensor, c10::IntArrayRef shape);

} // namespace metaltile
