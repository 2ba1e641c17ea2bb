#include "python/snapshot.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>

namespace py = pybind11;

namespace metaltile {
namespace {

class Walk {
 public:
  explicit Walk(const py::frozenset& skipped) {
    for (const py::handle key : skipped) skipped_.push_back(py::hash(key));
    words_.reserve(1 << 16);
    numbers_.reserve(1 << 12);
  }

  py::tuple from(PyObject* root) {
    visit(root);
    // A list of work in place of recursion, since objects may be chained to any depth.
    for (size_t i = 0; i < waiting_.size(); ++i) open(waiting_[i].ptr());
    const char* bytes = reinterpret_cast<const char*>(words_.data());
    return py::make_tuple(py::bytes(bytes, words_.size() * sizeof words_[0]), references_);
  }

 private:
  void add(uint64_t word) { words_.push_back(word); }
  void add(const void* address) { add(reinterpret_cast<uint64_t>(address)); }

  bool is_skipped(Py_hash_t key) const {
    return std::find(skipped_.begin(), skipped_.end(), key) != skipped_.end();
  }

  void visit(PyObject* object) {
    // Most of a module's attributes are empty tables of hooks.
    if (PyDict_Check(object) && PyDict_GET_SIZE(object) == 0) return add(uint64_t(-1));
    add(Py_TYPE(object));
    if (object == Py_None) return;
    if (PyFloat_Check(object)) return add(std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(object)));
    if (PyLong_Check(object)) return add(uint64_t(PyLong_AsUnsignedLongLongMask(object)));
    if (PyUnicode_CheckExact(object) || PyBytes_CheckExact(object))
      return add(uint64_t(PyObject_Hash(object)));
    const auto [entry, is_new] = numbers_.emplace(object, numbers_.size());
    add(uint64_t(entry->second));
    if (is_new) waiting_.push_back(py::reinterpret_borrow<py::object>(object));
  }

  void open(PyObject* object) {
    if (PyDict_Check(object)) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &value);) {
        if (!PyUnicode_CheckExact(key)) {
          visit(key);
        } else if (const Py_hash_t hash = PyObject_Hash(key); is_skipped(hash)) {
          continue;
        } else {
          add(uint64_t(hash));
        }
        visit(value);
      }
    } else if (PyList_Check(object) || PyTuple_Check(object)) {
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i)
        visit(PySequence_Fast_GET_ITEM(object, i));
    } else if (PyAnySet_Check(object)) {
      for (const py::handle item : py::handle(object)) visit(item.ptr());
    } else if (PyMethod_Check(object)) {
      visit(PyMethod_GET_FUNCTION(object));
      visit(PyMethod_GET_SELF(object));
    } else if (PyType_Check(object) || PyFunction_Check(object) || PyModule_Check(object)) {
      identify(object);
    } else if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
      describe(THPVariable_Unpack(object));
    } else if (const auto attributes = dictionary_of(object)) {
      // By identity too, since it may keep more than that, as a `functools.partial` does.
      identify(object);
      visit(reinterpret_cast<PyObject*>(Py_TYPE(object)));
      visit(attributes.ptr());
    } else {
      identify(object);
    }
    add(uint64_t(0));
  }

  static py::object dictionary_of(PyObject* object) {
    const auto found = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(object, nullptr));
    if (!found) PyErr_Clear();
    return found;
  }

  // A new object can have the address of a dead one, which the weak reference then shows.
  void identify(PyObject* object) {
    add(object);
    if (PyType_SUPPORTS_WEAKREFS(Py_TYPE(object)))
      references_.append(py::weakref(py::handle(object)));
  }

  // Its storage may die too, which a tape notices for itself.
  void describe(const at::Tensor& tensor) {
    if (!tensor.has_storage() || tensor.is_nested()) return add(tensor.unsafeGetTensorImpl());
    add(tensor.storage().unsafeGetStorageImpl());
    add(uint64_t(tensor.scalar_type()));
    add(uint64_t(tensor.storage_offset()));
    for (const int64_t size : tensor.sizes()) add(uint64_t(size));
    for (const int64_t stride : tensor.strides()) add(uint64_t(stride));
  }

  std::vector<Py_hash_t> skipped_;
  std::vector<uint64_t> words_;
  py::list references_;
  ska::flat_hash_map<PyObject*, size_t> numbers_;
  std::vector<py::object> waiting_;
};

} // namespace

py::tuple snapshot(py::handle root, const py::frozenset& skipped) {
  return Walk(skipped).from(root.ptr());
}

} // namespace metaltile
