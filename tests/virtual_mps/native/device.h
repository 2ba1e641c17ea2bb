#pragma once
#include <string>
#include <vector>

namespace sim {

// Torch's ops that the device runs, as in "aten::add.Tensor".
void allow_aten_ops(const std::vector<std::string>& names);

} // namespace sim
