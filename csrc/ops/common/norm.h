// The host side of metal/lib/norm.h, for every op that has an RMS norm inside.
#pragma once
#include "ops/common/checks.h"
#include "params/norm.h"

namespace metaltile {

// Checks the arguments of a norm over the last dimension of x.
inline NormOptions norm_options(Call& call, const Tensor& x, std::string_view weight_name,
                                const Tensor& weight, double eps, double weight_offset,
                                std::string_view rounding) {
  call.data(weight_name, weight, x.sym_sizes().slice(std::max<int64_t>(x.dim() - 1, 0)));
  call.epsilon(eps);
  const uint32_t mode = call.option("rounding", rounding, {"once", "gemma", "llama"});
  return {float(eps), float(weight_offset), weight.defined(), mode};
}

} // namespace metaltile
