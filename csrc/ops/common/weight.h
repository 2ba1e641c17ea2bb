// A matrix of weights or a stack of them, dense or packed, as the ops with a product take it.
#pragma once
#include "ops/common/autograd.h"
#include "ops/common/launch.h"
#include "params/weights.h"

namespace metaltile {

// A packed matrix in a schema, and in the function behind it. `Packed` in Python has these fields.
constexpr const char* PACKED_SCHEMA =
    "Tensor codes, Tensor scales, Tensor? offsets=None, int bits=4, str kind='affine', "
    "Tensor? factor=None";
#define PACKED_PARAMETERS                                                                 \
  const Tensor &codes, const Tensor &scales, const OptionalTensor &offsets, int64_t bits, \
      std::string_view kind, const OptionalTensor &factor
#define PACKED_ARGUMENTS codes, scales, offsets, bits, kind, factor

class Weight {
 public:
  Weight() = default;
  Weight(const Tensor& dense) : data_(dense) {}
  // Checks that the parts fit together. Errors put `prefix` before their names.
  Weight(Call& call, PACKED_PARAMETERS, std::string_view prefix = "");

  bool defined() const { return data_.defined(); }
  bool is_packed() const { return bits_ > 0; }
  const Tensor& dense() const { return data_; }
  int64_t dim() const { return data_.dim(); }
  Shape shape() const {
    return is_packed() ? with_last(data_.sym_sizes(), width_) : Shape(data_.sym_sizes());
  }
  c10::SymInt sym_size(int64_t d) const {
    return is_packed() && d == dim() - 1 ? width_ : data_.sym_size(d);
  }
  int64_t size(int64_t d) const { return sym_size(d).expect_int(); }

  void check_dims(const Call& call, std::string_view name, int64_t dims, const char* meaning) const;
  // Only a dense weight has a dtype. An undefined one passes.
  void check(Call& call, std::string_view name, c10::SymIntArrayRef shape, ScalarType dtype) const;
  // For weights that share a launch.
  void check_format(const Call& call, const Weight& other) const;

  // Adds the buffers: one, or those of codes, scales, offsets and factor.
  WeightLayout bind(Launch& launch) const;
  // No weight, with as many buffers as this one.
  Weight absent() const;

  // x weight^T + bias for many tokens. With `differentiable`, autograd can follow it.
  Tensor linear(bool differentiable, const Tensor& x, const Tensor& bias = {}) const;
  // Up to `count` rows of a matrix from `first` on, as a dense one of this dtype.
  Tensor rows(int64_t first, int64_t count, ScalarType dtype) const;
  // The most rows that `rows` should be asked for at a time.
  int64_t slice_rows() const;

  // The rest is for packed weights only.

  // The kernels' F.
  const char* format() const;
  // Whether the format has kernels for two tokens, and on matrix tiles.
  bool is_common() const;
  Packing packing() const;
  // For `call_op`: `before`, the arguments of PACKED_SCHEMA, and `after`.
  torch::jit::Stack among(torch::jit::Stack before, const torch::jit::Stack& after = {}) const;

  Weight expert(int64_t index) const;
  // Writes all the weights into y, or the rows that `ids` name, times `scale`.
  const Tensor& unpack(const Tensor& y, const Tensor& ids = {}, double scale = 1) const;
  // Writes x weight^T + bias into y or, if not `transposed`, x weight. All are matrices.
  void multiply(const Tensor& y, const Tensor& x, bool transposed, const Tensor& bias = {}) const;

 private:
  enum Kind { AFFINE, SYMMETRIC, IQ4, MXFP4, NVFP4 };
  Weight slice(int64_t dim, int64_t first, int64_t count) const;

  Tensor data_; // or the codes
  Tensor scales_, offsets_, factor_;
  int64_t bits_ = 0, width_ = 0, group_ = 0;
  Kind kind_ = AFFINE;
};

// For gradient rules: the packed weight's tensors, to be saved after `others`.
std::vector<std::string> with_packed(std::vector<std::string> others = {});
// As `Weight::among`, from what was saved. Raises if a gradient of the weight is wanted.
torch::jit::Stack among_packed(const Backward& b, torch::jit::Stack before,
                               const torch::jit::Stack& after = {});

} // namespace metaltile
