// Tells quickly whether anything in a graph of Python objects has changed.
#pragma once
#include <pybind11/pybind11.h>

namespace metaltile {

// Returns bytes that describe what `root` leads to, and a list of weak references. Two snapshots
// show the same state if their bytes are equal and the earlier one's references are still alive.
//
// Numbers and strings count by value, and a tensor by its memory and layout. Containers, and the
// attributes of other objects, are followed, except under the keys in `skipped`. Classes, functions
// and Python modules count by identity alone. Nothing is kept alive.
pybind11::tuple snapshot(pybind11::handle root, const pybind11::frozenset& skipped);

} // namespace metaltile
