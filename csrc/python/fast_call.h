#pragma once
#include <Python.h>

#include <string>

namespace metaltile {

// A Python function that calls an op as `overload` does, in a fraction of its time.
//
// It still goes through the dispatcher. It saves torch.ops's general conversion of arguments, and
// hands to `overload` whatever is unusual: subclasses, modes, defaults and wrong types.
PyObject* make_fast_call(const std::string& name, PyObject* overload);

} // namespace metaltile
