#include "ops/common/memory.h"

#include <sys/mman.h>

#include "backends/recorder.h"

namespace metaltile {
namespace {

// A block this large comes fresh from the kernel, and faulting it in page by page takes longer
// than computing it. Many Linux systems give huge pages only to those who ask, as numpy does.
void ask_for_huge_pages([[maybe_unused]] const at::Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t HUGE_PAGE = 2 << 20;
  if (tensor.nbytes() < 16 * HUGE_PAGE) return;
  const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t first = (start + HUGE_PAGE - 1) & ~(HUGE_PAGE - 1);
  const uintptr_t end = (start + tensor.nbytes()) & ~(HUGE_PAGE - 1);
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

} // namespace

at::Tensor allocate(c10::SymIntArrayRef shape, at::ScalarType dtype, c10::Device device) {
  at::Tensor tensor = at::empty_symint(shape, at::TensorOptions(dtype).device(device));
  if (device.is_cpu()) ask_for_huge_pages(tensor);
  return tensor;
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
