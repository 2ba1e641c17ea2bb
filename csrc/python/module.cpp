// The Python module. Loading it defines the ops; what it holds serves the package and its tests.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backends/backend.h"
#include "backends/cpu/launcher.h"
#include "backends/recorder.h"
#include "python/catalogue.h"
#include "python/fast_call.h"
#include "python/snapshot.h"
#include "python/tape.h"

namespace py = pybind11;
using Unlocked = py::call_guard<py::gil_scoped_release>;

PYBIND11_MODULE(_C, module) {
  using namespace metaltile;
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

  module.def("use_catalogue",
             [](const py::object& catalogue) { use_python_catalogue(catalogue.ptr()); });
  module.def(
      "prepare",
      [](const std::string& kernel, const std::vector<std::string>& arguments, bool aligned,
         const std::string& device) {
        const std::vector<std::string_view> views(arguments.begin(), arguments.end());
        backend_of(c10::Device(device))
            .prepare(variant_of(kernel, views), aligned, c10::Device(device));
      },
      Unlocked());
  bind_tape(module);
  module.def("snapshot", &snapshot);
  module.def("instruction_set", &cpu::instruction_set_name);
}
