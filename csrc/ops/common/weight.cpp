#include "ops/common/weight.h"

#include <bit>
#include <numeric>

#include "ops/common/matmul.h"
#include "ops/common/memory.h"
#include "params/packed.h"

namespace metaltile {
namespace {

constexpr const char* KINDS[] = {"affine", "symmetric", "iq4", "mxfp4", "nvfp4"};

// A kernel finds the rows of a block by 32-bit offsets from the first.
constexpr int64_t MOST_WIDTH = 1 << 24, MOST_STRIDE = 1 << 24;

// The weights that are unpacked at a time for torch's product. A GPU takes most layers whole, since
// a slice of the result must be copied into place. A CPU's slice stays in its cache.
constexpr int64_t GPU_SLICE = 1 << 26, CPU_SLICE = 1 << 20;
// Slices of columns must start where a group does, and products are quickest on such sizes.
constexpr int64_t SLICE_STEP = 128;

int64_t slice_length(const Tensor& codes, int64_t other_length) {
  const int64_t fitting = (codes.is_cpu() ? CPU_SLICE : GPU_SLICE) / other_length;
  return std::max(fitting / SLICE_STEP, int64_t(1)) * SLICE_STEP;
}

int64_t stride_of(const Tensor& tensor, int64_t from_end) {
  return tensor.dim() >= from_end && tensor.size(-from_end) > 1 ? tensor.stride(-from_end) : 0;
}

bool has_usable_rows(const Tensor& tensor) {
  return stride_of(tensor, 1) == (tensor.size(-1) > 1) && stride_of(tensor, 2) < MOST_STRIDE;
}

Tensor converted(const Tensor& tensor, ScalarType dtype) {
  if (!tensor.defined() || tensor.scalar_type() == dtype) return tensor;
  return copied(tensor, tensor.sizes(), dtype);
}

} // namespace

Weight::Weight(Call& call, PACKED_PARAMETERS, std::string_view prefix)
    : data_(codes),
      scales_(scales),
      offsets_(or_undefined(offsets)),
      factor_(or_undefined(factor)),
      bits_(bits) {
  const auto name = [&](const char* part) { return std::string(prefix) + part; };
  kind_ = Kind(call.option("kind", kind, {KINDS[0], KINDS[1], KINDS[2], KINDS[3], KINDS[4]}));
  REQUIRE(call, bits >= 1 && bits <= 8 && bits != 7, "bits must be from 1 to 6, or 8, but is ",
          bits);
  REQUIRE(call, bits == 4 || kind_ < IQ4, "bits must be 4 for '", kind, "', but is ", bits);
  REQUIRE(call, codes.scalar_type() == at::kInt, name("codes"), " must be int32, but is ",
          name_of(codes.scalar_type()));
  call.on_device(name("codes"), codes);
  if (codes.dim() != 3) call.dims(name("codes"), codes, 2, "[outputs, words] or a stack of those");
  const int64_t words = codes.sym_size(-1).guard_int(__FILE__, __LINE__);
  REQUIRE(call, words > 0 && words % bits == 0 && words / bits <= MOST_WIDTH / 32, "a row of ",
          name("codes"), " must hold a multiple of 32 codes, from 32 to 2^24, but has ", words,
          " words for codes of ", bits, " bits");
  width_ = words / bits * 32;

  if (kind_ < MXFP4) call.data(name("scales"), scales);
  REQUIRE(call, kind_ < MXFP4 || scales.scalar_type() == at::kByte, name("scales"),
          " must be uint8 for '", kind, "', but is ", name_of(scales.scalar_type()));
  call.on_device(name("scales"), scales);
  call.dims(name("scales"), scales, codes.dim(), "[..., outputs, groups]");
  const int64_t groups = scales.sym_size(-1).guard_int(__FILE__, __LINE__);
  call.shape(name("scales"), scales, with_last(codes.sym_sizes(), groups));
  group_ = groups > 0 && width_ % groups == 0 ? width_ / groups : 0;
  REQUIRE(call, group_ == 16 || group_ == 32 || group_ == 64 || group_ == 128, name("scales"),
          " must have one for every 16, 32, 64 or 128 weights, but has ", groups, " for a row of ",
          width_);

  REQUIRE(call, offsets_.defined() == (kind_ == AFFINE), name("offsets"), " must be ",
          kind_ == AFFINE ? "given" : "None", " for '", kind, "'");
  call.data(name("offsets"), offsets_, scales.sym_sizes(), scales.scalar_type());
  const bool for_each = factor_.defined() && factor_.dim() > 0 && codes.dim() == 3;
  call.data(name("factor"), factor_, codes.sym_sizes().slice(0, for_each), at::kFloat);
}

void Weight::check_dims(const Call& call, std::string_view name, int64_t dims,
                        const char* meaning) const {
  REQUIRE(call, dim() == dims, name, " must be ", meaning, ", but has shape ",
          c10::SymIntArrayRef(shape()));
}

void Weight::check(Call& call, std::string_view name, c10::SymIntArrayRef sizes,
                   ScalarType dtype) const {
  if (!is_packed()) return call.data(name, data_, sizes, dtype);
  if (defined()) call.shape(name, shape(), sizes);
}

void Weight::check_format(const Call& call, const Weight& other) const {
  if (!is_packed() || !other.defined()) return;
  REQUIRE(call, group_ == other.group_ && scales_.scalar_type() == other.scales_.scalar_type(),
          "the matrices must have one group size and one dtype of scales, but have ", group_,
          " in ", name_of(scales_.scalar_type()), " and ", other.group_, " in ",
          name_of(other.scales_.scalar_type()));
}

WeightLayout Weight::bind(Launch& launch) const {
  if (!is_packed()) {
    const auto strides = launch.strided<std::array<int64_t, 2>>(data_);
    return defined() && dim() == 3 ? WeightLayout{strides[1], strides[0]}
                                   : WeightLayout{strides[0]};
  }
  if (!defined()) {
    launch.elements({}).elements({}).elements({}).elements({});
    return {.factor_expert = ABSENT};
  }
  const Tensor codes = has_usable_rows(data_) ? data_ : contiguous(data_);
  const auto as_scales = [&](int64_t d) { return stride_of(offsets_, d) == stride_of(scales_, d); };
  const bool usable = has_usable_rows(scales_) &&
      (!offsets_.defined() || (as_scales(1) && as_scales(2) && as_scales(3)));
  const Tensor scales = usable ? scales_ : contiguous(scales_);
  const WeightLayout layout{stride_of(codes, 2), stride_of(codes, 3), stride_of(scales, 2),
                            stride_of(scales, 3),
                            factor_.defined() ? stride_of(factor_, 1) : ABSENT};
  // The widest load, of up to four words, that every run of 32 codes allows.
  launch.elements(codes).read_in_packs(std::gcd(bits_, 4), layout.row | layout.expert);
  launch.elements(scales).elements(usable || !offsets_.defined() ? offsets_ : contiguous(offsets_));
  launch.elements(factor_);
  return layout;
}

Weight Weight::absent() const {
  Weight none;
  none.bits_ = bits_;
  return none;
}

const char* Weight::format() const {
  constexpr const char* INTEGERS[] = {"",     "Int1", "Int2", "Int3", "Int4",
                                      "Int5", "Int6", "",     "Int8"};
  if (kind_ >= IQ4) return kind_ == IQ4 ? "Iq4" : "Fp4";
  return bits_ == 4 && group_ == 16 ? "Int4By16" : INTEGERS[bits_];
}

bool Weight::is_common() const {
  return bits_ > 4 || (bits_ == 4 && (kind_ >= IQ4 || group_ > 16));
}

Packing Weight::packing() const {
  if (!is_packed()) return {};
  const uint32_t scale_kind = kind_ == MXFP4 ? uint32_t(SCALE_E8M0)
      : kind_ == NVFP4                       ? uint32_t(SCALE_E4M3)
                                             : scalar_kind(scales_.scalar_type());
  return {uint32_t(std::countr_zero(uint64_t(group_))), scale_kind, offsets_.defined(),
          kind_ == SYMMETRIC ? float(1 << (bits_ - 1)) : 0.0f};
}

torch::jit::Stack Weight::among(torch::jit::Stack before, const torch::jit::Stack& after) const {
  const auto optional = [](const Tensor& t) {
    return t.defined() ? c10::IValue(t) : c10::IValue();
  };
  before.insert(before.end(),
                {data_, scales_, optional(offsets_), bits_, KINDS[kind_], optional(factor_)});
  before.insert(before.end(), after.begin(), after.end());
  return before;
}

Weight Weight::expert(int64_t index) const {
  Weight one = *this;
  for (Tensor* part : {&one.data_, &one.scales_, &one.offsets_, &one.factor_})
    if (part->defined() && part->dim() > 0) *part = part->select(0, index);
  return one;
}

Weight Weight::slice(int64_t dim, int64_t first, int64_t count) const {
  Weight some = *this;
  count = std::min(count, size(dim) - first);
  if (count == size(dim)) return some;
  for (Tensor* part : {&some.data_, &some.scales_, &some.offsets_}) {
    if (!part->defined()) continue;
    const auto place = [&](int64_t i) { return dim == 0 ? i : i * part->size(1) / width_; };
    *part = part->narrow(dim, place(first), place(count));
  }
  if (dim == 1) some.width_ = count;
  return some;
}

const Tensor& Weight::unpack(const Tensor& y, const Tensor& ids, double scale) const {
  if (!needs_work(y)) return y;
  const int64_t height = size(dim() - 2);
  if (height == 0) return zeroed(y);
  Launch launch(variant("unpack", {format()}), y.device(), Matrix::by_last_dimension(y.sizes()),
                Teams::on_pieces(UNPACK_ELEMENTS));
  const UnpackParams p{launch.grid(),
                       bind(launch),
                       packing(),
                       uint64_t(height),
                       uint32_t(ids.defined() ? ids.element_size() : 0),
                       scalar_kind(y.scalar_type()),
                       float(scale)};
  launch.elements(ids.defined() ? contiguous(ids) : ids).rows(y);
  launch.run(p);
  return y;
}

Tensor Weight::rows(int64_t first, int64_t count, ScalarType dtype) const {
  if (!is_packed()) return data_.slice(0, first, first + count);
  const Weight some = slice(0, first, count);
  return some.unpack(allocate(some.shape(), dtype, data_.device()));
}

int64_t Weight::slice_rows() const {
  return is_packed() ? slice_length(data_, width_) : INT64_MAX;
}

void Weight::multiply(const Tensor& y, const Tensor& x, bool transposed, const Tensor& bias) const {
  if (x.numel() == 0) return void(zeroed(y));
  const bool in_float = x.is_cpu() && is_slow_on_cpu(x.scalar_type());
  const ScalarType dtype = in_float ? at::kFloat : x.scalar_type();
  const Tensor from = converted(x, dtype), added = converted(bias, dtype);
  // Each slice finishes its columns of y, so that nothing is accumulated in 16 bits.
  const int64_t step = slice_length(data_, x.size(1));
  for (int64_t first = 0; first < y.size(1); first += step) {
    const Weight some = slice(transposed ? 0 : 1, first, step);
    const Tensor dense = some.unpack(allocate(some.shape(), dtype, x.device()));
    const Tensor to = y.slice(1, first, first + step), right = transposed ? dense.t() : dense;
    if (bias.defined()) {
      copy_into(to, torch_linear(false, from, dense, added.slice(0, first, first + step)));
    } else if (in_float || (to.is_mps() && !to.is_contiguous())) {
      copy_into(to, metaltile::multiply(allocate(to.sym_sizes(), dtype, x.device()), from, right));
    } else {
      metaltile::multiply(to, from, right);
    }
  }
}

Tensor Weight::linear(bool differentiable, const Tensor& x, const Tensor& bias) const {
  if (!is_packed()) return torch_linear(differentiable, x, data_, bias);
  if (differentiable) {
    const c10::IValue none, given = bias.defined() ? bias : none;
    return call_op("packed_linear", among({x}, {given, none}))[0].toTensor();
  }
  if (!x.is_cpu() && size(0) <= slice_rows())
    return torch_linear(false, x, rows(0, size(0), x.scalar_type()), bias);
  const Tensor y = allocate(with_last(x.sym_sizes(), size(0)), x.scalar_type(), x.device());
  if (needs_work(y)) multiply(y.view({-1, size(0)}), x.reshape({-1, width_}), true, bias);
  return y;
}

std::vector<std::string> with_packed(std::vector<std::string> others) {
  others.insert(others.end(), {"codes", "scales", "offsets", "factor"});
  return others;
}

torch::jit::Stack among_packed(const Backward& b, torch::jit::Stack before,
                               const torch::jit::Stack& after) {
  for (const char* name : {"codes", "scales", "offsets", "bits", "kind", "factor"}) {
    TORCH_CHECK(!b.needs(name), b.op(), ": packed weights have no gradient, but ", name,
                " requires one");
    before.push_back(b[name]);
  }
  before.insert(before.end(), after.begin(), after.end());
  return before;
}

} // namespace metaltile
