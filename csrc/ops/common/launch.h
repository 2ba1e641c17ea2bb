// Plans and makes one launch over the rows of its operands.
#pragma once
#include <array>
#include <cstring>

#include "backends/backend.h"
#include "layout.h"
#include "ops/common/checks.h"

namespace metaltile {

inline int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// A name, a literal or a dtype. uint32 is given as `int`, which reads the same bits.
struct TemplateArgument {
  TemplateArgument(const char* name) : text(name) {}
  TemplateArgument(std::string_view name) : text(name) {}
  TemplateArgument(ScalarType dtype);
  std::string_view text;
};

// The variant of a kernel for these template arguments.
const Variant& variant(std::string_view kernel, std::initializer_list<TemplateArgument> arguments);

uint32_t scalar_kind(ScalarType dtype);

// For `row_scalar`: the numbers along a tensor's first dimension, or `absent` if it is undefined.
inline RowScalar scalars_or(const Tensor& numbers, float absent) {
  if (!numbers.defined()) return {0, SCALAR_ON_HOST, absent};
  return {numbers.stride(0), scalar_kind(numbers.scalar_type()), 0.0f};
}

// No variant mixes float16 with bfloat16. The first 16-bit type that this sees stays as it is,
// and the other one becomes float32.
class OneHalfType {
 public:
  ScalarType operator()(ScalarType dtype);

 private:
  std::optional<ScalarType> kept_;
};

// A shape seen as a matrix: the dimensions before `split` count rows, and the rest lie in a row.
struct Matrix {
  Matrix(c10::IntArrayRef shape, size_t split);
  static Matrix by_last_dimension(c10::IntArrayRef shape);
  // The split, from `first_split` on, that leaves the fewest operands in need of a copy.
  static Matrix fitting(c10::IntArrayRef shape, c10::ArrayRef<Tensor> operands,
                        size_t first_split = 0);

  // The row stride of a tensor broadcast to the shape. Nothing if its rows are unevenly spaced, or
  // if they are not contiguous. With `starts_only`, they need not be contiguous.
  std::optional<int64_t> row_stride(const Tensor& tensor, bool starts_only = false) const;

  c10::DimVector shape;
  size_t split;
  int64_t rows = 1;
  int64_t width = 1;
};

// How rows are dealt out to teams of threads.
struct Teams {
  static Teams on_pieces(uint32_t thread_elements = MAP_ELEMENTS) {
    return {thread_elements, false};
  }
  static Teams on_whole_rows(uint32_t thread_elements) { return {thread_elements, true}; }
  uint32_t thread_elements; // what a GPU thread should take of a row, which sets the size of a team
  bool whole_rows;
  // Only as many teams as fill the device; the kernel gives each many rows.
  bool resident = false;
  // Keep to `thread_elements`, even above the device's `Traits::row_elements`.
  bool exactly = false;
  // Bounds on the size of a GPU's teams, as powers of two.
  uint32_t least_threads = 1;
  uint32_t most_threads = MAX_THREADS;
};

// Buffers are added in the kernel's order, and an undefined tensor stands for an absent one.
// An operand that the variant cannot take as it is goes through a copy. Adding a buffer returns
// what the kernel's parameter struct says of it, so braces, which evaluate in order, can do both at
// once.
class Launch {
 public:
  Launch(const Variant& variant, c10::Device device, Matrix matrix, Teams teams);
  // For a kernel with a grid of its own.
  Launch(const Variant& variant, c10::Device device)
      : Launch(variant, device, Matrix({}, 0), Teams::on_pieces()) {}

  // An operand that broadcasts to the matrix.
  Operand rows(const Tensor& tensor);
  // An operand with rows of the same width but a number of its own, such as a weight or a table.
  Operand other_rows(const Tensor& tensor);
  // An operand of up to four dimensions. `Strides` has a field for each of them but the last.
  template <typename Strides>
  Strides strided(const Tensor& tensor) {
    const auto all = add_strided(tensor);
    Strides named;
    static_assert(sizeof named <= sizeof all);
    std::memcpy(&named, all.data(), sizeof named);
    return named;
  }
  // Says that the kernel also reads rows from this column on, which must then be aligned too.
  Launch& starts_at(int64_t column);
  // A buffer that the kernel reads or writes an element at a time, as it is.
  Launch& elements(const Tensor& tensor);
  // Says that the aligned form reads the last buffer `pack` elements at a time. `offsets` is the
  // bitwise or of its strides and its width: a power of two divides that only if it divides each.
  Launch& read_in_packs(uint64_t pack, uint64_t offsets);
  // The buffer through which the kernel makes the call raise. See metal/lib/report.h.
  Launch& report() { return elements(Tensor()); }
  // Rows that the kernel reads an element at a time, so that their alignment does not matter.
  Operand element_rows(const Tensor& tensor);
  // One number, or one for each row, of any floating dtype.
  RowScalar scalar(const Tensor& tensor);

  // Scales the estimate of the work, for a kernel that reads this many elements for each of the
  // matrix. The estimate decides how many CPU threads wake, and when MPS commits.
  Launch& costs(int64_t factor) {
    cost_ = factor;
    return *this;
  }

  const Rows& grid() const { return grid_; }

  template <typename Params>
  void run(const Params& params) {
    run(&params, sizeof params);
  }

  // Runs `groups` groups of `work` each, cut into launches that a GPU's watchdog allows.
  // `first_group` must be a field of `params`: it tells each launch where it starts.
  template <typename Params>
  void run_in_slices(const Params& params, uint32_t& first_group, uint64_t groups, uint32_t threads,
                     uint64_t work) {
    TORCH_CHECK(groups <= INT32_MAX, variant_.name, ": this input needs 2^31 groups or more");
    const uint64_t step = std::min(
        groups,
        std::max<uint64_t>((traits_.slice_work - 1) / work + 1, traits_.resident_groups / 4));
    for (first_group = 0; first_group < groups; first_group += step) {
      submit(&params, sizeof params, std::min(step, groups - first_group), threads, work);
    }
  }

 private:
  Operand add_rows(const Tensor& tensor, const Matrix& matrix);
  std::array<int64_t, 3> add_strided(const Tensor& tensor);
  ScalarType next_dtype(const Tensor& given) const;
  void note_access(uint64_t offsets);
  void run(const void* params, size_t size);
  void submit(const void* params, size_t size, uint64_t groups, uint32_t threads, uint64_t work);

  const Variant& variant_;
  c10::Device device_;
  Backend& backend_;
  Traits traits_;
  Matrix matrix_;
  Rows grid_;
  bool aligned_ = true;
  int64_t cost_ = 1;
  uint64_t starts_ = 0;
  uint64_t longest_pack_ = 1;
  c10::SmallVector<at::TensorBase, 18> buffers_;
  std::vector<std::pair<Tensor, Tensor>> copies_back_;
};

} // namespace metaltile
