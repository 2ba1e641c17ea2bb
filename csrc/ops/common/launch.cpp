#include "ops/common/launch.h"

#include <bit>

#include "backends/recorder.h"
#include "ops/common/memory.h"

namespace metaltile {
namespace {

// Small teams share a group of this many threads.
constexpr uint64_t GROUP_THREADS = 128;
// A GPU has registers for only half its `resident_groups` if each thread keeps more than this.
constexpr uint32_t RESIDENT_ELEMENTS = 16;
// What one CPU thread takes of a row at a time.
constexpr uint64_t SERIAL_PIECE = 8192;

Rows plan(const Matrix& matrix, Teams teams, const Traits& traits) {
  uint64_t count = matrix.rows, width = matrix.width;
  uint64_t size = 1, in_group = 1, piece = SERIAL_PIECE, resident = traits.resident_groups;
  if (traits.simd_width > 1) {
    // The size depends on the width alone, so a row's sum does not depend on the other rows.
    const uint32_t each =
        std::min(teams.thread_elements,
                 teams.whole_rows && !teams.exactly ? traits.row_elements : UINT32_MAX);
    size = std::clamp<uint64_t>(std::bit_ceil<uint64_t>(ceil_div(width, each)), teams.least_threads,
                                teams.most_threads);
    const uint64_t threads = std::max<uint64_t>(size * std::bit_ceil(count), traits.simd_width);
    in_group = std::max(std::min(threads, GROUP_THREADS), size) / size;
    piece = size * each;
    if (each > RESIDENT_ELEMENTS) resident /= 2;
  }
  if (teams.whole_rows) piece = std::max<uint64_t>(width, 1);
  if (teams.resident) count = std::min(count, resident * in_group);
  return {count,
          width,
          uint32_t(piece),
          uint32_t(std::max<int64_t>(ceil_div(width, piece), 1)),
          uint32_t(in_group),
          uint32_t(std::countr_zero(size))};
}

} // namespace

TemplateArgument::TemplateArgument(ScalarType dtype)
    : text(dtype == at::kFloat          ? "float"
               : dtype == at::kHalf     ? "half"
               : dtype == at::kBFloat16 ? "bfloat"
               : dtype == at::kLong     ? "int64_t"
                                        : "int") {}

const Variant& variant(std::string_view kernel, std::initializer_list<TemplateArgument> arguments) {
  c10::SmallVector<std::string_view, 8> texts;
  for (const TemplateArgument& argument : arguments) texts.push_back(argument.text);
  return variant_of(kernel, {texts.data(), texts.size()});
}

uint32_t scalar_kind(ScalarType dtype) {
  return dtype == at::kFloat ? SCALAR_FLOAT : dtype == at::kHalf ? SCALAR_HALF : SCALAR_BFLOAT;
}

ScalarType OneHalfType::operator()(ScalarType dtype) {
  if (dtype != at::kFloat && !kept_) kept_ = dtype;
  return dtype == kept_ ? dtype : at::kFloat;
}

Matrix::Matrix(c10::IntArrayRef sizes, size_t split) : shape(sizes), split(split) {
  for (size_t d = 0; d < sizes.size(); ++d) (d < split ? rows : width) *= sizes[d];
}

Matrix Matrix::by_last_dimension(c10::IntArrayRef shape) {
  return {shape, shape.empty() ? 0 : shape.size() - 1};
}

Matrix Matrix::fitting(c10::IntArrayRef shape, c10::ArrayRef<Tensor> operands, size_t first_split) {
  const auto copies = [&](const Matrix& matrix) {
    return std::count_if(operands.begin(), operands.end(),
                         [&](const Tensor& t) { return t.defined() && !matrix.row_stride(t); });
  };
  Matrix best(shape, first_split);
  auto fewest = copies(best);
  for (size_t split = first_split + 1; fewest > 0 && split < shape.size(); ++split) {
    const Matrix matrix(shape, split);
    if (const auto count = copies(matrix); count < fewest)
      std::tie(best, fewest) = std::pair(matrix, count);
  }
  return best;
}

std::optional<int64_t> Matrix::row_stride(const Tensor& tensor, bool starts_only) const {
  const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t missing = shape.size() - sizes.size();
  std::optional<int64_t> between_rows;
  int64_t expected = 1;
  for (int64_t d = (starts_only ? split : shape.size()) - 1; d >= 0; --d) {
    if (shape[d] == 1) continue;
    const int64_t stride = d < missing || sizes[d - missing] == 1 ? 0 : strides[d - missing];
    if (d < int64_t(split) && !between_rows) between_rows = expected = stride;
    if (stride != expected) return std::nullopt;
    expected *= shape[d];
  }
  return between_rows.value_or(0);
}

Launch::Launch(const Variant& variant, c10::Device device, Matrix matrix, Teams teams)
    : variant_(variant),
      device_(device),
      backend_(backend_of(device)),
      traits_(backend_.traits(device)),
      matrix_(std::move(matrix)),
      grid_(plan(matrix_, teams, traits_)) {}

Operand Launch::rows(const Tensor& tensor) {
  return add_rows(tensor, matrix_);
}

Operand Launch::other_rows(const Tensor& tensor) {
  return add_rows(tensor, tensor.defined() ? Matrix::by_last_dimension(tensor.sizes()) : matrix_);
}

Operand Launch::add_rows(const Tensor& tensor, const Matrix& matrix) {
  if (!tensor.defined()) {
    elements(tensor);
    return {ABSENT};
  }

  const char letter = variant_.buffers[buffers_.size()];
  const ScalarType dtype = next_dtype(tensor);
  std::optional<int64_t> stride = matrix.row_stride(tensor);
  if (stride && tensor.scalar_type() == dtype) {
    elements(tensor);
  } else if (std::isupper(letter)) {
    copies_back_.emplace_back(tensor, allocate(tensor.sym_sizes(), dtype, device_));
    elements(copies_back_.back().second);
    stride = matrix.width;
  } else {
    elements(copied(tensor, matrix.shape, dtype));
    stride = matrix.width;
  }
  note_access(*stride | matrix.width);
  return {*stride};
}

std::array<int64_t, 3> Launch::add_strided(const Tensor& given) {
  std::array<int64_t, 3> strides{};
  if (!given.defined()) {
    elements(given);
    return strides;
  }
  const ScalarType dtype = next_dtype(given);
  const bool usable =
      given.scalar_type() == dtype && (given.size(-1) <= 1 || given.stride(-1) == 1);
  TORCH_INTERNAL_ASSERT(usable || std::islower(variant_.buffers[buffers_.size()]));
  const Tensor tensor = usable ? given : copied(given, given.sizes(), dtype);
  for (int64_t d = 0; d + 1 < tensor.dim(); ++d)
    strides[d] = tensor.size(d) > 1 ? tensor.stride(d) : 0;
  elements(tensor).note_access(strides[0] | strides[1] | strides[2] | tensor.size(-1));
  return strides;
}

Launch& Launch::starts_at(int64_t column) {
  starts_ |= column;
  return *this;
}

// The dtype in which the variant takes its next buffer. One that is typed at run time takes any.
ScalarType Launch::next_dtype(const Tensor& given) const {
  switch (std::tolower(variant_.buffers[buffers_.size()])) {
    case 'f': return at::kFloat;
    case 'h': return at::kHalf;
    case 'b': return at::kBFloat16;
    default: return given.scalar_type();
  }
}

void Launch::note_access(uint64_t offsets) {
  // A kernel's pack is never longer than that of its narrowest type.
  const uint64_t size = buffers_.back().element_size();
  const uint64_t pack = size == 2 ? traits_.pack_elements_16 : traits_.pack_elements_32;
  longest_pack_ = std::max(longest_pack_, pack);
  read_in_packs(pack, offsets);
}

Launch& Launch::read_in_packs(uint64_t pack, uint64_t offsets) {
  const uint64_t start = backend_.place(buffers_.back()).offset / buffers_.back().element_size();
  aligned_ = aligned_ && (start | offsets) % pack == 0;
  return *this;
}

Launch& Launch::elements(const Tensor& tensor) {
  buffers_.push_back(tensor);
  return *this;
}

Operand Launch::element_rows(const Tensor& tensor) {
  if (!tensor.defined()) {
    elements(tensor);
    return {ABSENT};
  }
  const ScalarType dtype = next_dtype(tensor);
  const std::optional<int64_t> stride =
      Matrix::by_last_dimension(tensor.sizes()).row_stride(tensor);
  const bool usable = stride && tensor.scalar_type() == dtype;
  elements(usable ? tensor : copied(tensor, tensor.sizes(), dtype));
  return {usable ? *stride
                 : *Matrix::by_last_dimension(tensor.sizes()).row_stride(Tensor(buffers_.back()))};
}

RowScalar Launch::scalar(const Tensor& tensor) {
  if (tensor.device() != device_) {
    elements(Tensor());
    return {0, SCALAR_ON_HOST, tensor.item<float>()};
  }
  const ScalarType dtype = tensor.scalar_type();
  const std::optional<int64_t> stride = matrix_.row_stride(tensor, /*starts_only=*/true);
  c10::DimVector column = matrix_.shape;
  std::fill(column.begin() + matrix_.split, column.end(), 1);
  elements(stride ? tensor : copied(tensor, column, dtype));
  return {stride.value_or(1), scalar_kind(dtype), 0.0f};
}

void Launch::run(const void* params, size_t size) {
  const Rows& rows = grid_;
  const uint64_t groups = ceil_div(rows.count, rows.teams) * rows.pieces;
  const uint64_t work =
      ceil_div(matrix_.rows * std::max<int64_t>(matrix_.width, 1) * cost_, groups);
  const uint32_t threads = rows.teams << rows.team_size_log2;
  submit(params, size, groups, threads, work);
  for (const auto& [target, staged] : copies_back_) copy_into(target, staged);
}

void Launch::submit(const void* params, size_t size, uint64_t groups, uint32_t threads,
                    uint64_t work) {
  const bool aligned = aligned_ && starts_ % longest_pack_ == 0;
  const Dispatch dispatch{variant_, device_, buffers_, params, size,
                          groups,   threads, work,     aligned};
  TORCH_INTERNAL_ASSERT(dispatch.buffers.size() == dispatch.variant.buffers.size());
  TORCH_CHECK(dispatch.groups <= INT32_MAX, dispatch.variant.name,
              ": a launch must have under 2^31 groups, but this input needs ", dispatch.groups);
  backend_.errors.raise_if_any();
  backend_.run(dispatch);
  Recording::add(dispatch);
}

} // namespace metaltile
