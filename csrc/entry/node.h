// The methods of an operator's autograd Function. dropout_ext/_core/node.py describes them.
#pragma once

#include "signature.h"

namespace dx {

// `forward(ctx, call, *tensors)`, where `call` is `(run, key, *options)`. `finish` may be None.
inline py::object make_forward(py::object finish) {
  return fast_function([finish, name = interned("call")](PyObject* const* given, Py_ssize_t count, PyObject*) {
    if (count < 2 || !PyTuple_Check(given[1])) throw py::type_error("forward takes its node and its call first");
    PyObject *node = given[0], *const *whole = &PyTuple_GET_ITEM(given[1], 0);
    Objects operands;
    operands.add(given + 2, count - 2);
    operands.add(whole + 1, PyTuple_GET_SIZE(given[1]) - 1);
    const py::object out = operands.pass_to(whole[0]);
    if (PyObject_SetAttr(node, name.ptr(), given[1])) throw py::error_already_set();
    if (!finish.is_none()) {
      PyObject* first[] = {node, out.ptr()};
      Objects arguments;
      arguments.add(first, 2);
      arguments.add(operands.at, operands.count);
      arguments.pass_to(finish);
    }
    return out;
  });
}

// `backward(ctx, *grads)`, which calls `vjp(needs, saved, grads, key, *options)`.
inline py::object make_backward(py::object vjp, bool saves) {
  const py::object call = interned("call"), needs = interned("needs_input_grad"), saved = interned("saved_tensors");
  const py::object function = fast_function([=](PyObject* const* given, Py_ssize_t count, PyObject*) {
    const auto read = [&](py::handle name) { return py::tuple(stolen(PyObject_GetAttr(given[0], name.ptr()))); };
    const py::tuple whole = read(call), flags = read(needs), grads(count - 1);
    for (Py_ssize_t i = 1; i < count; ++i) PyTuple_SET_ITEM(grads.ptr(), i - 1, Py_NewRef(given[i]));
    const py::object wanted = stolen(PyTuple_GetSlice(flags.ptr(), 1, flags.size()));
    const py::tuple tensors = saves ? read(saved) : py::tuple();
    PyObject* first[] = {wanted.ptr(), tensors.ptr(), grads.ptr()};
    Objects arguments;
    arguments.add(first, 3);
    arguments.add(&PyTuple_GET_ITEM(whole.ptr(), 1), whole.size() - 1);
    const py::tuple gradients = arguments.pass_to(vjp), results(1 + gradients.size());
    for (size_t i = 0; i < results.size(); ++i) {
      PyTuple_SET_ITEM(results.ptr(), i, Py_NewRef(i ? PyTuple_GET_ITEM(gradients.ptr(), i - 1) : Py_None));
    }
    return results;
  });
  return stolen(PyInstanceMethod_New(function.ptr()));
}

}  // namespace dx
