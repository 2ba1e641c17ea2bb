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

at::Tensor unexpanded(at::Tensor tensor) {
  if (!tensor.defined() || (tensor.requires_grad() && at::GradMode::is_enabled())) return tensor;
  for (int64_t d = 0; tensor.layout() == at::kStrided && d < tensor.dim(); ++d) {
    if (tensor.sym_stride(d).maybe_as_int() == 0 && tensor.sym_size(d) > 1)
      tensor = tensor.narrow(d, 0, 1);
  }
  return tensor;
}

at::Tensor zeros_from(c10::ArrayRef<at::Tensor> inputs, c10::SymIntArrayRef shape) {
  at::Tensor zeros = inputs[0].new_zeros_symint(shape);
  for (const at::Tensor& input : inputs) {
    if (input.defined() && input.requires_grad())
      zeros = zeros.add(input.unsqueeze(0).narrow(0, 0, 0).sum().to(zeros.scalar_type()));
  }
  return zeros;
}

at::Tensor summed_to(const at::Tensor& tensor, c10::IntArrayRef shape) {
  if (tensor.numel() == c10::multiply_integers(shape)) return tensor.reshape(shape);
  Recording::add("aten::sum", tensor.device());
  return at::sum_to(tensor, shape);
}

} // namespace metaltile
