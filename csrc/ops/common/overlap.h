// Whether tensors share memory. Torch's own checks give up on strided views.
#pragma once
#include "ops/common/checks.h"

namespace metaltile {

bool overlaps_itself(const at::Tensor& tensor);
// True if they share memory without being the same view.
bool overlap_partly(const at::Tensor& a, const at::Tensor& b);
// For a tensor that an op changes in place.
void check_writable(const Call& call, const char* name, const Tensor& cache,
                    c10::ArrayRef<Tensor> others);

} // namespace metaltile
