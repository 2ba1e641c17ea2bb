// The Python module. Loading it defines the ops; what it holds serves the package and its tests.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backends/backend.h"
#include "backends/cpu/launcher.h"
#include "backends/cuda/compiler.h"
#include "backends/recorder.h"
#include "python/fast_call.h"

namespace py = pybind11;
using namespace metaltile;
using Unlocked = py::call_guard<py::gil_scoped_release>;

PYBIND11_MODULE(_C, module) {
  module.def("fast_call", [](const std::string& name, const py::object& overload) {
    return py::reinterpret_steal<py::object>(make_fast_call(name, overload.ptr()));
  });

  py::class_<Recording>(module, "Recording", py::module_local())
      .def(py::init())
      .def("close", &Recording::close)
      .def("launches", [](const Recording& recording) {
        py::list launches;
        for (const LaunchRecord& r : recording.launches()) {
          launches.append(py::make_tuple(r.kernel, r.device, r.groups, r.threads, r.aligned));
        }
        return launches;
      });

  module.def("variants", [] {
    std::vector<std::string> names;
    for (const Variant& variant : all_variants()) names.emplace_back(variant.name);
    return names;
  });
  module.def(
      "prepare",
      [](const std::string& name, bool aligned, const std::string& device) {
        backend_of(c10::Device(device)).prepare(variant_named(name), aligned, c10::Device(device));
      },
      Unlocked());
  module.def("mps_source", [](const std::string& name, bool aligned) {
    return mps_source(variant_named(name), aligned);
  });
  module.def("instruction_set", &cpu::instruction_set_name);

  module.def("configure_cuda", &cuda::configure);
  module.def("compile_cuda", [](const std::string& name, bool aligned, int capability) {
    std::string code;
    {
      const py::gil_scoped_release unlocked;
      code = cuda::compile(cuda_source(variant_named(name), aligned), name, capability);
    }
    return py::bytes(code);
  });
}
