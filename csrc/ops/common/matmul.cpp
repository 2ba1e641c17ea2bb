#include "ops/common/matmul.h"

#include <ATen/Version.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>

#include "backends/recorder.h"
#include "ops/common/memory.h"

namespace metaltile {
namespace {

// On M1 and M2, torch's products are reported to read past their operands from 32,767 terms on.
constexpr int64_t MOST_TERMS_ON_MPS = 32640;

// With fewer tokens, converting the weights to float32 costs more than the faster product saves.
constexpr int64_t LEAST_TOKENS_IN_FLOAT = 12;
// The pieces that are held in float32: small enough to stay in a cache.
constexpr int64_t PIECE_TOKENS = 128;
constexpr int64_t PIECE_WEIGHTS = 1 << 16;

bool lacks_kernels(const char* question) {
  const auto op = c10::Dispatcher::singleton().findSchema({question, ""});
  const std::string processor = at::get_cpu_capability();
  return op && (processor == "AVX2" || processor == "AVX512") && !op->typed<bool()>().call();
}

bool is_faster_in_float(const Tensor& x) {
  return x.is_cpu() && x.numel() >= LEAST_TOKENS_IN_FLOAT * x.size(-1) &&
      is_slow_on_cpu(x.scalar_type());
}

Tensor linear_in_float(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const int64_t width = x.size(-1), outputs = weight.size(0);
  const Tensor y = allocate(with_last(x.sym_sizes(), outputs), x.scalar_type(), x.device());
  const Tensor x_rows = x.reshape({-1, width}), y_rows = y.view({-1, outputs});
  const int64_t tokens = x_rows.size(0);
  const int64_t step = std::max(PIECE_WEIGHTS / width, std::min(tokens, PIECE_TOKENS / 2));
  const Tensor scratch = allocate({std::min(step, outputs), width}, at::kFloat, x.device());
  for (int64_t t = 0; t < tokens; t += PIECE_TOKENS) {
    const Tensor from = x_rows.slice(0, t, t + PIECE_TOKENS).to(at::kFloat);
    const Tensor to = y_rows.slice(0, t, t + PIECE_TOKENS);
    for (int64_t i = 0; i < outputs; i += step) {
      const int64_t count = std::min(step, outputs - i);
      const Tensor rows = scratch.narrow(0, 0, count).copy_(weight.narrow(0, i, count));
      const Tensor added = bias.defined() ? bias.narrow(0, i, count).to(at::kFloat) : bias;
      to.narrow(1, i, count).copy_(at::linear(from, rows, added));
    }
  }
  return y;
}

// Torch's linear on MPS has aborted on an empty dimension, varied between calls on more than two
// dimensions, and lost its bias. A plain product of two matrices that are not empty does none of
// it.
Tensor linear_on_mps(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Shape shape = with_last(x.sym_sizes(), weight.sym_size(0));
  const Tensor y = x.sym_numel() == 0 || weight.sym_numel() == 0
      ? zeros_from({x, weight}, shape)
      : x.reshape_symint({-1, x.sym_size(-1)}).mm(weight.t()).view_symint(shape);
  if (!bias.defined()) return y;
  Recording::add("aten::add", x.device());
  return y.add(bias);
}

} // namespace

bool is_slow_on_cpu(ScalarType dtype) {
  static const bool bfloat = lacks_kernels("mkldnn::_is_mkldnn_bf16_supported");
  static const bool half = lacks_kernels("mkldnn::_is_mkldnn_fp16_supported");
  return dtype == at::kBFloat16 ? bfloat : dtype == at::kHalf && half;
}

const Tensor& multiply(const Tensor& product, const Tensor& a, const Tensor& b) {
  const int64_t terms = a.size(1), step = MOST_TERMS_ON_MPS;
  // Torch's product on MPS has left a sum of no terms unwritten.
  if (terms == 0 || product.numel() == 0) return zeroed(product);
  if (!product.is_mps() || terms <= step) {
    Recording::add("aten::mm", product.device());
    return at::mm_out(const_cast<Tensor&>(product), a, b);
  }
  const Tensor sum = zeroed(allocate(product.sym_sizes(), at::kFloat, product.device()));
  for (int64_t i = 0; i < terms; i += step) {
    sum.add_(multiply(product, a.slice(1, i, i + step), b.slice(0, i, i + step)));
    Recording::add("aten::add_", product.device());
  }
  copy_into(product, sum);
  return product;
}

const Tensor& multiply(const Tensor& product, const Tensor& a, const Tensor& b,
                       const Tensor& bias) {
  if (!bias.defined()) return multiply(product, a, b);
  // A whole matrix is added to, since torch's linear on MPS has lost its bias.
  copy_into(product, bias);
  const int64_t step = product.is_mps() ? MOST_TERMS_ON_MPS : a.size(1);
  for (int64_t i = 0; i < a.size(1); i += step) {
    Recording::add("aten::addmm_", product.device());
    product.addmm_(a.slice(1, i, i + step), b.slice(0, i, i + step));
  }
  return product;
}

void add_product(const Tensor& sum, const Tensor& a, const Tensor& b, const Tensor& scratch) {
  if (adds_without_scratch(a)) {
    Recording::add("aten::addmm", sum.device());
    at::addmm_out(const_cast<Tensor&>(sum), sum, a, b, at::kFloat);
    return;
  }
  sum.add_(multiply(scratch.narrow(0, 0, sum.size(0)), a, b));
  Recording::add("aten::add_", sum.device());
}

Tensor torch_linear(bool differentiable, const Tensor& x, const Tensor& weight,
                    const Tensor& bias) {
  Recording::add("aten::linear", x.device());
  if (x.is_mps()) return linear_on_mps(x, weight, bias);
  if (!differentiable && is_faster_in_float(x) && weight.numel() > 0)
    return linear_in_float(x, weight, bias);
  return at::linear(x, weight, bias).contiguous();
}

} // namespace metaltile
