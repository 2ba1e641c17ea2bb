#include "ops/common/checks.h"

#include "ops/common/memory.h"
#include "ops/common/overlap.h"

namespace metaltile {

std::string name_of(ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

void Call::on_device(std::string_view argument, const Tensor& tensor) {
  if (!tensor.defined()) return;
  if (!device_) {
    device_ = tensor.device();
    first_argument_ = argument;
  }
  REQUIRE(*this, tensor.device() == *device_, argument, " must be on the device of ",
          first_argument_, ", ", *device_, ", but is on ", tensor.device());
}

void Call::data(std::string_view argument, const Tensor& tensor) {
  if (tensor.defined()) dtype(argument, tensor.scalar_type());
  on_device(argument, tensor);
}

void Call::data(std::string_view argument, const Tensor& tensor, c10::SymIntArrayRef sizes) {
  data(argument, tensor);
  shape(argument, tensor, sizes);
}

void Call::data(std::string_view argument, const Tensor& tensor, c10::SymIntArrayRef sizes,
                ScalarType dtype) {
  REQUIRE(*this, !tensor.defined() || tensor.scalar_type() == dtype, argument, " must be ",
          name_of(dtype), ", but is ", name_of(tensor.scalar_type()));
  data(argument, tensor, sizes);
}

void Call::indices(std::string_view argument, const Tensor& tensor) {
  if (!tensor.defined()) return;
  const ScalarType type = tensor.scalar_type();
  REQUIRE(*this, type == at::kInt || type == at::kUInt32 || type == at::kLong, argument,
          " must be int32, uint32 or int64, but is ", name_of(type));
  on_device(argument, tensor);
}

void Call::shape(std::string_view argument, const Tensor& tensor, c10::SymIntArrayRef sizes) const {
  if (tensor.defined()) shape(argument, tensor.sym_sizes(), sizes);
}

void Call::shape(std::string_view argument, c10::SymIntArrayRef given,
                 c10::SymIntArrayRef sizes) const {
  bool same = given.size() == sizes.size();
  for (size_t i = 0; same && i < sizes.size(); ++i) {
    same = given[i].sym_eq(sizes[i]).expect_true(__FILE__, __LINE__);
  }
  REQUIRE(*this, same, argument, " must have shape ", sizes, ", but has ", given);
}

void Call::dims(std::string_view argument, const Tensor& tensor, int64_t dims,
                const char* meaning) const {
  REQUIRE(*this, tensor.dim() == dims, argument, " must be ", meaning, ", but has shape ",
          tensor.sym_sizes());
}

void Call::at_least_dims(std::string_view argument, const Tensor& tensor, int64_t least,
                         const char* meaning) const {
  if (tensor.dim() < least) dims(argument, tensor, least, meaning);
}

void Call::has_rows(std::string_view argument, const Tensor& tensor) const {
  const auto width = tensor.dim() > 0 ? tensor.sym_size(-1).maybe_as_int() : 1;
  REQUIRE(*this, width.value_or(1) <= MAX_ROW_WIDTH, "the last dimension of ", argument,
          " must be under 2^31, but is ", *width);
}

void Call::dtype(std::string_view argument, ScalarType type) const {
  REQUIRE(*this, type == at::kFloat || type == at::kHalf || type == at::kBFloat16, argument,
          " must be float32, float16 or bfloat16, but is ", name_of(type));
}

void Call::epsilon(double eps) const {
  REQUIRE(*this, eps >= 0, "eps must be 0 or more, but is ", eps);
}

void Call::positive(std::string_view argument, std::optional<double> value) const {
  REQUIRE(*this, !value || (*value > 1e-37 && *value < 1e38), argument,
          " must be positive and finite, but is ", *value);
}

uint32_t Call::option(std::string_view argument, std::string_view given,
                      std::initializer_list<std::string_view> options) const {
  const auto found = std::find(options.begin(), options.end(), given);
  REQUIRE(*this, found != options.end(), argument, " must be one of '", c10::Join("', '", options),
          "', but is '", given, "'");
  return found - options.begin();
}

void Call::broadcast(Shape& shape, std::string_view argument, const Tensor& tensor) const {
  try {
    shape = at::infer_size_symdimvector(shape, tensor.sym_sizes());
  } catch (const c10::Error&) {
    REQUIRE(*this, false, argument, " must broadcast with shape ", c10::SymIntArrayRef(shape),
            ", but has ", tensor.sym_sizes());
  }
}

Tensor Call::empty(c10::SymIntArrayRef shape, ScalarType dtype) const {
  return allocate(shape, dtype, *device_);
}

Tensor Call::result(const OptionalTensor& out, c10::SymIntArrayRef shape, ScalarType dtype,
                    c10::ArrayRef<Tensor> inputs) {
  if (!out) return empty(shape, dtype);
  data("out", *out, shape, dtype);
  if (needs_work(*out)) {
    REQUIRE(*this, !overlaps_itself(*out), "the elements of out must not share memory, but it has ",
            "shape ", out->sizes(), " and strides ", out->strides());
    for (const Tensor& input : inputs) {
      REQUIRE(
          *this, !overlap_partly(*out, input),
          "out must be one of the inputs or share no memory with them, but partly overlaps one");
    }
  }
  out->unsafeGetTensorImpl()->bump_version();
  return *out;
}

} // namespace metaltile
