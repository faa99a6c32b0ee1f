// Calls between C++ and Python. pybind11's own calls and conversions take longer than a kernel does on a small tensor.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>

namespace dx {

namespace py = pybind11;

inline py::object borrowed(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

// Takes the result of a function of Python's C API.
inline py::object stolen(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object interned(const char* text) { return stolen(PyUnicode_InternFromString(text)); }

template <class... Arguments>
py::object call(py::handle function, const Arguments&... arguments) {
  PyObject* objects[] = {py::handle(arguments).ptr()..., nullptr};
  return stolen(PyObject_Vectorcall(function.ptr(), objects, sizeof...(arguments), nullptr));
}

template <class... Arguments>
py::object call_method(py::handle self, py::handle name, const Arguments&... arguments) {
  PyObject* objects[] = {self.ptr(), py::handle(arguments).ptr()...};
  return stolen(PyObject_VectorcallMethod(name.ptr(), objects, 1 + sizeof...(arguments), nullptr));
}

inline int64_t integer(py::handle object) {
  const int64_t value = PyLong_AsLongLong(object.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

inline double real(py::handle object) {
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

inline PyObject* const* items(py::handle tuple, Py_ssize_t count) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != count) {
    throw py::type_error("expected a tuple of " + std::to_string(count));
  }
  return &PyTuple_GET_ITEM(tuple.ptr(), 0);
}

// A Python function that calls `body(arguments, count, keyword_names)`, as METH_FASTCALL passes those.
template <class Body>
py::object fast_function(Body body) {
  constexpr auto function = [](PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
    try {
      const Body& body = *static_cast<Body*>(PyCapsule_GetPointer(self, nullptr));
      return py::object(body(arguments, count, keywords)).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const py::builtin_exception& error) {
      error.set_error();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return static_cast<PyObject*>(nullptr);
  };
  static PyMethodDef method = {"dropout_ext", PyCFunction(reinterpret_cast<void (*)()>(+function)),
                               METH_FASTCALL | METH_KEYWORDS, nullptr};
  const py::capsule self(new Body(std::move(body)), [](void* held) { delete static_cast<Body*>(held); });
  return stolen(PyCFunction_New(&method, self.ptr()));
}

}  // namespace dx
