// dropout_ext._entry: the part of a call that runs every time. dropout_ext/_core/entry.py describes it.
#include "../philox.h"
#include "entry.h"
#include "node.h"
#include "triton_launcher.h"

PYBIND11_MODULE(_entry, m) {
  using namespace dx;
  Torch::load();
  m.def("set_up_entries", Entry::set_up);
  m.def("make_entry", Entry::make);
  m.def("forget_plans", Entry::forget_plans);
  m.def("check_storage", [](const py::args& tensors) {
    for (const py::handle tensor : tensors) StorageNeed(tensor).check(tensor);
  });
  m.def("make_forward", make_forward);
  m.def("make_backward", make_backward);

  m.def("set_up_keys", KeySource::set_up);
  m.def("ready_key", [](py::handle x, py::handle source, bool keeps) {
    StorageNeed(source).check(source);
    return KeySource::ready(x, KeySource::device_of(x), source, keeps);
  });
  m.add_object("reserve_key", fast_function([](PyObject* const* arguments, Py_ssize_t count, PyObject*) {
    if (count != 2) throw py::type_error("reserve_key takes a generator and the index of its device");
    return KeySource::reserve(arguments[0], integer(arguments[1]));
  }));
  m.add_object("folded_key", fast_function([](PyObject* const* arguments, Py_ssize_t count, PyObject*) {
    if (count != 3) throw py::type_error("folded_key takes a seed, an offset and a number");
    const auto word = [&](int index) { return uint64_t(integer(arguments[index])); };
    const Key key = folded({word(0), word(1)}, word(2));
    py::list words(2);
    words[0] = int64_t(key.seed), words[1] = int64_t(key.offset);
    return words;
  }));
  m.def("next_position", KeySource::next_position);
  m.add_object("last_position", fast_function([](PyObject* const*, Py_ssize_t, PyObject*) {
    return py::int_(KeySource::last_position);
  }));

  m.def("make_triton_launcher", TritonLauncher::make);
}
