#include "ops/common/overlap.h"

#include <map>

#include "backends/backend.h"

namespace metaltile {
namespace {

// For each stride, largest first, how many steps of it may be taken.
using Steps = std::map<int64_t, int64_t, std::greater<>>;

// Adds the steps that lead from a tensor's first byte to its others, and returns the farthest.
int64_t add_steps(Steps& steps, const at::Tensor& tensor) {
  int64_t reach = tensor.element_size() - 1;
  steps[1] += reach;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    const int64_t stride = tensor.stride(d) * tensor.element_size();
    if (stride > 0) steps[stride] += tensor.size(d) - 1;
    reach += stride * (tensor.size(d) - 1);
  }
  return reach;
}

// Whether some of the steps add up to `distance`; `reach` is the sum of them all. The problem is
// hard in general, so past a budget of tries the answer is a cautious yes.
bool reaches(Steps::const_iterator step, int64_t reach, int64_t distance, int64_t& budget) {
  if (distance < 0 || distance > reach) return false;
  const auto [stride, count] = *step;
  if (stride == 1) return true;
  const int64_t rest = reach - stride * count;
  for (int64_t n = std::min(count, distance / stride); n >= 0 && distance - n * stride <= rest;
       --n) {
    if (--budget < 0 || reaches(std::next(step), rest, distance - n * stride, budget)) return true;
  }
  return false;
}

bool same_view(const at::Tensor& a, const at::Tensor& b) {
  if (a.element_size() != b.element_size() || a.numel() != b.numel()) return false;
  for (int64_t d = -1; d >= -std::min(a.dim(), b.dim()); --d) {
    if (a.size(d) != b.size(d) || (a.size(d) > 1 && a.stride(d) != b.stride(d))) return false;
  }
  return true;
}

} // namespace

// Elements are taken to be distinct only if each stride exceeds the span of all the smaller ones,
// as it does in any slice or transpose.
bool overlaps_itself(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  std::multimap<int64_t, int64_t> sizes;
  for (int64_t d = 0; d < tensor.dim(); ++d) sizes.emplace(tensor.stride(d), tensor.size(d));
  int64_t reach = 0;
  for (const auto& [stride, size] : sizes) {
    if (size > 1 && stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

bool overlap_partly(const at::Tensor& a, const at::Tensor& b) {
  if (a.device() != b.device() || a.numel() == 0 || b.numel() == 0) return false;
  Backend& backend = backend_of(a.device());
  const Place first = backend.place(a), second = backend.place(b);
  if (first.buffer != second.buffer) return false;
  if (first.offset == second.offset && same_view(a, b)) return false;
  // They meet if a's steps forward and b's steps back cover the way from a's start to b's end.
  Steps steps;
  const int64_t reach_a = add_steps(steps, a), reach_b = add_steps(steps, b);
  int64_t budget = 1 << 22;
  return reaches(steps.begin(), reach_a + reach_b, second.offset - first.offset + reach_b, budget);
}

void check_writable(const Call& call, const char* name, const Tensor& cache,
                    c10::ArrayRef<Tensor> others) {
  if (!needs_work(cache)) return;
  REQUIRE(call, !overlaps_itself(cache), "the elements of ", name,
          " must not share memory, but it has shape ", cache.sizes(), " and strides ",
          cache.strides());
  for (const Tensor& other : others) {
    if (!other.defined() || other.numel() == 0 || !other.is_alias_of(cache)) continue;
    const bool same_start =
        other.storage_offset() * other.itemsize() == cache.storage_offset() * cache.itemsize();
    REQUIRE(call, !same_start && !overlap_partly(cache, other), name,
            " must share no memory with another argument");
  }
}

} // namespace metaltile
