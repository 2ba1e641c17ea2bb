#include "ops/common/memory.h"

#include "backends/recorder.h"

namespace metaltile {

at::Tensor allocate(c10::SymIntArrayRef shape, at::ScalarType dtype, c10::Device device) {
  return at::empty_symint(shape, at::TensorOptions(dtype).device(device));
}

void copy_into(const at::Tensor& target, const at::Tensor& source) {
  Recording::add("aten::copy_", target.device());
  target.copy_(source);
}

at::Tensor copied(const at::Tensor& tensor, c10::IntArrayRef shape, at::ScalarType dtype) {
  at::Tensor copy = allocate(c10::fromIntArrayRefSlow(shape), dtype, tensor.device());
  copy_into(copy, tensor);
  return copy;
}

at::Tensor contiguous(const at::Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : copied(tensor, tensor.sizes(), tensor.scalar_type());
}

const at::Tensor& zeroed(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_meta() || tensor.numel() == 0) return tensor;
  Recording::add("aten::zero_", tensor.device());
  return tensor.zero_();
}

at::Tensor summed_to(const at::Tensor& tensor, c10::IntArrayRef shape) {
  if (tensor.numel() == c10::multiply_integers(shape)) return tensor.reshape(shape);
  Recording::add("aten::sum", tensor.device());
  return at::sum_to(tensor, shape);
}

} // namespace metaltile
