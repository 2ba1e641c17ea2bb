// Matrix products that are left to torch.
#pragma once
#include "ops/common/checks.h"

namespace metaltile {

// Whether torch takes one dot product at a time, as on x86 without oneDNN's kernels for the dtype.
bool is_slow_on_cpu(ScalarType dtype);

// Writes a b into `product`, and returns that.
const Tensor& multiply(const Tensor& product, const Tensor& a, const Tensor& b);

// Writes a b + bias into `product`, rounded once as in torch's linear, and returns that.
const Tensor& multiply(const Tensor& product, const Tensor& a, const Tensor& b, const Tensor& bias);

// Only on CUDA does torch take a product of 16-bit matrices to float32.
inline bool adds_without_scratch(const Tensor& a) {
  return a.is_cuda() && a.scalar_type() != at::kFloat;
}

// Adds a b to a float32 `sum`. Any `scratch` has the dtype of a and b, and room for the product.
void add_product(const Tensor& sum, const Tensor& a, const Tensor& b, const Tensor& scratch);

// x weight^T + bias, contiguous. With `differentiable`, autograd can follow it.
Tensor torch_linear(bool differentiable, const Tensor& x, const Tensor& weight,
                    const Tensor& bias = {});

} // namespace metaltile
