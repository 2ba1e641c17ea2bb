#pragma once

namespace metaltile::cpu {

// The instruction set that the kernels use on this machine.
const char* instruction_set_name();

} // namespace metaltile::cpu
