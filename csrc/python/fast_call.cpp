#include "python/fast_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace metaltile {
namespace {

using c10::IValue;
using c10::TypeKind;

struct Parameter {
  PyObject* name;
  c10::TypePtr type;
  bool keyword_only;
};

struct FastCall {
  c10::OperatorHandle op;
  PyObject* overload;
  std::vector<Parameter> parameters;
};

bool convert(PyObject* object, const c10::Type& type, IValue& value) {
  switch (type.kind()) {
    case TypeKind::OptionalType:
      return object == Py_None || convert(object, *type.containedType(0), value);
    case TypeKind::TensorType:
      if (!THPVariable_CheckExact(object)) return false;
      value = THPVariable_Unpack(object);
      return true;
    case TypeKind::FloatType:
      if (!PyFloat_CheckExact(object)) return false;
      value = PyFloat_AS_DOUBLE(object);
      return true;
    case TypeKind::BoolType: value = object == Py_True; return PyBool_Check(object);
    case TypeKind::IntType: {
      if (!PyLong_CheckExact(object)) return false;
      int overflow = 0;
      value = int64_t(PyLong_AsLongLongAndOverflow(object, &overflow));
      return !overflow;
    }
    case TypeKind::ScalarTypeType:
      if (!THPDtype_Check(object)) return false;
      value = reinterpret_cast<THPDtype*>(object)->scalar_type;
      return true;
    case TypeKind::StringType:
      if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_ASCII(object)) return false;
      value = std::string(PyUnicode_AsUTF8(object), PyUnicode_GET_LENGTH(object));
      return true;
    case TypeKind::ListType: {
      if (!PyList_CheckExact(object) && !PyTuple_CheckExact(object)) return false;
      c10::impl::GenericList list(type.containedType(0));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
        IValue item;
        if (!convert(PySequence_Fast_GET_ITEM(object, i), *type.containedType(0), item))
          return false;
        list.push_back(std::move(item));
      }
      value = std::move(list);
      return true;
    }
    default: return false;
  }
}

// Succeeds only if every argument is given, in the schema's order.
bool convert_all(const FastCall& call, PyObject* const* arguments, size_t positional,
                 PyObject* keywords, torch::jit::Stack& stack) {
  if (positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0) != stack.size()) return false;
  for (size_t i = 0; i < stack.size(); ++i) {
    const Parameter& parameter = call.parameters[i];
    const bool in_place = i < positional
        ? !parameter.keyword_only
        : PyTuple_GET_ITEM(keywords, i - positional) == parameter.name;
    if (!in_place || !convert(arguments[i], *parameter.type, stack[i])) return false;
  }
  return true;
}

PyObject* wrap(IValue& value) {
  if (value.isTensor()) return THPVariable_Wrap(std::move(value).toTensor());
  PyObject* list = PyList_New(value.toListRef().size());
  Py_ssize_t i = 0;
  for (const IValue& item : value.toListRef())
    PyList_SET_ITEM(list, i++, THPVariable_Wrap(item.toTensor()));
  return list;
}

PyObject* run(PyObject* self, PyObject* const* arguments, Py_ssize_t positional,
              PyObject* keywords) {
  HANDLE_TH_ERRORS
  const auto& call = *static_cast<FastCall*>(PyCapsule_GetPointer(self, nullptr));
  torch::jit::Stack stack(call.parameters.size());
  if (at::impl::torch_function_mode_enabled() ||
      !convert_all(call, arguments, positional, keywords, stack)) {
    return PyObject_Vectorcall(call.overload, arguments, positional, keywords);
  }
  {
    const pybind11::gil_scoped_release unlocked;
    call.op.callBoxed(stack);
  }
  if (stack.size() == 1) return wrap(stack[0]);
  PyObject* results = PyTuple_New(stack.size());
  for (size_t i = 0; i < stack.size(); ++i) PyTuple_SET_ITEM(results, i, wrap(stack[i]));
  return results;
  END_HANDLE_TH_ERRORS
}

PyMethodDef method = {"fast_call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run)),
                      METH_FASTCALL | METH_KEYWORDS, nullptr};

} // namespace

PyObject* make_fast_call(const std::string& name, PyObject* overload) {
  // Never freed: the function is needed as long as the op exists.
  auto* call = new FastCall{
      c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), ""), Py_NewRef(overload), {}};
  for (const c10::Argument& argument : call->op.schema().arguments()) {
    call->parameters.push_back({PyUnicode_InternFromString(argument.name().c_str()),
                                argument.real_type(), argument.kwarg_only()});
  }
  const auto capsule =
      pybind11::reinterpret_steal<pybind11::object>(PyCapsule_New(call, nullptr, nullptr));
  return PyCFunction_New(&method, capsule.ptr());
}

} // namespace metaltile
