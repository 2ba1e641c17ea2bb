#include "python/catalogue.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>

#include "runtime/variant.h"

namespace py = pybind11;

namespace metaltile {
namespace {

// Forwards each request for a kernel to the Python catalogue. An exception raised there passes
// through the op, and reaches the op's caller as it is.
class PythonCatalogue : public Catalogue {
 public:
  explicit PythonCatalogue(py::object catalogue)
      : catalogue_(std::move(catalogue)),
        set_frame_hook_(py::module_::import("torch._C._dynamo.eval_frame").attr("set_eval_frame")) {
  }

  void describe(Variant& variant) override {
    ask(variant, [&](const py::object& found) {
      variant.name = found.attr("name").cast<std::string>();
      variant.buffers = found.attr("buffer_letters").cast<std::string>();
    });
  }

  CpuEntry cpu_entry(const Variant& variant) override {
    return reinterpret_cast<CpuEntry>(call<uintptr_t>("cpu_entry", variant));
  }

  std::string cuda_code(const Variant& variant, bool aligned, int capability) override {
    return call<std::string>("cuda_code", variant, aligned, capability);
  }

  std::string mps_source(const Variant& variant, bool aligned) override {
    return call<std::string>("mps_source", variant, aligned);
  }

  void wait_for_mps(const Variant& variant, const std::function<void()>& compile) override {
    ask(variant, [&](const py::object& found) {
      const py::cpp_function unlocked([&] { compile(); }, py::call_guard<py::gil_scoped_release>());
      catalogue_.attr("wait_for_mps")(found, unlocked);
    });
  }

 private:
  template <typename Result, typename... Args>
  Result call(const char* method, const Variant& variant, Args... args) {
    Result result;
    ask(variant, [&](const py::object& found) {
      result = py::cast<Result>(catalogue_.attr(method)(found, args...));
    });
    return result;
  }

  // Calls `use` with the variant's Python object.
  template <typename Use>
  void ask(const Variant& variant, Use use) {
    const py::gil_scoped_acquire locked;
    // Dynamo's frame hook is off meanwhile, or under torch.compile it would trace the catalogue.
    const py::object hook = set_frame_hook_(py::none());
    const auto restore = c10::make_scope_exit([&] { set_frame_hook_(hook); });
    py::list arguments;
    for (const std::string& argument : variant.arguments) arguments.append(argument);
    use(catalogue_.attr("variant")(variant.kernel, py::tuple(arguments)));
  }

  const py::object catalogue_, set_frame_hook_;
};

} // namespace

void use_python_catalogue(PyObject* catalogue) {
  // Never destroyed, since an op may run while Python shuts down.
  set_catalogue(new PythonCatalogue(py::reinterpret_borrow<py::object>(catalogue)));
}

} // namespace metaltile
