#pragma once
#include <Python.h>

namespace metaltile {

// Makes the ops get their kernels from a `Catalogue` of torch_metaltile/_build/catalogue.py.
void use_python_catalogue(PyObject* catalogue);

} // namespace metaltile
