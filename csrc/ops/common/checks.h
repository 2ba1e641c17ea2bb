// Checks of an op's arguments. They use symbolic sizes, so they also run while compiling.
#pragma once
#include "ops/common/prelude.h"

namespace metaltile {

using at::ScalarType;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = c10::SymDimVector;

// Raises "<op>: <the message>" unless the condition holds.
#define REQUIRE(op, condition, ...) TORCH_CHECK(condition, (op).name(), ": ", __VA_ARGS__)

// Kernels index within a row in 32 bits.
constexpr int64_t MAX_ROW_WIDTH = (int64_t(1) << 31) - 1;

std::string name_of(ScalarType dtype);

inline Tensor or_undefined(const OptionalTensor& tensor) {
  return tensor.value_or(Tensor());
}

// Checks the arguments of one call of an op. All must be on the device of the first one checked.
class Call {
 public:
  explicit Call(std::string_view name) : name_(name) {}
  std::string_view name() const { return name_; }

  // Each of these accepts an undefined tensor, as an optional one that is absent.
  void on_device(std::string_view argument, const Tensor& tensor);
  void data(std::string_view argument, const Tensor& tensor);
  void data(std::string_view argument, const Tensor& tensor, c10::SymIntArrayRef shape);
  void data(std::string_view argument, const Tensor& tensor, c10::SymIntArrayRef shape,
            ScalarType dtype);
  void indices(std::string_view argument, const Tensor& tensor);
  void shape(std::string_view argument, const Tensor& tensor, c10::SymIntArrayRef shape) const;
  void shape(std::string_view argument, c10::SymIntArrayRef given, c10::SymIntArrayRef shape) const;

  void dims(std::string_view argument, const Tensor& tensor, int64_t dims,
            const char* meaning) const;
  void at_least_dims(std::string_view argument, const Tensor& tensor, int64_t dims,
                     const char* meaning) const;
  void has_rows(std::string_view argument, const Tensor& tensor) const;
  void dtype(std::string_view argument, ScalarType dtype) const;
  void epsilon(double eps) const;
  // Positive and finite as a float, if it is given.
  void positive(std::string_view argument, std::optional<double> value) const;
  // The position of `given` among the options.
  uint32_t option(std::string_view argument, std::string_view given,
                  std::initializer_list<std::string_view> options) const;

  // Widens `shape` to take in the tensor's.
  void broadcast(Shape& shape, std::string_view argument, const Tensor& tensor) const;

  Tensor empty(c10::SymIntArrayRef shape, ScalarType dtype) const;
  // A new tensor, or else `out` once it is known that the result may be written there.
  Tensor result(const OptionalTensor& out, c10::SymIntArrayRef shape, ScalarType dtype,
                c10::ArrayRef<Tensor> inputs);

 private:
  std::string_view name_;
  std::string first_argument_;
  std::optional<c10::Device> device_;
};

inline Shape with_last(c10::SymIntArrayRef shape, const c10::SymInt& size) {
  Shape changed(shape);
  changed.back() = size;
  return changed;
}

inline c10::SymIntArrayRef without_last(const Tensor& tensor) {
  return tensor.sym_sizes().slice(0, tensor.dim() - 1);
}

// False for a fake or empty result, which needs no kernel.
inline bool needs_work(const Tensor& result) {
  return !result.is_meta() && result.numel() > 0;
}

} // namespace metaltile
