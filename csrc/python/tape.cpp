#include "python/tape.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "replay/writer.h"

namespace py = pybind11;

namespace metaltile {

void bind_tape(py::module_& module) {
  using Tensors = std::vector<at::Tensor>;
  // It turns torch's C++ errors into the Python ones that torch itself raises.
  const auto unlocked = [](auto function) { return torch::wrap_pybind_function_no_gil(function); };

  py::class_<Tape>(module, "Tape", py::module_local())
      .def("replay", unlocked([](Tape& tape) { return tape.replay(); }))
      .def("make_graph", unlocked([](Tape& tape) { tape.make_graph(); }))
      .def("bind", &Tape::bind)
      .def("sleep", &Tape::sleep)
      .def("wake", &Tape::wake)
      .def("wants_graph", &Tape::wants_graph)
      .def("forget_plan", &Tape::forget_plan)
      .def("device", &Tape::device)
      .def("other_ops", &Tape::other_ops);

  py::class_<TapeWriter>(module, "TapeWriter", py::module_local())
      .def(py::init<const Tensors&>())
      .def("add",
           [](TapeWriter& writer, const py::function& call, bool is_random) {
             writer.add([&] { return call().cast<Tensors>(); }, is_random);
           })
      .def("add_constant", &TapeWriter::add_constant)
      .def("is_constant", &TapeWriter::is_constant)
      .def("is_written", &TapeWriter::is_written)
      .def("finish", &TapeWriter::finish);
}

} // namespace metaltile
