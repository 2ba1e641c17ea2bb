#pragma once
#include <pybind11/pybind11.h>

namespace metaltile {

// Adds the classes `TapeWriter` and `Tape` to the module.
void bind_tape(pybind11::module_& module);

} // namespace metaltile
