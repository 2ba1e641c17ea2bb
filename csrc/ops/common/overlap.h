// Whether tensors share memory. Torch's own checks give up on strided views.
#pragma once
#include "ops/common/prelude.h"

namespace metaltile {

bool overlaps_itself(const at::Tensor& tensor);
// True if they share memory without being the same view.
bool overlap_partly(const at::Tensor& a, const at::Tensor& b);

} // namespace metaltile
